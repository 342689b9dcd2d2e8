package client

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/control"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// An Admin is a client of one server, for reports and orders. It pins nothing,
// opens no session and does not reconnect. It is safe for concurrent use.
type Admin struct{ server *connection }

// DialAdmin connects to a server of the member's job. The caller closes the result.
func DialAdmin(ctx context.Context, m *control.Member, rank int, at wire.ServerAddr) (Admin, error) {
	hello := wire.Hello{To: wire.Server, From: wire.Client, Server: at.ID}
	if m.Role == wire.Server {
		hello.From = wire.Server
	}
	return dialOne(ctx, m, rank, at, fabric.DialOptions{Name: fmt.Sprint("server ", rank), Info: wire.JSON(hello), Control: true})
}

func dialOne(ctx context.Context, m *control.Member, rank int, at wire.ServerAddr, opts fabric.DialOptions) (Admin, error) {
	c := &Client{Process: m.Process}
	s := c.addServer(rank)
	a := &attempt{server: s, opened: new(wire.Opened)}
	opts.Handler = a
	peer, err := m.DialServer(ctx, at, opts)
	if err != nil {
		return Admin{}, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if a.err != nil {
		return Admin{}, a.err
	}
	s.connected(a, peer)
	return Admin{s}, nil
}

// Close does nothing to the zero Admin.
func (a Admin) Close() {
	if a.server != nil {
		a.server.peer.Leave()
	}
}

func (a Admin) ask(ctx context.Context, op wire.Op, payload []byte, answer any) error {
	answers, err := a.server.client.lookUp(ctx, op, question{server: a.server, payload: payload})
	if err != nil {
		return err
	}
	return json.Unmarshal(answers[0], answer)
}

// Order has the server take a step, or answer a question.
func (a Admin) Order(ctx context.Context, order wire.Order) (o wire.Outcome, err error) {
	err = a.ask(ctx, wire.Command, wire.JSON(order), &o)
	return o, err
}

// Keys gives take every tensor that the server knows, a page at a time, and returns its tables.
func (a Admin) Keys(ctx context.Context, take func([]wire.Entry)) (map[string]wire.TableEntry, error) {
	if err := a.server.client.readTensors(ctx, wire.Request{Flags: wire.FlagAll}, "", take); err != nil {
		return nil, err
	}
	return a.server.client.Tables(ctx)
}

// Checkpoint has server 0 take all servers through a checkpoint.
func (c *Client) Checkpoint(ctx context.Context) (wire.Outcome, error) {
	admin, err := DialAdmin(ctx, c.Member, 0, c.Member.View().Servers.List[0])
	if err != nil {
		return wire.Outcome{}, err
	}
	defer admin.Close()
	return admin.Order(ctx, wire.Order{Step: wire.StepTake})
}

// Reports asks each server of a roster that has joined for its report, and returns that or an error for each rank.
func Reports(ctx context.Context, m *control.Member, roster *wire.Roster) ([]wire.ServerReport, []error) {
	reports, errs := make([]wire.ServerReport, len(roster.Servers)), make([]error, len(roster.Servers))
	var asking errgroup.Group
	asking.SetLimit(parallelDials)
	for rank, at := range roster.Servers {
		if at.ID == "" {
			continue
		}
		asking.Go(func() error {
			admin, err := DialAdmin(ctx, m, rank/max(roster.Groups, 1), at)
			if err == nil {
				err = admin.ask(ctx, wire.Report, nil, &reports[rank])
			}
			if err == nil && reports[rank].HasTables {
				var tables map[string]wire.TableEntry
				tables, err = admin.server.client.Tables(ctx)
				reports[rank].Tables = slices.Collect(maps.Values(tables))
			}
			admin.Close()
			errs[rank] = err
			return nil
		})
	}
	_ = asking.Wait() // None of them fails.
	return reports, errs
}
