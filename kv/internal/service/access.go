package service

import (
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/optimize"
	"github.com/pinion-ps/pinion/kv/internal/pipeline"
	"github.com/pinion-ps/pinion/kv/internal/storage"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// An Access is a push or a pull on one stored key. It waits for the key's lock, and is then a task on its
// connection's lane. A service embeds it in a [pipeline.Work], whose Finish it supplies.
type Access struct {
	pipeline.Task
	Host    *Host
	Entry   *storage.Entry
	Rule    optimize.Rule
	Request *Request

	// Recycle is called when the access has ended, and can be used again.
	Recycle func()

	lock storage.Lock
}

// Start takes a request, and queues it behind those that came before it for the same key.
func (a *Access) Start(work pipeline.Work, c *Conn, r *wire.Request, d *fabric.Delivery, layout wire.Layout) error {
	q, err := c.Accept(r, d, layout)
	if err != nil {
		return err
	}
	h, repeated := c.Host, q.Receipt != nil && q.Receipt.Done
	if !repeated {
		a.Entry, err = h.Storage.Store.Find(r, layout, r.Op.Rows() || r.Op == wire.Push && !r.Steps())
	}
	if err != nil || repeated {
		q.Answer(nil, err)
		a.Recycle()
		return nil
	}
	h.Pipeline.Init(&a.Task, r, layout, 1)
	a.Key, a.Operands[0], a.Lane, a.Work = a.Entry.Key, &q.Operand, &c.lane, work
	a.Host, a.Rule, a.Request, q.Task = h, r.Rule, q, a
	if a.lock.Granted == nil { // It is made once, so that later accesses allocate nothing.
		a.lock.Granted = func() { a.Host.Pipeline.Start(&a.Task) }
	}
	h.Storage.Store.Lock(&a.lock, a.Entry, r.Op.Pushes())
	return nil
}

func (a *Access) part(offset int64) int64 { return (offset - a.Offset) / a.Layout.Stride() }

// Repeats reports whether an earlier sending of the same push has applied the part at offset.
func (a *Access) Repeats(offset int64) bool { return a.Request.Receipt.Has(a.part(offset)) }

// Applied records that the push changes the part at offset.
func (a *Access) Applied(offset int64) {
	a.Request.Receipt.Add(a.part(offset))
	a.Host.Storage.Store.Changed(&a.lock)
}

// Finish answers the request, and lets the next have the key.
func (a *Access) Finish(err error) {
	a.Answer(err)
	a.Host.Storage.Store.Unlock(&a.lock, err == nil)
	a.Entry, a.Request = nil, nil
	a.Recycle()
}

// Abort gives the access up. The parts that a push has applied stay.
func (a *Access) Abort(why error) {
	a.Host.Pipeline.Stop(&a.Task)
	a.Finish(why)
}
