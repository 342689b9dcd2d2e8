package round

import (
	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/collective"
)

// allReduces is the load of all-reduce in place. It times sums of zeros, which stay finite, and then checks a sum of other values.
type allReduces struct{ sums }

func (w *worker) startAllReduces(info kv.Info) (load, error) {
	t, err := w.alloc(info)
	return &allReduces{sums{w, t, t}}, err
}

func (a *allReduces) refresh(int) error { return a.in.clear() }

// run reads the clock before and after each call, as the programs of the peers do.
func (a *allReduces) run(count int, clock *measure.Clock) error {
	call := collective.Call{Kind: collective.AllReduce, Op: collective.Sum, In: a.in.list, Out: a.out.list}
	for range count {
		start := clock.Now()
		if err := a.group.Do(a.ctx, call); err != nil {
			return err
		}
		clock.LapSince(start)
	}
	return nil
}

func (a *allReduces) right(count int) (bool, error) {
	zeros, err := a.out.hold(func(int) []byte { return make([]byte, 4*period) })
	if err == nil {
		err = a.sums.refresh(count)
	}
	if err == nil {
		err = a.group.AllReduce(a.ctx, collective.Sum, a.out.list[0], a.in.list[0])
	}
	if err != nil || !zeros {
		return false, err
	}
	return a.sums.right(count)
}
