// Package store is the service for stored tensors: pushes, pulls, optimiser steps, and the list of keys.
package store

import (
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/loop"
	"github.com/pinion-ps/pinion/kv/internal/pipeline"
	"github.com/pinion-ps/pinion/kv/internal/service"
	"github.com/pinion-ps/pinion/kv/internal/storage"
	"github.com/pinion-ps/pinion/kv/internal/storage/journal"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A Service serves the tensors of one server. The zero Service is ready to use.
type Service struct {
	pulls container.FreeList[pull]
}

// Handlers implements [service.Service].
func (s *Service) Handlers() map[wire.Op]service.Handler {
	return map[wire.Op]service.Handler{
		wire.Push: service.Stage, wire.Delete: service.Stage, wire.Pull: s.pull, wire.Stat: stat, wire.List: list, wire.Release: release,
		wire.Lock: service.Control, wire.Unlock: service.Control, wire.Commit: service.Control, wire.Abort: service.Control,
	}
}

// snapshot returns the one that a request reads, or nil if it reads the store as it is.
func snapshot(c *service.Conn, r *wire.Request) (*storage.Hold, error) {
	if !r.Flags.Has(wire.FlagSnapshot) {
		return nil, nil
	}
	h := c.Caller.Hold(uint64(r.Stamp))
	return h, c.Host.Storage.Store.CheckHold(h)
}

func release(c *service.Conn, r *wire.Request, _ *fabric.Delivery) error {
	c.Host.Storage.Release(&c.Caller, uint64(r.Stamp))
	return nil
}

func stat(c *service.Conn, r *wire.Request, _ *fabric.Delivery) error {
	var entry []byte
	h, err := snapshot(c, r)
	if err == nil {
		entry, err = c.Host.Storage.Store.Stat(string(r.Key), h)
	}
	c.ReplyAfter(c.Host.Storage.Store.Logged(string(r.Key)), r.ID, entry, err)
	return nil
}

func list(c *service.Conn, r *wire.Request, _ *fabric.Delivery) error {
	var page []byte
	h, err := snapshot(c, r)
	if err == nil {
		page = c.Host.Storage.Store.Tensors(r.Seq, h, string(r.Key), r.Flags.Has(wire.FlagAll))
	}
	c.ReplyAfter(c.Host.Storage.Store.Appended(), r.ID, page, err)
	return nil
}

// A pull sends the parts that it has pinned, which no write changes. It implements [service.Read] and [pipeline.Work].
type pull struct {
	pipeline.Task
	service *Service
	host    *service.Host
	request *service.Request
	header  wire.Request
	hold    *storage.Hold
	blocks  []*storage.Block
	use     uint64 // tells one request from the next
}

func (s *Service) pull(c *service.Conn, r *wire.Request, d *fabric.Delivery) error {
	h, layout := c.Host, wire.NewLayout(r.Key, r.Size, c.Host.Servers)
	q, err := c.Accept(r, d, layout)
	if err != nil {
		return err
	}
	p := s.pulls.Get()
	h.Pipeline.Init(&p.Task, r, layout, 1)
	p.Key, p.Operands[0], p.Lane, p.Work = h.Storage.Store.Key(r.Key), &q.Operand, &c.Lane, p
	shape := p.header.Shape[:0]
	shape = append(shape, r.Shape...)
	p.service, p.host, p.request, p.header, p.hold = s, h, q, *r, nil
	p.header.Shape, p.header.Key = shape, nil
	if !r.Flags.Has(wire.FlagSnapshot) {
		added, err := c.AddRead(r, q, p.Key, p)
		if !added {
			s.pulls.Put(p)
		}
		return err
	}
	if p.hold, err = snapshot(c, r); err == nil {
		_, err = p.Pin()
	}
	p.Send(0, err)
	return nil
}

func (p *pull) Pin() (logged journal.Position, err error) {
	p.blocks, logged, err = p.host.Storage.Store.Pin(p.blocks, p.Key, &p.header, p.Layout, p.hold)
	return logged, err
}

func (p *pull) Unpin() {
	for _, b := range p.blocks {
		p.host.Storage.Store.Release(b)
	}
	p.blocks = container.Emptied(p.blocks)
}

func (p *pull) Send(after journal.Position, refusal error) {
	p.request.Task = p
	if store, use := p.host.Storage.Store, p.use; !store.Synced(after) {
		store.WhenSynced(after, func() {
			if p.use == use {
				p.Send(0, refusal)
			}
		})
		return
	}
	switch {
	case refusal != nil:
		p.Finish(refusal)
	case p.request.InlineOut && len(p.blocks) == 1:
		p.Operands[0] = nil
		p.request.Answer(p.blocks[0].Bytes(), nil)
		p.Finish(nil)
	default:
		p.host.Pipeline.Start(&p.Task)
	}
}

func (p *pull) Begin() error { return nil }

func (p *pull) Prepare(st *pipeline.Step) (cost int, _ error) {
	st.Result = p.blocks[(st.Offset-p.Offset)/p.Layout.Stride()].Bytes()
	return 2 * st.Size * len(st.Mapped), nil
}

func (p *pull) Compute(st *pipeline.Step, _ *loop.Local) error {
	copy(st.Mapped[0], st.Result)
	return nil
}

func (p *pull) Abort(why error) {
	p.host.Pipeline.Stop(&p.Task)
	p.Finish(why)
}

func (p *pull) Finish(err error) {
	p.Answer(err)
	p.Unpin()
	p.request, p.hold, p.Lane = nil, nil, nil
	p.use++
	p.service.pulls.Put(p)
}
