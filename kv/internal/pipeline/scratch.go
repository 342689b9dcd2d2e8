package pipeline

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/process"
	"github.com/pinion-ps/pinion/kv/internal/wire"
	"github.com/pinion-ps/pinion/mempool"
)

// Every step that cannot borrow its operands' memory takes scratch memory from one arena. That is a single
// pool buffer, so what a server pins grows with neither its clients nor its loops. Lanes queue for room in it.

const (
	// stallTime is how long the arena may go without a step ending before the clients that hold
	// it count as stopped. Waiting lanes then use Go's memory, at the cost of a copy.
	stallTime = 50 * time.Millisecond

	scratchAlign = 64
)

// errNoScratch means that the lane has been queued.
var errNoScratch = errors.New("no scratch memory is free")

type scratchPool struct {
	pool    *mempool.Pool
	limit   int64
	arena   *arena // that new steps use; it has no buffer while it has no step
	steps   int    // under way, with or without scratch memory
	waiting []*Lane

	flow  flow
	alarm process.Alarm
}

// A flow says whether steps are ending while lanes wait.
type flow uint8

const (
	unwatched  flow = iota
	watched         // the alarm is set, and no step has ended since
	progressed      // the alarm is set, and a step has ended
	stalled         // none ended for stallTime
)

type arena struct {
	buffer core.Buffer
	gaps   []gap // in order
	steps  int
}

type gap struct{ offset, size int }

// A scratch is one step's memory.
type scratch struct {
	mem    []byte
	arena  *arena // nil for Go's memory
	offset int
}

// Close stops the pipeline's timer. The first loop has ended.
func (p *Pipeline) Close() { p.scratch.alarm.Set(time.Time{}) }

func (p *Pipeline) scratchSize() int {
	return int(p.pace.ScratchSize(p.scratch.limit, p.scratch.pool.Pinnable(), p.Workers))
}

// takeScratch returns n bytes, or errNoScratch, or the pool's error.
func (p *Pipeline) takeScratch(l *Lane, n int) (scratch, error) {
	s, a := &p.scratch, p.scratch.arena
	if a.steps == 0 {
		switch err := a.open(s.pool, p.scratchSize(), n); {
		case err == nil || s.steps > 0:
		case errors.Is(err, core.ErrPoolLimit) && n <= DefaultDepth*wire.MaxPart:
			return scratch{mem: make([]byte, n)}, nil // A full server goes on serving.
		default:
			return scratch{}, err
		}
	}
	// Behind a lane that found no room, none may take any: small steps would starve it.
	if i := slices.IndexFunc(a.gaps, func(g gap) bool { return g.size >= n }); i >= 0 && (len(s.waiting) == 0 || s.flow == stalled || a.steps == 0) {
		return a.take(i, n), nil
	}
	if s.flow == stalled && l.bytes == 0 {
		return scratch{mem: make([]byte, n)}, nil
	}
	if !l.needsScratch {
		l.needsScratch, s.waiting = true, append(s.waiting, l)
	}
	if s.flow == unwatched {
		s.watch()
	}
	return scratch{}, errNoScratch
}

// open takes less than size from a pool that is nearly full.
func (a *arena) open(pool *mempool.Pool, size, least int) (err error) {
	for ; ; size /= 2 {
		if a.buffer, err = pool.Alloc(max(size, least)); err == nil {
			a.gaps = append(a.gaps[:0], gap{0, a.buffer.Len()})
		}
		if size <= least || !errors.Is(err, core.ErrPoolLimit) {
			return err
		}
	}
}

func (a *arena) take(i, n int) scratch {
	g := &a.gaps[i]
	taken := scratch{a.buffer.Bytes()[g.offset:][:n], a, g.offset}
	g.offset, g.size = g.offset+n, g.size-n
	if g.size == 0 {
		a.gaps = slices.Delete(a.gaps, i, i+1)
	}
	a.steps++
	return taken
}

// give is told whether a device may still write the memory. The whole arena
// is then left to the pool's quarantine, once its other steps have ended.
func (s *scratchPool) give(given scratch, quarantined bool) {
	a := given.arena
	if a == nil {
		return
	}
	switch s.flow {
	case watched:
		s.flow = progressed
	case stalled:
		s.flow = unwatched
	}
	if quarantined && a == s.arena {
		s.arena = new(arena)
	}
	a.steps--
	if a.steps == 0 {
		// The pool keeps it pinned for the next step, and lets it go when the server is idle.
		_ = a.buffer.Free()
		a.gaps = a.gaps[:0]
		return
	}
	merged := gap{given.offset, len(given.mem)}
	from, _ := slices.BinarySearchFunc(a.gaps, merged, func(g, h gap) int { return cmp.Compare(g.offset, h.offset) })
	to := from
	if to < len(a.gaps) && a.gaps[to].offset == merged.offset+merged.size {
		merged.size, to = merged.size+a.gaps[to].size, to+1
	}
	if from > 0 && a.gaps[from-1].offset+a.gaps[from-1].size == merged.offset {
		from--
		merged = gap{a.gaps[from].offset, a.gaps[from].size + merged.size}
	}
	a.gaps = slices.Replace(a.gaps, from, to, merged)
}

// wakeWaiting lets the lanes that wait try again, in order.
func (p *Pipeline) wakeWaiting() {
	for _, l := range p.scratch.waiting {
		l.needsScratch = false
		p.schedule(l)
	}
	p.scratch.waiting = p.scratch.waiting[:0]
}

func (s *scratchPool) watch() {
	s.flow = watched
	s.alarm.Set(time.Now().Add(stallTime))
}

func (p *Pipeline) checkStall() {
	switch s := &p.scratch; {
	case len(s.waiting) == 0:
		s.flow = unwatched
	case s.flow == progressed:
		s.watch()
	default:
		s.flow = stalled
		p.wakeWaiting()
	}
}
