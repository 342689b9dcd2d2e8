package membership

import (
	"bytes"
	"cmp"
	"fmt"
	"math"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A barrier follows the members that wait for each other in one scope. Each member counts its
// arrivals, and the nth barrier is passed when all have arrived n times. It holds nothing
// that their states do not say, so it is simply built again after a change of membership.
type barrier struct {
	scope   wire.Scope
	members []*member // workers before servers; nil for one that may yet come
	passed  uint64
	next    int // the members before this one have arrived at the next barrier

	since time.Time // when the first member arrived at the next barrier

	last   uint64 // how many can be passed, now that a member has left
	broken error  // why it did
}

type barrierKey struct {
	scope wire.Scope
	role  wire.Role // empty for both
	group int       // -1 for all
}

// arrivals is 0 for a member whose count is from an earlier generation or assignment.
func (s *Scheduler) arrivals(m *member, scope wire.Scope) uint64 {
	switch {
	case m == nil:
		return 0
	case m.Role == wire.Server && m.Server.Assigned == s.assigned, s.inGeneration(m) && m.Generation.Epoch == s.generation.Epoch:
		return m.Barriers[scope].Count
	case s.inGeneration(m):
		return s.generation.Base[scope]
	}
	return 0
}

// ended is how many of its barriers a member has heard the outcome of, or soon will.
func (s *Scheduler) ended(m *member, scope wire.Scope) uint64 {
	if s.inGeneration(m) && m.Generation.Epoch != s.generation.Epoch {
		return m.toldBarriers[scope]
	}
	return max(m.toldBarriers[scope], m.Barriers[scope].Ended)
}

func (s *Scheduler) barrierOf(m *member, scope wire.Scope) *barrier {
	key := barrierKey{scope, m.Role, -1}
	if scope&wire.BothRoles != 0 {
		key.role = ""
	}
	if scope&wire.OwnGroup != 0 {
		key.group = m.rank % s.size.Groups
	}
	if b := s.barriers[key]; b != nil {
		return b
	}
	b := &barrier{scope: scope, last: math.MaxUint64}
	add := func(rank int, m *member, left error) {
		if key.group >= 0 && rank%s.size.Groups != key.group {
			return
		}
		b.members = append(b.members, m)
		if left != nil && s.arrivals(m, scope) < b.last {
			b.last, b.broken = s.arrivals(m, scope), fmt.Errorf("the barrier cannot be passed: %w", left)
		}
	}
	if key.role != wire.Server {
		s.addWorkers(add)
	}
	for rank := 0; key.role != wire.Worker && rank < len(s.servers); rank++ {
		if last := s.departed[rank]; s.servers[rank] == nil && last != nil {
			add(rank, last, last.gone)
		} else {
			add(rank, s.servers[rank], nil)
		}
	}
	s.barriers[key] = b
	return b
}

func (s *Scheduler) addWorkers(add func(rank int, m *member, left error)) {
	if s.generation == nil {
		for rank := range s.size.Groups {
			add(rank, nil, nil)
		}
		return
	}
	for rank, m := range s.generation.members {
		switch {
		case !s.generation.Has(rank):
		case m == nil:
			add(rank, nil, nil)
		case m.gone == nil && s.wantsNext(m):
			add(rank, m, core.Errorf(wire.ErrRegrouping, "worker %d is regrouping", rank).Fix("regroup too"))
		default:
			add(rank, m, m.gone)
		}
	}
}

// leftOut is for a worker that was cut off while the others started a generation without it.
var leftOut = wire.Fail(core.Errorf(wire.ErrRegrouping, "the barrier cannot be passed: the other workers have regrouped without this one").Fix("regroup too"))

// checkBarriers passes the barriers that a member's arrival completes, and fails those at which it waits in vain.
func (s *Scheduler) checkBarriers(m *member) {
	for scope := range wire.Scopes + 1 {
		switch {
		case m.Role == wire.Worker && !s.inGeneration(m):
			s.endBarriers(m, wire.BarrierEnd{Scope: scope, Count: m.Barriers[scope].Count, Failure: leftOut})
		case s.arrivals(m, scope) > s.ended(m, scope):
			b := s.barrierOf(m, scope)
			s.advance(b)
			s.failBeyondLast(b, m)
		}
	}
}

func (s *Scheduler) advance(b *barrier) {
	for b.next < len(b.members) && s.arrivals(b.members[b.next], b.scope) > b.passed {
		b.next++
	}
	if b.next < len(b.members) {
		b.since = cmp.Or(b.since, s.now)
		return
	}
	b.passed, b.next, b.since = math.MaxUint64, 0, time.Time{}
	for _, m := range b.members {
		b.passed = min(b.passed, s.arrivals(m, b.scope))
	}
	end := wire.BarrierEnd{Scope: b.scope, Count: b.passed, Dissent: b.dissent()}
	for _, m := range b.members {
		s.endBarriers(m, end)
		s.failBeyondLast(b, m)
	}
}

// oldestBarrier says which workers have yet to come to the barrier that has waited longest, or returns nil.
func (s *Scheduler) oldestBarrier() (oldest *wire.Wait) {
	for _, b := range s.barriers {
		w := &wire.Wait{Kind: "barrier", Age: s.now.Sub(b.since)}
		if b.since.IsZero() || b.broken != nil || oldest != nil && w.Age <= oldest.Age {
			continue
		}
		for _, m := range b.members {
			if m != nil && m.Role == wire.Worker && s.arrivals(m, b.scope) <= b.passed {
				w.Lacks(m.rank)
			}
		}
		oldest = w
	}
	return oldest
}

// failBeyondLast fails a member's barriers that can never be passed, once those before them have ended.
func (s *Scheduler) failBeyondLast(b *barrier, m *member) {
	if count := s.arrivals(m, b.scope); count > b.last && max(b.passed, s.ended(m, b.scope)) >= b.last {
		s.endBarriers(m, wire.BarrierEnd{Scope: b.scope, Count: count, Failure: wire.Fail(b.broken)})
	}
}

func (s *Scheduler) endBarriers(m *member, end wire.BarrierEnd) {
	if m.gone == nil && end.Count > s.ended(m, end.Scope) {
		end.Epoch, m.toldBarriers[end.Scope] = barrierEpoch(&m.MemberState), end.Count
		s.send(m, wire.Update{Barrier: &end})
	}
}

// barrierEpoch is the one within which a member counts barriers: a worker's generation, or a server's assignment.
func barrierEpoch(s *wire.MemberState) wire.Epoch { return max(s.Generation.Epoch, s.Server.Assigned) }

// dissent compares the members' values at the barrier that was passed last. One that is two barriers further no longer says its value.
func (b *barrier) dissent() *wire.Dissent {
	var first *member
	value := func(m *member) []byte { return m.Barriers[b.scope].Values[b.passed%2] }
	for _, m := range b.members {
		switch {
		case m.Barriers[b.scope].Count > b.passed+1:
		case first == nil:
			first = m
		case !bytes.Equal(value(m), value(first)):
			return &wire.Dissent{FirstRank: first.rank, First: value(first), Rank: m.rank, Other: value(m)}
		}
	}
	return nil
}
