package progress

import (
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

type noLinks struct{ loop *Loop }

func (n noLinks) Pass(bool) bool { return n.loop.RunTasks() }
func (noLinks) Arm()             {}
func (noLinks) Tick()            {}

func TestServingLeavesNoKickToEndTheNextStandby(t *testing.T) {
	var l Loop
	require.NoError(t, l.Start(noLinks{&l}, time.Hour, time.Hour))
	defer func() { require.NoError(t, l.Stop()) }()
	kicks := make(chan int)
	l.Post(func() {
		l.Wake()
		l.Post(func() { kicks <- len(l.kick) })
	})
	require.Zero(t, <-kicks)
}

func TestNodesThatWouldSpinOnEveryThreadSleepInstead(t *testing.T) {
	loops := make([]Loop, max(runtime.GOMAXPROCS(0), 2))
	signals, done := make([]Signal, len(loops)), make(chan error)
	for i := range loops {
		l := &loops[i]
		require.NoError(t, l.Start(noLinks{l}, time.Hour, time.Hour))
		defer func() { require.NoError(t, l.Stop()) }()
		go func() { done <- l.Wait(t.Context(), &signals[i]) }()
	}
	for i := range loops {
		require.Eventually(t, func() bool { return loops[i].parked.Load() == 1 && loops[i].asleep.Load() }, time.Minute, time.Millisecond)
	}
	for i := range loops {
		signals[i].Fire()
		require.NoError(t, <-done)
	}
	require.Zero(t, awaited.Load())
}

func TestAnAlarmRingsForItsLastSetting(t *testing.T) {
	a, err := newAlarm()
	require.NoError(t, err)
	for range 3 {
		a.set(time.Hour)
		require.Empty(t, a.rings)
		a.set(time.Millisecond)
		select {
		case <-a.rings:
		case <-time.After(time.Minute):
			require.Fail(t, "it did not ring")
		}
	}
	require.NoError(t, a.close())
}
