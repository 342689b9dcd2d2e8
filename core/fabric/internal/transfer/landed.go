package transfer

import (
	"cmp"
	"slices"

	"github.com/pinion-ps/pinion/core"
)

// A destination may hold something that its owner needs until the peer's bytes have replaced it, as the input of a sum
// in place does. If the peer is lost half-way, the owner must know which is which, and no element may be part of both.
// So with [Grant.Landed] the peer's device writes to a bounce buffer, and a stream is read in whole elements.

// element is the widest that is never torn. Pieces start at multiples of it, if transfers do.
const element = 16

// A Span is the bytes from From up to To.
type Span struct{ From, To int64 }

// Spans are in order, and neither overlap nor touch.
type Spans []Span

// Add adds the bytes from from up to to.
func (s *Spans) Add(from, to int64) {
	if from >= to {
		return
	}
	first, _ := slices.BinarySearchFunc(*s, from, func(each Span, at int64) int { return cmp.Compare(each.To, at) })
	end := first
	for ; end < len(*s) && (*s)[end].From <= to; end++ {
		from, to = min(from, (*s)[end].From), max(to, (*s)[end].To)
	}
	*s = slices.Replace(*s, first, end, Span{from, to})
}

// record notes that n bytes have landed at an offset of a grant.
func (e *Engine) record(slot uint32, offset uint64, n int) {
	if g := e.grants[slot].user; g != nil && g.Landed != nil {
		g.Landed.Add(int64(offset), int64(offset)+int64(n))
	}
}

// landWhole is Land for a put that is recorded. It holds back a part of an element until the rest has come.
func (l *lane) landWhole(buffered []byte, left int) (n int, err error) {
	in, e := &l.landing, l.engine
	if buffered == nil {
		room := e.node.streamed[:]
		switch counter, counts := l.rail.Link.(core.Counter); {
		case in.gpu != nil:
			b := e.node.takeBounce(in.gpu, false)
			defer b.release()
			room = b.mem
		case !counts:
		case in.carried > 0:
			room = room[:element-in.carried]
		default:
			if whole := wholeOf(counter.Unread(), left); whole > 0 {
				n, err = l.rail.Link.Read(in.mem[:whole])
				e.node.Loop.MarkHeavy()
				l.advance(n)
				return n, err
			}
		}
		if n, err = fill(l.rail.Link, room[:min(len(room), left)]); err != nil {
			return 0, err
		}
		buffered = room[:n]
	}
	n = len(buffered)
	if in.carried > 0 {
		taken := copy(in.carry[in.carried:], buffered)
		in.carried, buffered, left = in.carried+taken, buffered[taken:], left-taken
		if in.carried < element && left > 0 {
			return n, nil
		}
		if err = l.put(in.carry[:in.carried]); err != nil {
			return n, err
		}
	}
	whole := wholeOf(len(buffered), left)
	in.carried = copy(in.carry[:], buffered[whole:])
	return n, l.put(buffered[:whole])
}

// wholeOf is how many of n bytes are whole elements, of a piece that has so many left.
func wholeOf(n, left int) int {
	if n >= left {
		return left
	}
	return n &^ (element - 1)
}

// fill reads what a link has, up to the length of p.
func fill(link core.Link, p []byte) (n int, err error) {
	for more := 1; more > 0 && n < len(p) && err == nil; n += more {
		more, err = link.Read(p[n:])
	}
	return n, err
}

func (l *lane) put(bytes []byte) (err error) {
	if in := &l.landing; in.gpu == nil {
		l.engine.node.counters.recopied.Add(int64(copy(in.mem, bytes)))
	} else if len(bytes) > 0 {
		err = l.engine.bounceCopy(in.gpu, in.mem[:len(bytes)], bytes)
	}
	if err == nil {
		l.advance(len(bytes))
	}
	return err
}

func (l *lane) advance(n int) {
	in := &l.landing
	l.engine.record(in.slot, in.offset, n)
	in.mem, in.offset = in.mem[n:], in.offset+uint64(n)
}
