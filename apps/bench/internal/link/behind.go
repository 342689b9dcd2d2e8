package link

import (
	"sync/atomic"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
	"github.com/pinion-ps/pinion/core/fabric"
)

// A bulk is the large transfer that small payloads wait behind. The leader lends its
// buffer for a whole batch, and the follower fetches it over and over.
type bulk struct {
	buffer measure.Buffer
	grant  fabric.Grant

	into     atomic.Pointer[[]byte] // on the follower, while it is to go on fetching
	window   fabric.Window
	transfer fabric.Transfer
	over     fabric.Signal
}

func (e *end) prepareBulk(plan note) (err error) {
	b := &e.bulk
	if int(plan.Behind) != len(b.buffer.Bytes) {
		if b.buffer, err = plan.Memory.Alloc(e.pool, e.gpu, int(plan.Behind)); err != nil {
			return err
		}
	}
	if e.leads {
		return b.buffer.Write(func(mem []byte) { measure.Fill(mem, pattern(plan.Seed, true)) })
	}
	b.into.Store(new(b.buffer.Bytes))
	return nil
}

func (e *end) lendBulk() error {
	e.bulk.grant.Memory = e.bulk.buffer.Bytes
	return e.peer.Load().Send(e.ctx, fabric.Message{Payload: []byte("bulk"), Grants: []*fabric.Grant{&e.bulk.grant}})
}

// fetchBulk runs on the node's progress loop, and fetches the window again and again until the batch ends.
func (e *end) fetchBulk(w fabric.Window, into []byte) {
	b := &e.bulk
	b.window = w
	b.transfer.Done = func(err error) {
		if err == nil && b.into.Load() != nil {
			if err = b.window.Fetch(&b.transfer, into, 0); err == nil {
				return
			}
		}
		if b.window.Release(); err != nil {
			e.Down(nil, err)
		}
		b.over.Fire()
	}
	b.transfer.Done(nil)
}

// endBulk waits for the last fetch, and checks it.
func (e *end) endBulk(plan note) (right bool, err error) {
	b := &e.bulk
	if e.leads {
		return true, b.grant.Wait(e.ctx)
	}
	b.into.Store(nil)
	if err = e.node.Wait(e.ctx, &b.over); err != nil {
		return false, err
	}
	landed, err := b.buffer.Read()
	return measure.Repeats(landed, pattern(plan.Seed, true)), err
}
