// Package table is the service for embedding tables: it reads rows by id, and has them changed.
package table

import (
	"encoding/binary"
	"fmt"
	"hash/fnv"

	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/loop"
	"github.com/pinion-ps/pinion/kv/internal/optimize"
	"github.com/pinion-ps/pinion/kv/internal/pipeline"
	"github.com/pinion-ps/pinion/kv/internal/service"
	"github.com/pinion-ps/pinion/kv/internal/storage/journal"
	"github.com/pinion-ps/pinion/kv/internal/storage/rows"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A Service serves the tables of one server. The zero Service is ready to use.
type Service struct {
	pulls container.FreeList[pull]
	found []uint32  // the row of each id of the pull that is being read
	room  []float32 // a row for each run of bags
}

// Handlers implements [service.Service].
func (s *Service) Handlers() map[wire.Op]service.Handler {
	return map[wire.Op]service.Handler{wire.PushRows: service.Stage, wire.PullRows: s.pull, wire.Tables: list, wire.Scan: scan}
}

func list(c *service.Conn, r *wire.Request, _ *fabric.Delivery) error {
	store := c.Host.Storage.Store
	c.ReplyAfter(store.Appended(), r.ID, store.Tables(r.Seq), nil)
	return nil
}

func scan(c *service.Conn, r *wire.Request, d *fabric.Delivery) error {
	q, err := wire.ParseScanQuery(d.Payload)
	if err != nil {
		return err
	}
	stored, key, history := c.Host.Storage, string(r.Key), fnv.New64a()
	page, err := stored.Store.Scan(key, q)
	_, _ = fmt.Fprint(history, page.History, c.Host.Servers, stored.State.Origin.ID) // A hash does not fail.
	page.History = history.Sum64()
	c.ReplyAfter(stored.Store.Logged(key), r.ID, wire.JSON(page), err)
	return nil
}

// A pull is one request for rows, whose payload is their ids. It implements [pipeline.Work], and has at most one step.
// It takes no lock. Rows are read and changed only within a turn of the first loop, so none is ever seen half changed.
type pull struct {
	pipeline.Task
	service *Service
	host    *service.Host
	request *service.Request
	header  wire.Request
	shape   [2]int64

	view               rows.View
	stored             []byte // the reply, if the request wants one
	logged             journal.Position
	out                []float32
	ids, ends, weights []byte
	runs               int
	readRun            func(run int) // p.read, made once
}

func (s *Service) pull(c *service.Conn, r *wire.Request, d *fabric.Delivery) error {
	h, layout := c.Host, wire.Layout{Size: r.Size, Part: wire.MaxPart, Servers: 1}
	q, err := c.Accept(r, d, layout)
	if err != nil {
		return err
	}
	p := s.pulls.Get()
	if p.readRun == nil {
		p.readRun = p.read
	}
	q.Keep(d.Payload)
	h.Pipeline.Init(&p.Task, r, layout, 1)
	p.Key, p.Operands[0], p.Lane, p.Work = h.Storage.Store.Key(r.Key), &q.Operand, &c.Lane, p
	p.service, p.host, p.request, p.header, p.shape, q.Task = s, h, q, *r, [2]int64(r.Shape), p
	p.header.Shape, p.header.Key = p.shape[:], nil
	h.Pipeline.Start(&p.Task)
	return nil
}

// Begin checks the key even on a server that has none of the rows.
func (p *pull) Begin() (err error) {
	if p.End == 0 {
		_, err = p.host.Storage.Store.View(p.Key, int(p.shape[1]), p.header.Init)
	}
	return err
}

func (p *pull) Prepare(st *pipeline.Step) (cost int, err error) {
	store, s := p.host.Storage.Store, p.service
	if p.view, err = store.View(p.Key, int(p.shape[1]), p.header.Init); err != nil {
		return 0, err
	}
	if p.logged, p.out = store.Logged(p.Key), optimize.Floats(st.Result); st.Result == nil {
		p.out = optimize.Floats(st.Mapped[0])
	}
	p.ids, p.ends, p.weights, _ = p.header.Lists(p.request.Payload) // It has been accepted.
	s.found = container.Zeroed(s.found, len(p.ids)/8)
	if p.runs = min(len(s.found)/rows.Run+1, int(p.shape[0])); p.ends != nil {
		s.room = container.Zeroed(s.room, p.runs*p.view.Width)
	}
	p.host.Loops.Each(p.runs, len(s.found)/rows.LoopRows, p.readRun)
	switch {
	case p.header.Flags.Has(wire.FlagStored):
		p.stored = make([]byte, len(s.found))
		for i, row := range s.found {
			if row != rows.Absent {
				p.stored[i] = 1
			}
		}
	case p.view.Table != nil:
		return 0, store.Missed(p.Key, s.found)
	}
	return 0, nil
}

// Compute is never called, since Prepare leaves nothing for it.
func (p *pull) Compute(*pipeline.Step, *loop.Local) error { return nil }

// read is for any loop.
func (p *pull) read(run int) {
	s, width, count := p.service, p.view.Width, int(p.shape[0])
	from, to, first := run*count/p.runs, (run+1)*count/p.runs, 0
	if p.ends == nil {
		p.view.Read(p.out[from*width:], s.found[from:to], p.ids[8*from:])
		return
	}
	if from > 0 {
		first = int(binary.LittleEndian.Uint16(p.ends[2*from-2:]))
	}
	p.view.Sum(p.out[from*width:], s.room[run*width:][:width], s.found, first, p.ids, p.ends[2*from:2*to], p.weights)
}

func (p *pull) Abort(why error) {
	p.host.Pipeline.Stop(&p.Task)
	p.Finish(why)
}

func (p *pull) Finish(err error) {
	p.request.AnswerAfter(p.logged, p.stored, err) // A crash could still undo the rows that it has read.
	p.request, p.view, p.stored, p.out, p.Lane, p.logged = nil, rows.View{}, nil, nil, nil, 0
	p.ids, p.ends, p.weights = nil, nil, nil
	p.service.pulls.Put(p)
}
