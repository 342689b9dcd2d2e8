package server

import (
	"fmt"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/internal/wire"
	"github.com/pinion-ps/pinion/kv/reduce"
)

type store struct {
	entries map[string]*entry
	listed  []*entry // those whose home is here, in order of arrival
	bytes   int64
}

// An entry is this server's parts of one key, end to end.
type entry struct {
	wire.Entry
	layout wire.Layout
	data   core.Buffer
	parts  []partState
	listed bool

	// sums holds a 16-bit key in float32 once it has been added to, so that
	// many pushes are rounded once.
	sums core.Buffer

	// Pulls share the key, and a push has it alone. Tasks start in order of arrival.
	waiting taskList
	pulls   int
	pushing bool
}

type partState uint8

const (
	partEmpty  partState = iota
	partStored           // data has it
	partSummed           // sums has it, and data has it rounded
)

func (e *entry) free() {
	_ = e.data.Free()
	_ = e.sums.Free()
}

// part returns the stored bytes of the part at offset, and its state.
func (e *entry) part(offset int64, n int) ([]byte, *partState) {
	index := e.layout.Index(offset)
	return e.data.Bytes()[index*e.layout.Part:][:n], &e.parts[index]
}

func narrow(t dtype.Type) bool { return t == dtype.Float16 || t == dtype.BFloat16 }

// apply adds src to a part, or replaces it.
func (e *entry) apply(offset int64, src []byte, set bool, pair [][]byte) error {
	data, state := e.part(offset, len(src))
	switch {
	case set || *state == partEmpty:
		copy(data, src)
		*state = partStored
		return nil
	case !narrow(e.DType):
		return reduce.Sum(e.DType, data, append(pair[:0], data, src))
	}
	sums := e.sums.Bytes()[2*e.layout.Index(offset)*e.layout.Part:][:2*len(src)]
	if *state == partStored {
		if err := reduce.Widen(e.DType, sums, data); err != nil {
			return err
		}
		*state = partSummed
	}
	return reduce.Accumulate(e.DType, sums, data, src)
}

// find returns the entry for a request's tensor, making it if create is set.
func (s *Server) find(r *wire.Request, layout wire.Layout, create bool) (*entry, error) {
	e := s.store.entries[string(r.Key)]
	switch {
	case e != nil && !e.Equal(r.Spec):
		return nil, wire.StoredMismatch(r.Key, e.Spec, r.Spec)
	case e != nil:
		return e, nil
	case !create && layout.Home == s.Rank:
		return nil, wire.UnknownKey(r.Key)
	case !create:
		return nil, incomplete(r.Key)
	case len(s.store.entries) >= wire.MaxKeys:
		return nil, core.Errorf(core.ErrLimit, "server %d has no room for key %s: it holds %d keys, which is the limit",
			s.Rank, wire.Quote(r.Key), wire.MaxKeys).Fix("run more servers")
	}
	share := layout.Share(s.Rank)
	data, err := s.alloc(r.Key, share)
	if err != nil {
		return nil, err
	}
	e = &entry{
		Entry: wire.Entry{Key: string(r.Key), Spec: r.Clone()}, layout: layout,
		data: data, parts: make([]partState, (share+layout.Part-1)/layout.Part),
	}
	s.store.entries[e.Key] = e
	s.store.bytes += share
	return e, nil
}

func incomplete[K string | []byte](key K) error {
	return core.Errorf(wire.ErrIncomplete, "key %s is incomplete: its first push is still going on, or was cut short", wire.Quote(key)).
		Fix("wait for that push, or push it again with --set")
}

// list makes a key known to Stat and List. From then on it exists for good.
func (s *Server) list(e *entry) {
	if !e.listed && e.layout.Home == s.Rank {
		s.store.listed = append(s.store.listed, e)
	}
	e.listed = true
}

// lookUp answers the requests that are about keys rather than their values.
func (s *Server) lookUp(r *wire.Request) (payload []byte, err error) {
	switch r.Op {
	case wire.Stat:
		if e := s.store.entries[string(r.Key)]; e != nil && e.listed {
			payload = e.Append(nil)
		}
	case wire.Declare:
		var e *entry
		if e, err = s.find(r, wire.NewLayout(r.Key, r.Size, s.Servers), true); err == nil {
			s.list(e)
		}
	case wire.List:
		const room = fabric.MaxMessage - 2*wire.MaxKeyLength
		for i := r.Seq; i < uint64(len(s.store.listed)) && len(payload) < room; i++ {
			payload = s.store.listed[i].Append(payload)
		}
	}
	return payload, err
}

// access queues a push or a pull behind those that came before it for the same key.
func (s *Server) access(q *request, r *wire.Request, layout wire.Layout) {
	e, err := s.find(r, layout, r.Op == wire.Push)
	if err != nil {
		s.answer(q, nil, err)
		return
	}
	t := s.newTask(r, layout, 1)
	t.entry, t.key, t.lane = e, e.Key, &q.client.lane
	t.requests[0], q.task = q, t
	e.waiting.push(t)
	s.grantAccess(e)
}

func (s *Server) grantAccess(e *entry) {
	for t := e.waiting.first; t != nil && !e.pushing && (t.op == wire.Pull || e.pulls == 0); t = e.waiting.first {
		e.waiting.remove(t)
		if t.op == wire.Pull {
			e.pulls++
		} else {
			e.pushing = true
		}
		t.hasKey = true
		s.start(t)
	}
}

// prepare checks, before any part is touched, that a push or pull can be done whole.
func (s *Server) prepare(t *task) error {
	e := t.entry
	adds := false
	for offset := t.next; offset < t.end; offset += t.layout.Stride() {
		_, state := e.part(offset, 0)
		if t.op == wire.Pull && *state == partEmpty {
			return incomplete(e.Key)
		}
		adds = adds || t.op == wire.Push && t.flags&wire.FlagSet == 0 && *state != partEmpty
	}
	if adds && !e.DType.Summable() {
		return wire.NotSummable(e.Key, e.Spec)
	}
	if adds && narrow(e.DType) && e.sums.Len() == 0 {
		var err error
		if e.sums, err = s.Pool.Alloc(2 * e.data.Len()); err != nil {
			return fmt.Errorf("server %d has no room for the float32 sums of key %s: %w", s.Rank, wire.Quote(e.Key), err)
		}
	}
	return nil
}

// endAccess lets the next tasks have the key. A key that nothing has been stored
// under is forgotten, so that a failed first push leaves no trace.
func (s *Server) endAccess(t *task, err error) {
	e := t.entry
	if t.hasKey && t.op == wire.Pull {
		e.pulls--
	} else if t.hasKey {
		e.pushing = false
	}
	if t.op == wire.Push && (err == nil || t.applied) {
		s.list(e)
	}
	if !e.listed && !e.pushing && e.pulls == 0 && e.waiting.first == nil {
		s.store.bytes -= int64(e.data.Len())
		delete(s.store.entries, e.Key)
		e.free()
		return
	}
	s.grantAccess(e)
}
