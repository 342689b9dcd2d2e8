// Package table is the service for embedding tables: it reads rows by id, and changes them.
package table

import (
	"fmt"

	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/loop"
	"github.com/pinion-ps/pinion/kv/internal/optimize"
	"github.com/pinion-ps/pinion/kv/internal/pipeline"
	"github.com/pinion-ps/pinion/kv/internal/service"
	"github.com/pinion-ps/pinion/kv/internal/storage"
	"github.com/pinion-ps/pinion/kv/internal/storage/rows"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A core can wait for only so many cache lines at once, and that bounds reading rows at
// random. So a large pull is shared among the loops, in runs that each takes as it is free.
const (
	runRows  = 256
	loopRows = 1024 // are worth waking another loop for
)

// A Service serves the tables of one server. The zero Service is ready to use.
type Service struct {
	tasks container.FreeList[task]
}

// Handlers implements [service.Service].
func (s *Service) Handlers() map[wire.Op]service.Handler {
	return map[wire.Op]service.Handler{wire.PushRows: s.move, wire.PullRows: s.move, wire.Tables: list}
}

func list(c *service.Conn, r *wire.Request, _ *fabric.Delivery) error {
	c.Reply(r.ID, c.Host.Storage.Store.Tables(r.Seq), nil)
	return nil
}

func (s *Service) move(c *service.Conn, r *wire.Request, d *fabric.Delivery) error {
	t := s.tasks.Get()
	if t.Recycle == nil {
		t.Recycle, t.readRun = func() { s.tasks.Put(t) }, t.read
	}
	return t.Start(t, c, r, d, wire.Layout{Size: r.Size, Part: wire.MaxPart, Servers: 1})
}

// A task is one request for rows, whose payload is their ids. It has at most one step.
// That may add rows to the table's index, so it is done in Prepare, on the first loop.
type task struct {
	service.Access
	found   []uint32 // the row of each id
	out     []byte
	readRun func(run int) // t.read, made once
}

func (t *task) Begin() error {
	table := t.Entry.Table
	switch {
	case t.Op == wire.PullRows || !t.Flags.Has(wire.FlagStep) || t.Rule.Kind == optimize.SGD:
		return nil
	case table.Kind == optimize.SGD:
		if err := table.KeepState(t.Rule.Kind); err != nil {
			return fmt.Errorf("server %d has no room for the optimiser's state of table %s: %w", t.Host.Rank, wire.Quote(t.Key), err)
		}
	}
	if err := storage.CheckOptimizer(t.Key, table.Kind, t.Rule.Kind); err != nil || t.End > 0 {
		return err
	}
	return t.push(nil) // Adam counts a step even on a server that has none of its rows.
}

func (t *task) Prepare(st *pipeline.Step) (cost int, _ error) {
	if t.Op == wire.PushRows {
		return 0, t.push(st.Sources[0])
	}
	ids := t.Request.Payload
	t.found, t.out = container.Zeroed(t.found, len(ids)/8), st.Result
	if t.out == nil {
		t.out = st.Mapped[0]
	}
	t.Host.Loops.Each((len(t.found)+runRows-1)/runRows, len(t.found)/loopRows, t.readRun)
	t.Entry.Table.ReadAbsent(t.out, t.found, ids)
	t.out = nil
	return 0, nil
}

// Compute is never called, since Prepare leaves nothing for it.
func (t *task) Compute(*pipeline.Step, *loop.Local) error { return nil }

// read is for any loop.
func (t *task) read(run int) {
	table, from := t.Entry.Table, run*runRows
	table.Read(t.out[from*4*table.Width:], t.found[from:min(from+runRows, len(t.found))], t.Request.Payload[8*from:])
}

// push changes no value if it fails.
func (t *task) push(src []byte) (err error) {
	if t.Repeats(0) {
		return nil
	}
	table := t.Entry.Table
	if t.found, err = table.Find(t.found[:0], t.Request.Payload); err != nil {
		return fmt.Errorf("server %d has no room for more rows of table %s: %w", t.Host.Rank, wire.Quote(t.Key), err)
	}
	t.Applied(0)
	t.apply(table, src)
	return nil
}

func (t *task) apply(table *rows.Table, src []byte) {
	switch stateful := t.Rule.Kind != optimize.SGD; {
	case t.Flags.Has(wire.FlagStep):
		if stateful && t.Flags.Has(wire.FlagFirst) {
			table.Steps++
		}
		table.Apply(t.Rule.At(table.Steps, true), stateful, t.found, src)
	case t.Flags.Has(wire.FlagSet):
		table.Values.Set(t.found, src)
	default: // Adding is a step of SGD with the learning rate -1.
		table.Apply(optimize.Rule{LearningRate: -1}.At(1, true), false, t.found, src)
	}
}
