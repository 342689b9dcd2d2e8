package progress

import (
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestOffersPauseLongerWhileTheCoreStaysTaken(t *testing.T) {
	var l Loop
	for _, pause := range []int{3, 12, 48, 192, 500, 500} {
		l.pauseOffers(l.pauseEnd+time.Millisecond, 3*time.Millisecond)
		require.Equal(t, time.Duration(pause)*time.Millisecond, l.pause)
		require.Zero(t, l.offer(l.pauseEnd-1))
	}
	l.pauseOffers(l.pauseEnd+time.Second, 3*time.Millisecond)
	require.Equal(t, 3*time.Millisecond, l.pause)
}

func TestADriverMovesLessOftenWhileEveryCoreIsTaken(t *testing.T) {
	var l Loop
	for _, stay := range []int{1, 4, 16, 64, 256, 500, 500} {
		l.prolongStay(l.stayEnd)
		require.Equal(t, time.Duration(stay)*time.Millisecond, l.stay)
	}
	l.prolongStay(l.stayEnd + time.Second)
	require.Equal(t, minStay, l.stay)
}

func TestProcessesAreManyUntilTheyAreCounted(t *testing.T) {
	l := Loop{threads: 2}
	for n, want := range [][2]bool{{false, false}, {true, true}, {true, true}, {false, true}, {false, false}} {
		l.SetProcesses(n)
		require.Equal(t, want, [2]bool{l.fewProcesses(0), l.fewProcesses(1)}, n)
	}
}

func TestLeavingACoreKeepsTheAffinity(t *testing.T) {
	runtime.LockOSThread() // The thread ends with the test.
	var allowed, after unix.CPUSet
	require.NoError(t, unix.SchedGetaffinity(0, &allowed))
	moves := 0
	for range 100 {
		before := currentCore()
		if leaveCore(); currentCore() != before {
			moves++
		}
	}
	require.NoError(t, unix.SchedGetaffinity(0, &after))
	require.Equal(t, allowed, after)
	require.Equal(t, allowed.Count() > 1, moves > 50, "it moved %d times", moves)

	var one unix.CPUSet
	one.Set(currentCore())
	require.NoError(t, unix.SchedSetaffinity(0, &one))
	leaveCore()
	require.NoError(t, unix.SchedGetaffinity(0, &after))
	require.Equal(t, one, after)
}
