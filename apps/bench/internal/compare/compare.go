// Package compare runs Pinion and other programs on the same work and the same two cores, in turns.
//
// A peer has one or more entries: a program with some settings. For each work, every
// entry is tried briefly, and the fastest takes the turns.
package compare

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
)

// The tests are named as bench's commands.
const (
	Latency   = "latency"
	Bandwidth = "bandwidth"
	PushPull  = "pushpull"
	AllReduce = "allreduce"
)

// A Work is one line of a comparison. A push-pull has two workers, and an all-reduce two ranks.
type Work struct {
	Test, Provider string
	Bytes          int64
}

// sums reports whether the peers do the work with an all-reduce.
func (w Work) sums() bool { return w.Test == PushPull || w.Test == AllReduce }

// A figure is the time of one operation. A program that gives only the mean has no median.
type figure struct{ meanMicros, medianMicros float64 }

// An entry does a work count times.
type entry struct {
	settings string
	run      func(ctx context.Context, count int) (figure, error)
}

// A peer is another program, or a limit of the machine.
type peer struct {
	name    string
	limit   bool
	install string // how to get it

	// slowMicros is how long it may take for the smallest work, where Pinion's time would be no guess at that.
	slowMicros float64

	// entries gives none for a work that the peer does not do, and errAbsent if it is not installed.
	entries func(context.Context, *machine, Work) ([]entry, error)
}

var (
	peers     = []peer{ucx, libfabric, perftest, openMPI, gloo, memcpy, cacheLine, bareSocket}
	errAbsent = errors.New("it is not installed")
)

// Peers lists the names, the machine's limits included.
func Peers() (names []string) {
	for _, p := range peers {
		names = append(names, p.name)
	}
	return names
}

// Options say how to compare.
type Options struct {
	// Pinion is the command that runs bench, with the user's settings.
	Pinion []string

	// Peers are those to run. Prefixes are searched for their programs, as well as PATH.
	Peers, Prefixes []string

	// Device is the RDMA device for the peers, or empty.
	Device string

	Turns    int
	Duration time.Duration // of each turn

	// Note is told what is left out, and why.
	Note func(text string)
}

// A Comparer has a folder for the programs that it builds, until it is closed.
type Comparer struct {
	opts    Options
	machine *machine
	noted   map[string]bool
}

// New fails if this process has fewer than two cores.
func New(opts Options) (*Comparer, error) {
	m, err := newMachine(opts)
	return &Comparer{opts: opts, machine: m, noted: map[string]bool{}}, err
}

// Close removes the folder.
func (c *Comparer) Close() error { return os.RemoveAll(c.machine.dir) }

func (c *Comparer) note(format string, args ...any) {
	if text := fmt.Sprintf(format, args...); !c.noted[text] {
		c.noted[text] = true
		c.opts.Note(text)
	}
}

// A contender is a peer's fastest entry, and its figures so far.
type contender struct {
	peer
	entry
	count   int
	figures []figure
}

// Run returns Pinion's result once for each peer, or once alone if no peer does that work.
func (c *Comparer) Run(ctx context.Context, w Work) ([]measure.Result, error) {
	first, err := c.machine.pinion(ctx, w, c.opts.Duration/4)
	if err != nil {
		return nil, err
	}
	var contenders []*contender
	for _, p := range peers {
		if !slices.Contains(c.opts.Peers, p.name) {
			continue
		}
		switch best, err := c.fastestEntry(ctx, p, w, first.P50); {
		case ctx.Err() != nil:
			return nil, context.Cause(ctx)
		case errors.Is(err, errAbsent):
			c.note("%s is left out, because %v: %s", p.name, err, p.install)
		case err != nil:
			c.note("%s is left out of %s on %s: %v", p.name, w.Test, w.Provider, err)
		case best != nil:
			contenders = append(contenders, best)
		}
	}
	var ours []measure.Result
	for turn := range c.opts.Turns {
		// The machine's speed drifts, so Pinion goes first in only half of the turns.
		if turn%2 == 1 {
			contenders = c.theirTurn(ctx, w, contenders)
		}
		r, err := c.machine.pinion(ctx, w, c.opts.Duration)
		if err != nil {
			return nil, err
		}
		if ours = append(ours, r); turn%2 == 0 {
			contenders = c.theirTurn(ctx, w, contenders)
		}
	}
	return summarize(w, ours, contenders), context.Cause(ctx)
}

// theirTurn returns those that have not failed.
func (c *Comparer) theirTurn(ctx context.Context, w Work, contenders []*contender) []*contender {
	return slices.DeleteFunc(contenders, func(k *contender) bool {
		f, err := k.run(ctx, k.count)
		if k.figures = append(k.figures, f); err != nil && ctx.Err() == nil {
			c.note("%s failed in a turn of %s on %s, and is left out: %v", k.name, w.Test, w.Provider, err)
		}
		return err != nil
	})
}

// trials is how often each entry is tried. The first also finds how many operations fill a turn.
const trials = 2

// fastestEntry tries each of a peer's entries, and fails only if every entry does.
func (c *Comparer) fastestEntry(ctx context.Context, p peer, w Work, guessMicros float64) (best *contender, err error) {
	entries, err := p.entries(ctx, c.machine, w)
	if err != nil {
		return nil, err
	}
	var bestMicros float64
	for _, e := range entries {
		micros := max(2*guessMicros, p.slowMicros)
		for range trials {
			f, failure := e.run(ctx, countFor(c.opts.Duration/2, micros))
			if failure != nil {
				err = cmp.Or(err, failure)
				break
			}
			if micros = f.meanMicros; best == nil || f.micros(w) < bestMicros {
				best, bestMicros = &contender{peer: p, entry: e, count: countFor(c.opts.Duration, micros)}, f.micros(w)
			}
		}
	}
	if best != nil {
		return best, nil
	}
	return nil, err
}

// countFor keeps within what the peers' programs take.
func countFor(d time.Duration, micros float64) int {
	return int(min(max(float64(d.Microseconds())/micros, 5), 5e6))
}

// micros is the time by which a work is judged: the mean for a stream, and otherwise the median.
func (f figure) micros(w Work) float64 {
	if w.Test == Bandwidth || f.medianMicros == 0 {
		return f.meanMicros
	}
	return f.medianMicros
}
