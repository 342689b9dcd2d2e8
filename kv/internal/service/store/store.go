// Package store is the service for stored tensors: pushes, pulls, optimiser steps, and the list of keys.
package store

import (
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/loop"
	"github.com/pinion-ps/pinion/kv/internal/pipeline"
	"github.com/pinion-ps/pinion/kv/internal/service"
	"github.com/pinion-ps/pinion/kv/internal/storage"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A Service serves the tensors of one server. The zero Service is ready to use.
type Service struct {
	tasks container.FreeList[task]
}

// Handlers implements [service.Service].
func (s *Service) Handlers() map[wire.Op]service.Handler {
	return map[wire.Op]service.Handler{wire.Push: s.move, wire.Pull: s.move, wire.Stat: stat, wire.Declare: declare, wire.Delete: remove, wire.List: list}
}

func stat(c *service.Conn, r *wire.Request, _ *fabric.Delivery) error {
	c.Reply(r.ID, c.Host.Storage.Store.Stat(r.Key), nil)
	return nil
}

func declare(c *service.Conn, r *wire.Request, _ *fabric.Delivery) error {
	c.Reply(r.ID, nil, c.Host.Storage.Store.Declare(r))
	return nil
}

func list(c *service.Conn, r *wire.Request, _ *fabric.Delivery) error {
	c.Reply(r.ID, c.Host.Storage.Store.Tensors(r.Seq), nil)
	return nil
}

// remove deletes a tensor or a table, once: the key may have been pushed again before the request is sent a second time.
func remove(c *service.Conn, r *wire.Request, d *fabric.Delivery) error {
	q, err := c.Accept(r, d, wire.Layout{})
	if err != nil {
		return err
	}
	if !q.Receipt.Done {
		c.Host.Storage.Store.Delete(r.Key)
	}
	q.Answer(nil, nil)
	return nil
}

func (s *Service) move(c *service.Conn, r *wire.Request, d *fabric.Delivery) error {
	t := s.tasks.Get()
	if t.Recycle == nil {
		t.Recycle = func() { s.tasks.Put(t) }
	}
	return t.Start(t, c, r, d, wire.NewLayout(r.Key, r.Size, c.Host.Servers))
}

// A task is one push or pull. Each of its steps is one part.
type task struct{ service.Access }

func (t *task) change() storage.Change { return storage.Change{Flags: t.Flags, Rule: t.Rule} }

func (t *task) Begin() error {
	if t.Op == wire.Pull {
		return t.Host.Storage.Store.CheckComplete(t.Entry, t.Offset, t.End)
	}
	return t.Host.Storage.Store.PreparePush(t.Entry, t.change(), t.Offset, t.End)
}

func (t *task) Prepare(st *pipeline.Step) (cost int, _ error) {
	switch {
	case t.Op == wire.Pull:
		st.Result = t.Entry.Part(st.Offset, st.Size)
		return 2 * st.Size * len(st.Mapped), nil
	case t.Repeats(st.Offset):
		return 0, nil
	}
	t.Applied(st.Offset)
	t.Entry.Preserve(t.change(), st.Offset, st.Size)
	if t.Flags.Has(wire.FlagStep) {
		return 16 * st.Size, nil // An optimiser's arithmetic takes as long as moving so many bytes.
	}
	return 2 * st.Size, nil
}

func (t *task) Compute(st *pipeline.Step, local *loop.Local) error {
	if t.Op == wire.Pull {
		copy(st.Mapped[0], st.Result)
		return nil
	}
	local.Slices = container.Zeroed(local.Slices, 2)
	return t.Entry.Apply(t.change(), st.Offset, st.Sources[0], local.Slices)
}
