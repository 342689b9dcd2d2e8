package round

import (
	"errors"
	"slices"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
)

// period is after how many elements a tensor repeats. It is prime, so that a part in the
// wrong place shows, and small enough for the sum of kv.MaxWorkers to be exact in float32.
const period = 1021

// sums is the load of push-pull.
type sums struct {
	*worker
	in, out tensors
}

func (w *worker) startSums(infos []kv.Info) (_ load, err error) {
	s := &sums{worker: w}
	if s.in, err = w.alloc(infos...); err == nil {
		s.out, err = w.alloc(infos...)
	}
	return s, err
}

// addend is a rank's value at a place in the period.
func addend(t dtype.Type, place, batch, rank, workers int) int {
	if t.Bits() > 16 {
		return place + 1 + rank%2
	}
	// A 16-bit sum is exact up to 256, so only two ranks at a time give anything.
	if (place+batch+rank)%workers < 2 {
		return place%127 + 1 + rank%2
	}
	return 0
}

func expected(t dtype.Type, place, batch, workers int) (sum int) {
	for rank := range workers {
		sum += addend(t, place, batch, rank, workers)
	}
	return sum
}

// blocks gives the period of each tensor, which starts at another place for each key and batch.
func (s *sums) blocks(value func(t dtype.Type, place int) int) func(key int) []byte {
	twice := map[dtype.Type][]byte{}
	return func(key int) []byte {
		t := s.in.list[key].DType
		if twice[t] == nil {
			values := make([]int, period)
			for place := range values {
				values[place] = value(t, place)
			}
			twice[t] = slices.Repeat(measure.Encode(t, values), 2)
		}
		width := t.Bits() / 8
		return twice[t][(s.batches+key)%period*width:][:period*width]
	}
}

func (s *sums) refresh(int) error {
	own := s.blocks(func(t dtype.Type, place int) int { return addend(t, place, s.batches, s.rank, s.workers) })
	return errors.Join(s.out.clear(), s.in.fill(own))
}

func (s *sums) run(count int, clock *measure.Clock) error {
	for range count {
		if err := s.PushPull(s.ctx, kv.Sum, s.in.list, s.out.list); err != nil {
			return err
		}
		clock.Lap(1)
	}
	return nil
}

func (s *sums) right(int) (bool, error) {
	return s.out.hold(s.blocks(func(t dtype.Type, place int) int { return expected(t, place, s.batches, s.workers) }))
}

func (*sums) end() error { return nil }
