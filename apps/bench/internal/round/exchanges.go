package round

import (
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
	"github.com/pinion-ps/pinion/kv"
)

// exchanges is the load of exchanges with servers that run [Echo].
type exchanges struct {
	*worker
	replies []int
	flights []flight
}

// A flight is the tensors of one exchange among those that are under way together.
type flight struct {
	sent, received tensors
	handle         kv.Handle
	started        time.Duration
}

// startExchanges has each server send back the tensors that replies lists. With no list it sends
// one, which changes with each batch; all must then be alike.
func (w *worker) startExchanges(infos []kv.Info, replies []int, inFlight int) (_ load, err error) {
	e := &exchanges{worker: w, replies: replies, flights: make([]flight, inFlight)}
	wanted := make([]kv.Info, w.Servers()*max(len(replies), 1))
	for i := range wanted {
		wanted[i] = infos[e.source(i, len(infos))]
	}
	for i := 0; i < inFlight && err == nil; i++ {
		if e.flights[i].sent, err = w.alloc(infos...); err == nil {
			e.flights[i].received, err = w.alloc(wanted...)
		}
	}
	return e, err
}

// source is the tensor that a reply repeats.
func (e *exchanges) source(reply, sent int) int {
	if e.replies == nil {
		return (e.batches + reply) % sent
	}
	return e.replies[reply%len(e.replies)]
}

// block is bytes that no other worker, batch, flight or key has. None is zero.
func (e *exchanges) block(flight, key int) []byte {
	random := rand.NewPCG(uint64(e.batches)<<32|uint64(e.rank), uint64(flight)<<32|uint64(key))
	block := make([]byte, 0, 8*period)
	for range period {
		block = binary.LittleEndian.AppendUint64(block, random.Uint64()|0x0101010101010101)
	}
	return block
}

func (e *exchanges) refresh(int) (err error) {
	for i, f := range e.flights {
		for reply := range f.received.list {
			f.received.list[reply].Key = f.sent.list[e.source(reply, len(f.sent.list))].Key
		}
		err = errors.Join(err, f.received.clear(), f.sent.fill(func(key int) []byte { return e.block(i, key) }))
	}
	return err
}

// run starts each flight again as soon as it has ended. After a failure it waits for those under way.
func (e *exchanges) run(count int, clock *measure.Clock) (err error) {
	for started, ended := 0, 0; ended < started || err == nil && started < count; {
		if err == nil && started < count && started-ended < len(e.flights) {
			f := &e.flights[started%len(e.flights)]
			f.started = clock.Now()
			if f.handle, err = e.StartExchange(e.ctx, kv.Exchange{Send: f.sent.list, Receive: f.received.list}); err == nil {
				started++
			}
			continue
		}
		f := &e.flights[ended%len(e.flights)]
		if failed := f.handle.Wait(e.ctx); err == nil {
			err = failed
		}
		clock.LapSince(f.started)
		ended++
	}
	return err
}

func (e *exchanges) right(count int) (bool, error) {
	for i, f := range e.flights[:min(count, len(e.flights))] {
		if ok, err := f.received.hold(func(reply int) []byte { return e.block(i, e.source(reply, len(f.sent.list))) }); !ok {
			return false, err
		}
	}
	return true, nil
}

func (*exchanges) end() error { return nil }
