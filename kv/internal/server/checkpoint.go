package server

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/client"
	"github.com/pinion-ps/pinion/kv/internal/storage"
	"github.com/pinion-ps/pinion/kv/internal/storage/checkpoint"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// maxLeading limits the checkpoints that clients have asked one server for, and that have not ended.
const maxLeading = 16

// storageHost is the server as its storage sees it.
type storageHost struct{ *Server }

func (h storageHost) Run(f func()) { h.Node.Run(f) }
func (h storageHost) Changed()     { h.report() }

func (h storageHost) DropClients(why error) {
	h.drop(why, func(*conn) bool { return true })
	h.ForgetLostClients(0)
}

func (h storageHost) ForgetLostClients(grace time.Duration) bool {
	return h.sessions.ForgetDetached(time.Now(), grace)
}

// order takes a client's request for a checkpoint, or one step of a checkpoint from its leader.
func (c *conn) order(id uint32, payload []byte) error {
	s := c.server
	var order wire.Order
	if json.Unmarshal(payload, &order) != nil {
		return wire.Malformed("order")
	}
	reply := func(o wire.Outcome, err error) { c.Reply(id, wire.JSON(o), err) }
	switch err := c.Host.Storage.CheckOrders(); {
	case err != nil:
		reply(wire.Outcome{}, err)
	case order.Step != wire.StepTake:
		return c.Host.Storage.Order(&c.storage, order, reply)
	case s.leading >= maxLeading:
		reply(wire.Outcome{}, storage.TooManyCheckpoints(c.Host.Rank))
	default:
		s.leading++
		s.Spawn(func() {
			o, err := s.lead(s.Life, checkpoint.Leader{Always: true})
			s.Node.Run(func() { s.leading--; reply(o, err) })
		})
	}
	return nil
}

// lead takes all servers through a checkpoint. It is not for the first loop.
func (s *Server) lead(ctx context.Context, l checkpoint.Leader) (wire.Outcome, error) {
	servers := s.Member.View().Servers
	if servers == nil {
		return wire.Outcome{}, core.Errorf(wire.ErrCheckpoint, "the servers have not all joined")
	}
	admins := make([]client.Admin, len(servers.List))
	defer func() {
		for _, a := range admins {
			a.Close()
		}
	}()
	l.Servers, l.Patience = len(admins), 2*s.PeerTimeout+5*time.Second
	l.Ask = func(ctx context.Context, rank int, order wire.Order) (_ wire.Outcome, err error) {
		if admins[rank] == (client.Admin{}) {
			if admins[rank], err = client.DialAdmin(ctx, s.Member, rank, servers.List[rank]); err != nil {
				return wire.Outcome{}, fmt.Errorf("a checkpoint needs every server: %w", err)
			}
		}
		return admins[rank].Order(ctx, order)
	}
	start := time.Now()
	o, err := l.Run(ctx)
	if err == nil && o.Bytes > 0 {
		s.Logger.Info("wrote a checkpoint", "version", o.Checkpoint.Version, "bytes", o.Bytes, "took", time.Since(start).Round(time.Millisecond))
	}
	return o, err
}

// saveRegularly is for server 0.
func (s *Server) saveRegularly() {
	for {
		select {
		case <-time.After(s.cfg.CheckpointInterval):
		case <-s.Life.Done():
			return
		}
		if _, err := s.lead(s.Life, checkpoint.Leader{}); err != nil && s.Life.Err() == nil {
			s.Logger.Error("a checkpoint failed", "cause", err)
		}
	}
}

// Seal has all servers write a checkpoint, if anything has changed, and then hold every write until this one is back.
// It does nothing on a server without a data folder.
func (s *Server) Seal(ctx context.Context) error {
	if s.disk == nil || !s.Serving() || s.Life.Err() != nil {
		return nil
	}
	_, err := s.lead(ctx, checkpoint.Leader{Final: true})
	unsaved := err != nil
	if unsaved { // Another server may have sealed them all, and left.
		s.Call(func() { unsaved = s.host.Storage.Unsaved() })
	}
	if unsaved {
		return fmt.Errorf("what was written after the last checkpoint is lost: %w", err)
	}
	return nil
}
