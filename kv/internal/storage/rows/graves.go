package rows

import (
	"slices"
	"sort"
)

const (
	// A table has at least leastGraves, or one for every rowsPerGrave rows, before it forgets the oldest.
	leastGraves  = 64 << 10
	rowsPerGrave = 16

	gravesPerRun = 4096
)

// Graves are the labels of rows that have been removed, with the times of that, which all differ. A grave never changes.
type Graves struct {
	// They are all that came after Horizon. Last is the time of the latest, or else Horizon.
	Horizon, Last Time

	runs [][]Label
}

func (g *Graves) bytes() (total int64) {
	if last := len(g.runs) - 1; last >= 0 {
		total = int64(LabelSize * (last*gravesPerRun + cap(g.runs[last])))
	}
	return total
}

// Add takes the time after Last if that is later.
func (g *Graves) Add(id uint64, at Time) {
	if len(g.runs) == 0 {
		g.runs = [][]Label{nil}
	} else if len(g.runs[len(g.runs)-1]) == gravesPerRun {
		g.runs = append(g.runs, make([]Label, 0, gravesPerRun))
	}
	last := &g.runs[len(g.runs)-1]
	g.Last = max(at, g.Last+1)
	*last = append(*last, Label{id, g.Last})
}

func (g *Graves) limit(rows int) {
	if over := len(g.runs) - 1 - max(leastGraves, rows/rowsPerGrave)/gravesPerRun; over > 0 {
		g.Forget(g.runs[over-1][gravesPerRun-1].Written)
	}
}

// Forget moves the horizon on.
func (g *Graves) Forget(horizon Time) {
	g.Horizon, g.Last = max(g.Horizon, horizon), max(g.Last, horizon)
	g.runs = slices.DeleteFunc(g.runs, func(run []Label) bool { return run[len(run)-1].Written <= g.Horizon })
}

// Clone returns them as they are now.
func (g *Graves) Clone() Graves { return Graves{g.Horizon, g.Last, slices.Clone(g.runs)} }

// After returns some of those that are later than a time, from the first on. It is empty if there are none.
func (g *Graves) After(at Time) []Label {
	i := sort.Search(len(g.runs), func(i int) bool { return g.runs[i][len(g.runs[i])-1].Written > at })
	if i == len(g.runs) {
		return nil
	}
	run := g.runs[i]
	return run[sort.Search(len(run), func(j int) bool { return run[j].Written > at }):]
}
