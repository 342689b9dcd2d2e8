package commit

import (
	"slices"
	"time"

	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// cutPatience is how long a snapshot waits for a client to commit what it has locked. The servers
// then settle that among themselves, so a stopped client delays no checkpoint for longer.
const cutPatience = 2 * time.Second

// A Cut divides the commits into those that a snapshot holds and those that it does not.
type Cut struct {
	state    cutState
	stamp    wire.Stamp
	deadline time.Time
	settled  func()

	// Lapsed is called if the pause ends before the cut has come.
	Lapsed func()
}

type cutState uint8

const (
	over     cutState = iota
	pausing           // no write gets its keys
	settling          // writes that were locked before the cut may yet commit
)

func (p *Participant) paused() bool {
	return slices.ContainsFunc(p.cuts, func(c *Cut) bool { return c.state == pausing })
}

// Pause grants no lock to a write until Cut, Release or the deadline, and returns the least stamp that the cut may have.
func (p *Participant) Pause(c *Cut, deadline time.Time) wire.Stamp {
	c.state, c.deadline, p.cuts = pausing, deadline, append(p.cuts, c)
	return p.stamp + 1
}

// Cut follows when all servers have paused, with the highest of their stamps. It reports false if the pause has ended.
// Otherwise settled is called, at once or later, when every commit with a lower stamp has been applied here.
func (p *Participant) Cut(now time.Time, c *Cut, stamp wire.Stamp, settled func()) bool {
	if c.state != pausing {
		return false
	}
	c.state, c.stamp, c.deadline, c.settled = settling, stamp, now.Add(cutPatience), settled
	p.Raise(stamp)
	p.resume()
	p.settleCuts()
	return true
}

// Raise makes every later lock give at least this stamp.
func (p *Participant) Raise(stamp wire.Stamp) { p.stamp = max(p.stamp, stamp) }

// Release gives a cut up.
func (p *Participant) Release(c *Cut) {
	c.state, p.cuts = over, slices.DeleteFunc(p.cuts, func(other *Cut) bool { return other == c })
	p.resume()
}

// before returns the writes that a cut waits for.
func (p *Participant) before(c *Cut) (writes []*Tx) {
	for t := range p.undecided.All() {
		if t.Stamp < c.stamp {
			writes = append(writes, t)
		}
	}
	return writes
}

func (p *Participant) settleCuts() {
	for {
		i := slices.IndexFunc(p.cuts, func(c *Cut) bool { return c.state == settling && p.before(c) == nil })
		if i < 0 {
			return
		}
		c := p.cuts[i]
		p.Release(c)
		c.settled()
	}
}

func (p *Participant) tickCuts(now time.Time) {
	for _, c := range slices.Clone(p.cuts) {
		switch {
		case c.state == over || c.deadline.IsZero() || now.Before(c.deadline):
		case c.state == pausing:
			c.Lapsed()
			p.Release(c)
		default:
			c.deadline = time.Time{}
			for _, t := range p.before(c) {
				if t.state == locked {
					p.doubt(t)
				}
			}
		}
	}
}
