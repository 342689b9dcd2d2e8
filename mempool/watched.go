package mempool

import (
	"slices"

	"github.com/pinion-ps/pinion/mempool/internal/memfd"
)

// minWatched is the size from which a copy costs more than asking whether a watch is intact.
const minWatched = 256 << 10

// Notice is told, once for each call, of memory that the call will move. A caller's own memory that comes a second
// time, with the pages that it had at the first, is from then on treated as if it were registered. That ends when any
// of its pages goes, or when it has been idle for some minutes. It needs an open device that is a [core.Watcher].
func (p *Pool) Notice(mem []byte) {
	watcher := p.watcher.Load()
	if watcher == nil || len(mem) < minWatched {
		return
	}
	if hold, err := p.Hold(mem); hold != nil || err != nil {
		if hold != nil {
			hold.Release()
		}
		return
	}
	p.dropWatched(func(r *region) bool { return r.overlaps(mem) && (r != p.ownAround(mem) || !r.watch.Intact()) })
	p.mu.Lock()
	defer p.mu.Unlock()
	own := *p.own.Load()
	if r := p.ownAround(mem); r != nil {
		r.reused.Store(true)
	} else if i := ownIndex(own, mem); !p.isClosed() && (i == len(own) || !own[i].overlaps(mem)) {
		if watch := (*watcher).Watch(memfd.Address(mem), len(mem)); watch != nil {
			p.addOwn(&region{watch: watch, rhythm: rhythm{true, p.budget.ticks, 0}}, mem)
		}
	}
}

// outlived is for each tick.
func (p *Pool) outlived(r *region) bool {
	return p.budget.ticks-r.askedAt > pinnedTicks || !r.watch.Intact()
}

// dropWatched forgets the watched regions that match, which is called with the mutex. Their pins go with their last transfer.
func (p *Pool) dropWatched(match func(*region) bool) {
	var dropped []*region
	p.mu.Lock()
	for _, r := range *p.own.Load() {
		if r.watch != nil && match(r) {
			dropped = append(dropped, r)
		}
	}
	if dropped != nil {
		p.own.Store(new(slices.DeleteFunc(slices.Clone(*p.own.Load()), func(r *region) bool { return slices.Contains(dropped, r) })))
	}
	p.mu.Unlock()
	for _, r := range dropped {
		_ = r.blocks[0].Free(0) // Only the caller that has taken it off the list frees it.
	}
}
