package kv

import (
	"context"

	"github.com/pinion-ps/pinion/kv/internal/client"
	"github.com/pinion-ps/pinion/kv/internal/membership"
	"github.com/pinion-ps/pinion/kv/internal/storage/checkpoint"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// Stall keeps the client from finding a restarted server until resume is called.
func (c *Client) Stall() (resume func()) {
	stalled, resumed := make(chan struct{}), make(chan struct{})
	go c.client.Member.Apply(func(*membership.Member) (none membership.MemberActions) {
		close(stalled)
		<-resumed
		return none
	})
	<-stalled
	return func() { close(resumed) }
}

func (c *Client) HasAllServers() bool { return c.client.HasAllServers() }

// LeadStepwise writes a final checkpoint, and calls before ahead of each order to each server.
func (s *Service) LeadStepwise(ctx context.Context, before func(wire.Step)) error {
	var admins []client.Admin
	for rank, at := range s.server.Member.View().Servers.List {
		admin, err := client.DialAdmin(ctx, s.server.Member, rank, at)
		if err != nil {
			return err
		}
		defer admin.Close()
		admins = append(admins, admin)
	}
	l := checkpoint.Leader{Servers: len(admins), Always: true, Final: true, Patience: s.cfg.PeerTimeout}
	l.Ask = func(ctx context.Context, rank int, order wire.Order) (wire.Outcome, error) {
		before(order.Step)
		return admins[rank].Order(ctx, order)
	}
	_, err := l.Run(ctx)
	return err
}
