package storage

import (
	"errors"

	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/internal/optimize"
	"github.com/pinion-ps/pinion/kv/internal/wire"
	"github.com/pinion-ps/pinion/kv/reduce"
)

const (
	// turnCost is about how many bytes a commit reads and writes before the links are read again. It is under a millisecond of work.
	turnCost = 8 << 20

	// loopCost is what is worth waking another loop for.
	loopCost = 1 << 20

	// keyCost is what looking a key up costs, as bytes.
	keyCost = 2 << 10
)

// An applier has the arithmetic of one turn, which the loops share.
type applier struct {
	jobs   []job
	runJob func(int) // s.run, made once
	rowWriter
}

// A job adds src to old, or applies it as a gradient, and leaves the result in dst.
type job struct {
	dtype    dtype.Type
	dst      []byte
	operands [2][]byte // old and src
	state    []byte
	fresh    bool // the state has yet to be set
	steps    bool
	step     optimize.Step
	spent    *Block // is released when it is done
}

// errTurn ends a turn in which not all could be done.
var errTurn = errors.New("the turn is over")

// Apply implements [commit.Work].
func (b *Batch) Apply() {
	s := b.store
	if b.time = 0; len(b.claims) > 0 {
		b.time = s.now()
	}
	// A commit on tables is synced a little later, with the record of its evictions.
	logged, later := s.logEnd(b, recordCommit), b.time != 0
	if logged && !later {
		s.log.Sync()
	}
	s.latest = max(s.latest, b.Stamp)
	if s.saving != nil {
		s.saving.committed(b)
	}
	if b.proceed(); logged && later && !s.freedAll {
		s.log.Sync()
	}
}

// proceed applies the batch for one turn. It can be held up, but cannot fail: the only memory that it lacks is for
// copies of what readers hold, and every reader ends or loses its hold.
func (b *Batch) proceed() {
	s := b.store
	if s.freedAll {
		return
	}
	if !s.Synced(b.borrowed) || s.awaitsCut(b.Stamp) {
		s.blocked.Push(&b.blockedNode, b)
		return
	}
	switch err := b.turn(); {
	case err == nil:
		s.announce(b)
		s.Commits.Applied(&b.Tx)
	case errors.Is(err, errTurn):
		s.host.Run(b.goOn)
	default:
		s.blocked.Push(&b.blockedNode, b)
		s.pressHolds()
	}
}

// turn returns nil when all has been applied.
func (b *Batch) turn() error {
	s := b.store
	for spent := 0; b.done < len(b.changes); b.done, b.doneParts = b.done+1, 0 {
		if spent >= turnCost {
			return errTurn
		}
		c := b.changes[b.done]
		cost, err := s.apply(b, c, turnCost-spent)
		if err != nil {
			return err
		}
		spent, c.entry = spent+cost+keyCost, nil
	}
	for last := len(b.claims) - 1; last >= 0; last-- {
		if err := s.settle(b, b.claims[last]); err != nil {
			return err
		}
		b.claims[last], b.claims = claim{}, b.claims[:last]
	}
	return nil
}

func (s *Store) apply(b *Batch, c *Change, allowance int) (cost int, err error) {
	if c.Op == wire.Delete {
		for _, key := range c.keys {
			s.delete(b, key)
		}
		return len(c.keys) * keyCost, nil
	}
	e := c.entry
	if e == nil { // It deletes rows of a table that is not stored.
		return 0, nil
	}
	if e.serial == 0 {
		s.insert(e, b.Stamp)
		s.unclear(e.Key)
	}
	s.touch(e, b)
	if c.Steps() && c.Rule.Kind != optimize.SGD {
		e.kind = c.Rule.Kind
	}
	if e.table != nil {
		return 8 * int(c.Size), s.applyRows(b, c)
	}
	for b.doneParts < len(c.pieces) && err == nil {
		var more int
		if cost >= allowance {
			err = errTurn
		} else if more, err = s.applyPart(b, c, b.doneParts); err == nil {
			cost += more
			b.doneParts++
		}
	}
	if cost >= 2*loopCost && !s.loading {
		s.host.Each(len(s.jobs), cost/loopCost-1, s.runJob)
	} else {
		for i := range s.jobs {
			s.run(i)
		}
	}
	for i := range s.jobs {
		s.Release(s.jobs[i].spent)
	}
	clear(s.jobs)
	s.jobs = s.jobs[:0]
	return cost, err
}

func (s *Store) delete(b *Batch, key string) {
	s.lastDelete = b.Logged
	s.clear(key)
	if e := s.entries[key]; e != nil {
		for _, h := range s.holds {
			if h.covers(key) && e.table == nil && h.kept[key] == nil {
				s.keep(h, e)
			}
		}
		s.touch(e, b)
		s.bury(e)
		s.remove(e)
	}
}

// applyPart sets a part, or adds the job that changes it. It changes no value if it fails.
func (s *Store) applyPart(b *Batch, c *Change, i int) (cost int, err error) {
	e, piece := c.entry, &c.pieces[i]
	p, src := &e.parts[c.first+i], piece.data
	switch {
	case src == nil:
		return 0, nil
	case p.data == nil || c.Flags.Has(wire.FlagSet) || piece.base != nil:
		piece.data = nil
		s.put(&p.data, src)
		if narrow(e.DType) {
			s.put(&p.state, nil)
		}
	case c.stateSize(piece) == 0 && !c.Steps() && p.data.owners > 1:
		// A reader has the old value, so the sum goes where the pushed one lies.
		s.jobs = append(s.jobs, job{dtype: e.DType, dst: src.Bytes(), operands: [2][]byte{p.data.Bytes(), src.Bytes()}, spent: p.data.share()})
		piece.data, cost = nil, 2*src.Len()
		s.put(&p.data, src)
	default:
		if cost, err = s.changeInPlace(c, p, piece); err != nil {
			return 0, err
		}
	}
	s.dirty(p, b.Stamp)
	return cost, nil
}

func (s *Store) changeInPlace(c *Change, p *part, piece *piece) (cost int, err error) {
	hasState := c.stateSize(piece) > 0
	if err = s.own(&p.data); err == nil && hasState {
		err = s.own(&p.state)
	}
	if err != nil {
		return 0, err
	}
	j := job{dtype: c.DType, dst: p.data.Bytes(), operands: [2][]byte{p.data.Bytes(), piece.data.Bytes()}, steps: c.Steps()}
	if hasState {
		if j.fresh = p.state == nil; j.fresh {
			s.put(&p.state, piece.spare)
			piece.spare = nil
		}
		j.state = p.state.Bytes()
	}
	cost = 2 * len(j.dst)
	if j.steps {
		if hasState {
			p.steps++
		}
		j.step, cost = c.Rule.At(p.steps, false), 4*len(j.dst)
	}
	s.jobs = append(s.jobs, j)
	return cost, nil
}

// run is for any loop. Check has ruled out every error of package reduce.
func (s *Store) run(i int) {
	j := &s.jobs[i]
	switch {
	case j.steps:
		if j.fresh {
			clear(j.state)
		}
		n := min(len(j.dst), len(j.state))
		j.step.Apply(j.dst, j.operands[1], [optimize.MaxStates][]byte{j.state[:n], j.state[n:]})
	case j.state == nil:
		_ = reduce.Sum(j.dtype, j.dst, j.operands[:])
	default:
		if j.fresh {
			_ = reduce.Widen(j.dtype, j.state, j.dst)
		}
		_ = reduce.Accumulate(j.dtype, j.state, j.dst, j.operands[1])
	}
}
