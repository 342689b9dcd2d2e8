package commit

import (
	"slices"
	"testing"

	"github.com/pinion-ps/pinion/core/sim"
)

// A holder has its keys exactly when no holder that asked before it, and has not let go, conflicts with it. It is told that once.
func TestLocksGoInOrderOfArrival(t *testing.T) {
	t.Parallel()
	conflict := func(a, b *Holder) bool {
		return (a.Writes || b.Writes) && slices.ContainsFunc(a.Keys, func(key string) bool { return slices.Contains(b.Keys, key) })
	}
	sim.Run(t, 300, func(w *sim.World) {
		var (
			locks Locks
			line  []*Holder
		)
		holders, told := make([]Holder, 1+w.IntN(8)), map[*Holder]bool{}
		unlock := func(h *Holder) {
			locks.Unlock(h)
			line, told[h] = slices.DeleteFunc(line, func(other *Holder) bool { return other == h }), false
		}
		for range 100 {
			h := &holders[w.IntN(len(holders))]
			if slices.Contains(line, h) || w.IntN(8) == 0 {
				unlock(h)
			} else {
				h.Keys, h.Writes, line = nil, w.IntN(2) == 0, append(line, h)
				for range w.IntN(4) {
					h.Keys = append(h.Keys, change{key: w.IntN(4)}.name())
				}
				told[h] = locks.Lock(h, func() {
					w.Require(!told[h] && slices.Contains(line, h), "a holder that does not wait is told that it has %v", h.Keys)
					told[h] = true
					if w.IntN(3) == 0 {
						unlock(h)
						locks.Wake()
					}
				})
			}
			if w.IntN(4) == 0 { // A holder may let go before it has been told.
				continue
			}
			locks.Wake()
			for i, h := range line {
				free := !slices.ContainsFunc(line[:i], func(earlier *Holder) bool { return conflict(earlier, h) })
				w.Require(told[h] == free, "the keys %v are free: %v, but their holder has them: %v", h.Keys, free, told[h])
			}
		}
		for i := range holders {
			unlock(&holders[i])
		}
		w.Require(locks.sole == nil && len(locks.keys) == 0 && locks.ready.First() == nil, "something is left when all have let go")
	})
}
