package loop

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A driver stands in for the first loop.
type driver struct{ due []func() }

func (d *driver) run(f func()) { d.due = append(d.due, f) }

func (d *driver) pass() {
	due := d.due
	d.due = nil
	for _, f := range due {
		f()
	}
}

func TestEveryJobRunsOnceHoweverItEnds(t *testing.T) {
	var d driver
	g, random := New(4, d.run), rand.New(rand.NewPCG(1, 2))
	submitted, ran, ended := make([]int, 20), make([]int, 20), make([]int, 20)
	jobs := make([]Job, len(ran))
	for i := range jobs {
		jobs[i].Work, jobs[i].Done = func(*Local) { ran[i]++ }, func() { ended[i]++ }
	}
	for range 50_000 {
		switch i := random.IntN(len(jobs)); {
		case submitted[i] == ended[i]:
			submitted[i]++
			g.Submit(&jobs[i], random.IntN(g.Len()))
		case random.IntN(4) == 0:
			g.Join(&jobs[i])
			ended[i]++
			require.Equal(t, submitted[i], ran[i])
		default:
			d.pass()
		}
	}
	g.Close()
	require.Equal(t, submitted, ran)
	require.Equal(t, submitted, ended)
	require.False(t, g.Accepts())
}

func TestALoopRunsItsOwnJobsAndThenSleeps(t *testing.T) {
	var d driver // It is never given a pass, so the first loop takes no job back.
	g := New(3, d.run)
	defer g.Close()
	require.Equal(t, []*loop{nil, nil}, g.others, "no loop starts before it has work")
	on := make(chan *Local)
	var locals []*Local
	for _, owner := range []int{1, 2, 1} {
		g.Submit(&Job{Work: func(local *Local) { on <- local }, Done: func() {}}, owner)
		locals = append(locals, <-on)
		require.Eventually(t, g.others[owner-1].asleep.Load, time.Minute, time.Millisecond)
	}
	require.Same(t, locals[0], locals[2])
	require.NotSame(t, locals[0], locals[1])
	require.False(t, slices.Contains(locals, &g.Local))
}

func TestTheFirstLoopTakesBackWhatAStuckLoopHasNotStarted(t *testing.T) {
	var d driver
	g := New(2, d.run)
	defer g.Close()
	stuck, resume := make(chan struct{}), make(chan struct{})
	defer close(resume)
	g.Submit(&Job{Work: func(*Local) { close(stuck); <-resume }, Done: func() {}}, 1)
	<-stuck
	var done bool
	g.Submit(&Job{Work: func(*Local) {}, Done: func() { done = true }}, 1)
	d.pass()
	require.True(t, done)
}

func TestEachCallsEveryIndexOnce(t *testing.T) {
	var d driver
	g := New(4, d.run)
	defer g.Close()
	for count := range 200 {
		calls := make([]int, count)
		g.Each(count, count%6, func(i int) { calls[i]++ })
		require.Equal(t, slices.Repeat([]int{1}, count), calls)
	}
}
