package scheduler

import (
	"bytes"
	"fmt"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// maxBarriers limits the barriers that some workers have reached and others have not.
const maxBarriers = 1024

// A set is the workers that started together.
type set struct {
	number    uint64
	workers   []*member // by rank; nil once it has left
	remaining int
	broken    error // why the first one left
	barriers  map[uint64]*barrier
}

type barrier struct {
	questions []uint64 // by rank; 0 until it arrives
	values    [][]byte
	arrived   int
}

func newSet(number uint64, workers []*member) *set {
	s := &set{number: number, workers: workers, remaining: len(workers), barriers: map[uint64]*barrier{}}
	for _, m := range workers {
		m.set = s
	}
	return s
}

func (s *set) present() []*member {
	if s == nil {
		return nil
	}
	return s.workers
}

func (s *set) arrive(m *member, question uint64, a wire.Agree) {
	b := s.barriers[a.Seq]
	switch {
	case b == nil && s.broken != nil:
		m.refuse(question, s.broken)
		return
	case b == nil && len(s.barriers) == maxBarriers:
		m.refuse(question, core.Errorf(core.ErrLimit, "%d barriers are waiting for some worker, which is the limit", maxBarriers))
		return
	case b == nil:
		b = &barrier{questions: make([]uint64, len(s.workers)), values: make([][]byte, len(s.workers))}
		s.barriers[a.Seq] = b
	}
	if question == 0 || b.questions[m.rank] != 0 {
		m.peer.Abort(wire.Malformed("barrier"))
		return
	}
	b.questions[m.rank], b.values[m.rank] = question, a.Value
	if b.arrived++; b.arrived == len(s.workers) {
		s.answer(a.Seq, wire.Control{Dissent: b.dissent()})
	}
}

func (b *barrier) dissent() *wire.Dissent {
	for rank, value := range b.values {
		if !bytes.Equal(value, b.values[0]) {
			return &wire.Dissent{First: b.values[0], Rank: rank, Other: value}
		}
	}
	return nil
}

func (s *set) answer(seq uint64, answer wire.Control) {
	for rank, question := range s.barriers[seq].questions {
		if m := s.workers[rank]; m != nil && question != 0 {
			answer.ID = question
			answer.Post(m.peer)
		}
	}
	delete(s.barriers, seq)
}

// leave fails the barriers that m can no longer reach, and reports whether it was the last.
func (s *set) leave(m *member, why error) bool {
	s.workers[m.rank] = nil
	s.remaining--
	if s.broken == nil {
		s.broken = fmt.Errorf("the barrier cannot be passed: %w", why)
	}
	for seq, b := range s.barriers {
		if b.questions[m.rank] == 0 {
			s.answer(seq, wire.Control{Failure: wire.Fail(s.broken)})
		}
	}
	return s.remaining == 0
}
