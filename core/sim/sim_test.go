package sim_test

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core/sim"
)

func TestPipeKeepsOrderThroughAPause(t *testing.T) {
	sim.Run(t, 200, func(w *sim.World) {
		var got []int
		p := w.NewProcess("receiver")
		pipe := sim.NewPipe(p, time.Second)
		for i := range 20 {
			w.After(time.Duration(i)*100*time.Millisecond, func() { pipe.Send(func() { got = append(got, i) }) })
		}
		w.After(w.Between(0, 2*time.Second), func() { p.Pause(time.Second) })
		w.Advance(time.Minute)
		w.Require(len(got) == 20 && slices.IsSorted(got), "got %v", got)
	})
}

func TestCrashesAndCutsLoseEvents(t *testing.T) {
	w := sim.NewWorld(1, nil)
	crashed, cut := w.NewProcess("a"), sim.NewPipe(w.NewProcess("b"), time.Second)
	crashed.After(time.Second, func() { t.Error("a crashed process ran") })
	cut.Send(func() { t.Error("a cut pipe delivered") })
	crashed.Crash()
	cut.Cut()
	w.After(2*time.Second, func() { w.Require(false, "first") })
	w.After(3*time.Second, func() { t.Error("the world ran on after a failure") })
	w.Advance(time.Minute)
	require.EqualError(t, w.Err(), "at 2s: first")
}
