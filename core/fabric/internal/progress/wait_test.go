package progress

import (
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
