package tune

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv"
)

// A Setting is a common flag, and what to do about it.
type Setting struct {
	Name       string
	Candidates []string

	// Skip is why it cannot matter, and Given is the user's own value. With either, it is not tried.
	Skip, Given string
}

// A Job is what decides which settings can matter.
type Job struct {
	// Calls has the sizes of the tensors in each kind of call.
	Calls [][]int64

	// Rounds is true for push-pull, and false for exchanges and tables.
	Rounds bool

	// Given returns the value that the user has given a setting, or "".
	Given func(name string) string
}

// Plan lists the settings, with those first that tend to matter most.
func (j Job) Plan(defaults []measure.Result) []Setting {
	sizes, last := slices.Concat(j.Calls...), defaults[len(defaults)-1]
	plan := []Setting{
		j.partSize(slices.Max(sizes)), j.streams(last.Provider), eagerLimit(sizes),
		{Name: "spin-time", Candidates: []string{"5us", "25us", "1ms"}},
		j.depth(), pinBudget(last),
	}
	for i := range plan {
		plan[i].Given = j.Given(plan[i].Name)
	}
	return plan
}

// exactSize is for a flag.
func exactSize(n int64) string {
	switch {
	case n%(1<<20) == 0:
		return fmt.Sprint(n>>20, "MiB")
	case n%(1<<10) == 0:
		return fmt.Sprint(n>>10, "KiB")
	}
	return strconv.FormatInt(n, 10)
}

// eagerLimit has a candidate for each way in which a limit can divide the tensors.
func eagerLimit(sizes []int64) Setting {
	s := Setting{Name: "eager-limit"}
	last := -1
	for _, limit := range []int64{fabric.MaxEagerLimit, 8 << 10, 2 << 10, 256, 1} {
		eager := len(slices.DeleteFunc(slices.Clone(sizes), func(size int64) bool { return size > limit }))
		if eager != last {
			s.Candidates, last = append(s.Candidates, exactSize(limit)), eager
		}
	}
	if len(s.Candidates) == 1 {
		s.Skip = "no tensor is as small as its highest value, " + humanize.IBytes(fabric.MaxEagerLimit)
	}
	return s
}

const onlyRounds = "it is for push-pull"

func (j Job) partSize(largest int64) Setting {
	s := Setting{Name: "part-size"}
	for _, size := range []int64{kv.MaxPartSize / 2, kv.MaxPartSize / 4, kv.MaxPartSize / 8, 2 * kv.MinPartSize} {
		if size < largest {
			s.Candidates = append(s.Candidates, exactSize(size))
		}
	}
	if !j.Rounds {
		s.Skip = onlyRounds
	} else if s.Candidates == nil {
		s.Skip = "no tensor is large enough to be cut"
	}
	return s
}

func (j Job) depth() Setting {
	s := Setting{Name: "depth", Candidates: []string{"2", "4", "32"}}
	severalParts := func(call []int64) bool { return len(call) > 1 || call[0] > 2*kv.MinPartSize }
	if !j.Rounds {
		s.Skip = onlyRounds
	} else if !slices.ContainsFunc(j.Calls, severalParts) {
		s.Skip = "each call is one part"
	}
	return s
}

func (j Job) streams(providers string) Setting {
	s := Setting{Name: "streams", Candidates: []string{"2", "4"}}
	switch {
	case providers == "shm":
		s.Skip = "shm has one link to each peer"
	case strings.Contains(providers, "ibverbs"):
		s.Candidates = []string{"1", "2"} // The default is every rail.
	}
	return s
}

// pinBudget tries less, with which bounce buffers may stay in the cache, and more if the budget was nearly spent.
func pinBudget(r measure.Result) Setting {
	s := Setting{Name: "pin-budget"}
	if r.PinnedPeakBytes == 0 {
		s.Skip = r.Provider + " pins nothing"
		return s
	}
	budgets := []int64{r.PinnedPeakBytes / 2, r.PinnedPeakBytes / 4}
	if r.PinnedPeakBytes > r.PinBudgetBytes/2 {
		budgets = append(budgets, 2*r.PinBudgetBytes)
	}
	for _, budget := range budgets {
		s.Candidates = append(s.Candidates, exactSize(max(budget>>10, 1)<<10))
	}
	return s
}
