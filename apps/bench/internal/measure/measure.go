// Package measure times batches of operations, and prints the results.
package measure

import (
	"math"
	"runtime"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"
)

// A Batch is the outcome of some operations in a row, summed over the processes that took part.
type Batch struct {
	Elapsed                    time.Duration
	Ops, Allocs, Registrations int64
	Verified                   bool

	// Garbage is the bytes of it that the leading process made on purpose, and Collections are that process's.
	Garbage, Collections int64
}

// Add takes in what another process did during the batch.
func (b *Batch) Add(other Batch) {
	b.Allocs += other.Allocs
	b.Registrations += other.Registrations
	b.Garbage += other.Garbage
	b.Collections += other.Collections
	b.Verified = b.Verified && other.Verified
}

// A Work repeats something count times, marks the ends of operations on the clock,
// and checks what they moved.
type Work func(count int, clock *Clock) (Batch, error)

// A Clock collects the times of operations. It allocates nothing once made.
type Clock struct {
	times       *hdrhistogram.Histogram // in picoseconds
	epoch       time.Time
	start, last time.Duration
	ops         int64
	mallocs     uint64
	memory      runtime.MemStats
}

// NewClock returns a clock with three significant digits.
func NewClock() *Clock {
	return &Clock{times: hdrhistogram.New(1, 1000*int64(time.Hour), 3), epoch: time.Now()}
}

// Start begins a batch.
func (c *Clock) Start() {
	runtime.ReadMemStats(&c.memory)
	c.mallocs, c.ops = c.memory.Mallocs, 0
	c.start = time.Since(c.epoch)
	c.last = c.start
}

// Lap says that ops operations have shared the time since the last lap.
func (c *Clock) Lap(ops int) {
	now := time.Since(c.epoch)
	// A time beyond the histogram's hour is still in the batch's total.
	_ = c.times.RecordValues(1000*int64(now-c.last)/int64(ops), int64(ops))
	c.last = now
	c.ops += int64(ops)
}

// Now is the time to give to [Clock.LapSince].
func (c *Clock) Now() time.Duration { return time.Since(c.epoch) }

// LapSince ends one operation that has overlapped with others.
func (c *Clock) LapSince(start time.Duration) {
	c.last = start
	c.Lap(1)
}

// Stop ends a batch, and gives its time and this process's allocations.
func (c *Clock) Stop() Batch {
	elapsed := time.Since(c.epoch) - c.start
	runtime.ReadMemStats(&c.memory)
	return Batch{Elapsed: elapsed, Ops: c.ops, Allocs: int64(c.memory.Mallocs - c.mallocs)}
}

// batches is how many share the duration. Each is checked, outside the timing.
const batches = 8

// A series is the batches of one work.
type series struct {
	work  Work
	clock *Clock
	count int // of the next batch
	total Batch
}

// Run warms each work up, and then runs them in turn, each for about the duration.
// One operation moves opBytes. The results are in the order of the works.
func Run(duration time.Duration, opBytes int64, works ...Work) ([]Result, error) {
	all := make([]series, len(works))
	for i, work := range works {
		all[i] = series{work: work, clock: NewClock(), count: 1, total: Batch{Verified: true}}
		if err := all[i].warmUp(duration / batches); err != nil {
			return nil, err
		}
	}
	for more := true; more; {
		more = false
		for i := range all {
			if s := &all[i]; s.total.Elapsed < duration {
				more = true
				if _, err := s.step(duration / batches); err != nil {
					return nil, err
				}
			}
		}
	}
	results := make([]Result, len(all))
	for i := range all {
		results[i] = all[i].clock.Result(all[i].total, opBytes)
	}
	return results, nil
}

// warmUp lets buffers be touched, mapped and pinned, and finds the size of a batch.
func (s *series) warmUp(target time.Duration) error {
	for n := 0; ; n++ {
		elapsed, err := s.step(target)
		if err != nil || n > 0 && elapsed >= target/2 {
			s.total = Batch{Verified: s.total.Verified}
			s.clock.times.Reset()
			return err
		}
	}
}

func (s *series) step(target time.Duration) (time.Duration, error) {
	b, err := s.work(s.count, s.clock)
	s.total.Add(b)
	s.total.Elapsed += b.Elapsed
	s.total.Ops += b.Ops
	growth := min(float64(target)/float64(max(b.Elapsed, 1)), 10)
	s.count = int(min(float64(s.count)*growth+1, math.MaxInt32))
	return b.Elapsed, err
}

// Result sums up the operations that the clock has timed, each of which moved opBytes.
func (c *Clock) Result(total Batch, opBytes int64) Result {
	ops := float64(total.Ops)
	micros := func(quantile float64) float64 {
		return Significant(float64(c.times.ValueAtQuantile(quantile)) / 1e6)
	}
	return Result{
		Ops: total.Ops, P50: micros(50), P99: micros(99),
		GBPerSecond:        Significant(ops * float64(opBytes) / float64(total.Elapsed)),
		AllocsPerOp:        math.Round(100*float64(total.Allocs)/ops) / 100,
		RegistrationsPerOp: math.Round(100*float64(total.Registrations)/ops) / 100,
		Verified:           total.Verified,
		GarbageMBPerSecond: Significant(1000 * float64(total.Garbage) / float64(total.Elapsed)),
		Collections:        total.Collections,
	}
}
