package mempool

import (
	"cmp"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"strings"

	"github.com/pinion-ps/pinion/core"
)

// maxLeakSites limits the stacks in one report.
const maxLeakSites = 20

// A trace says where a block was last allocated.
type trace struct {
	stack      stack
	size       int
	generation uint32
}

type stack [24]uintptr

// Everything below is called with the pool's mutex held.

func (p *Pool) trace() (t trace) {
	if p.traces != nil {
		t.stack = callers()
	}
	return t
}

// record notes, when debugging, that n bytes of b were handed out.
func (p *Pool) record(b *block, generation uint32, n int, from trace) {
	if p.traces != nil {
		from.size, from.generation = n, generation
		p.traces[b] = from
	}
}

func callers() (s stack) {
	runtime.Callers(4, s[:]) // from the pool's own entry point, or its slow path
	return s
}

// leaks reports the buffers that are still allocated, by where they were, most bytes first.
func (p *Pool) leaks() error {
	type site struct{ count, bytes int64 }
	sites, total := map[stack]site{}, site{}
	for b, t := range p.traces {
		if s := b.state.Load(); s&owned != 0 && uint32(s>>32) == t.generation {
			sites[t.stack] = site{sites[t.stack].count + 1, sites[t.stack].bytes + int64(t.size)}
			total = site{total.count + 1, total.bytes + int64(t.size)}
		}
	}
	if len(sites) == 0 {
		return nil
	}
	stacks := slices.SortedFunc(maps.Keys(sites), func(a, b stack) int { return cmp.Compare(sites[b].bytes, sites[a].bytes) })
	var text strings.Builder
	for _, s := range stacks[:min(len(stacks), maxLeakSites)] {
		fmt.Fprintf(&text, "\n%d of them, %s, from:", sites[s].count, size(sites[s].bytes))
		frames := runtime.CallersFrames(slices.DeleteFunc(s[:], func(pc uintptr) bool { return pc == 0 }))
		for more := true; more; {
			var frame runtime.Frame
			frame, more = frames.Next()
			fmt.Fprintf(&text, "\n    %s (%s:%d)", frame.Function, frame.File, frame.Line)
		}
	}
	return core.Errorf(core.ErrLeak, "buffers that were never freed: %d, of %s%s", total.count, size(total.bytes), &text).
		Fix("free each buffer before its pool or client is closed")
}
