package main

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/kv"
)

// A history is every call of the fault test. One that never ended has no End.
type history struct {
	t      testing.TB
	events []event
	saved  map[uint64]map[string]int64 // each checkpoint's registers, if the servers roll back
}

// A receipt names a write to a counter.
type receipt struct {
	counter string
	serial  int64
}

// audit reads a store that nobody writes to. It checks that each counter is just the number of its receipts, and returns those.
func (h *history) audit(c *kv.Client) (applied map[receipt]bool, values map[string]int64) {
	ctx := h.t.Context()
	applied, values = map[receipt]bool{}, map[string]int64{}
	totals := map[string]int64{}
	note := func(counter string, serial int64, times int32) {
		if totals[counter] += int64(times); times != 0 {
			assert.EqualValues(h.t, 1, times, "the times that write %d to %s was applied", serial, counter)
			applied[receipt{counter, serial}] = true
		}
	}
	infos, err := c.List(ctx)
	require.NoError(h.t, err)
	for _, info := range infos {
		var counter string
		var page int64
		if _, err := fmt.Sscanf(info.Key, "receipts %s %d", &counter, &page); err == nil {
			times := make([]int32, receiptsPerKey)
			require.NoError(h.t, c.Pull(ctx, kv.Wrap(info.Key, times)))
			for i, n := range times {
				note(counter, page*receiptsPerKey+int64(i), n)
			}
		} else if value := []int64{0}; strings.HasPrefix(info.Key, "register") {
			require.NoError(h.t, c.Pull(ctx, kv.Wrap(info.Key, value)))
			values[info.Key] = value[0]
		}
	}
	for counter := range counterKeys {
		tensors := counterTensors(counter, -1)
		require.NoError(h.t, c.Pull(ctx, tensors...))
		least, most := counts(tensors...)
		assert.Equal(h.t, []int64{totals[counter], totals[counter]}, []int64{least, most}, counter)
	}
	pages := map[uint64]bool{}
	for _, e := range h.events {
		if e.Op == "add" {
			pages[uint64(e.Value/receiptsPerKey)] = true
		}
	}
	ids := slices.AppendSeq(slices.Clone(counterRows), maps.Keys(pages))
	rows, first := make([]float32, len(ids)*receiptsPerKey), len(counterRows)*receiptsPerKey
	require.NoError(h.t, c.PullRows(ctx, counterTable, ids, rows))
	for i := first; i < len(rows); i++ {
		note("rows", int64(ids[i/receiptsPerKey])*receiptsPerKey+int64(i%receiptsPerKey), int32(rows[i]))
	}
	assert.Equal(h.t, []int64{totals["rows"], totals["rows"]}, []int64{int64(slices.Min(rows[:first])), int64(slices.Max(rows[:first]))}, "rows")
	return applied, values
}

// checkWrites compares what each caller was told with what was applied. Only a write from before origin may have been rolled back.
func (h *history) checkWrites(applied map[receipt]bool, origin int64) (outcomes map[string]int) {
	outcomes = map[string]int{}
	for _, e := range h.events {
		if e.Op != "add" {
			continue
		}
		counters := strings.Fields(e.Key)
		there := applied[receipt{counters[0], e.Value}]
		assert.Equal(h.t, there, applied[receipt{counters[len(counters)-1], e.Value}], "half a transaction: %+v", e)
		switch {
		case e.unknown():
			outcomes[fmt.Sprint("unknown, applied ", there)]++
		case e.acknowledged():
			outcomes["acknowledged"]++
			assert.True(h.t, there || e.Origin != origin, "an acknowledged write is lost: %+v", e)
		default:
			outcomes["failed"]++
			assert.False(h.t, there, "a write that failed was applied: %+v", e)
		}
		if e.Cancelled {
			outcomes["cancelled, of all these"]++
		}
	}
	return outcomes
}

// checkCounts checks that each pull saw one commit. Without rollbacks, that has all which was acknowledged
// or seen before the pull began, and nothing which began after its end or was never applied.
func (h *history) checkCounts(applied map[receipt]bool, rollsBack bool) (pulls int) {
	for _, counter := range []string{"wide", "small", "rows"} {
		var begun, acknowledged []int64
		var reads []event
		for _, e := range h.events {
			switch {
			case !strings.Contains(e.Key, counter):
			case e.Op == "count" && e.acknowledged():
				reads = append(reads, e)
			case e.Op == "add" && applied[receipt{counter, e.Value}]:
				if begun = append(begun, e.Begin); e.acknowledged() {
					acknowledged = append(acknowledged, e.End)
				}
			}
		}
		slices.Sort(begun)
		slices.Sort(acknowledged)
		slices.SortFunc(reads, func(a, b event) int { return cmp.Compare(a.End, b.End) })
		seen := []int64{0} // by the first so many reads
		for i, e := range reads {
			least, _ := slices.BinarySearch(acknowledged, e.Begin)
			most, _ := slices.BinarySearch(begun, e.End)
			earlier, _ := slices.BinarySearchFunc(reads[:i], e.Begin, func(r event, at int64) int { return cmp.Compare(r.End, at) })
			seen, least = append(seen, max(seen[i], e.Value)), max(least, int(seen[earlier]))
			if !assert.True(h.t, e.Value == e.Most || counter == "rows", "a pull saw half a write: %+v", e) ||
				!assert.True(h.t, rollsBack || int64(least) <= e.Value && e.Most <= int64(most), "a pull should have seen %d to %d: %+v", least, most, e) {
				break
			}
		}
		pulls += len(reads)
	}
	return pulls
}

// checkLinear checks each register, from each time that the servers went back to the next. A checkpoint is a read.
func (h *history) checkLinear() (operations int) {
	type span struct {
		key     string
		origin  int64
		version uint64
	}
	spans := map[span][]porcupine.Operation{}
	add := func(e event) {
		if e.Op == "set" && e.unknown() {
			e.End = math.MaxInt64 // It may take effect at any time, or never.
		} else if !e.acknowledged() {
			return
		}
		at := span{e.Key, e.Origin, e.Version}
		spans[at], operations = append(spans[at], porcupine.Operation{Input: e, Call: e.Begin, Return: e.End}), operations+1
	}
	for _, e := range h.events {
		if strings.HasPrefix(e.Key, "register") {
			add(e)
		}
		if e.Op == "checkpoint" {
			assert.NotNil(h.t, h.saved[uint64(e.Value)], "checkpoint %d was acknowledged, and is not whole", e.Value)
		}
		for i := 0; e.Op == "checkpoint" && i < registers; i++ {
			read := e
			read.Op, read.Key = "pull", fmt.Sprint("register ", i)
			read.Value = h.saved[uint64(e.Value)][read.Key]
			add(read)
		}
	}
	for at, operations := range spans {
		require.True(h.t, at.version == 0 || h.saved[at.version] != nil, "the servers went back to %d, which is not whole", at.version)
		model := porcupine.Model{
			Init: func() any { return h.saved[at.version][at.key] },
			Step: func(state, input, _ any) (bool, any) {
				e := input.(event)
				return e.Op == "set" || state == e.Value, e.Value
			},
		}
		assert.Equal(h.t, porcupine.Ok, porcupine.CheckOperationsTimeout(model, prune(operations), time.Minute), "%+v", at)
	}
	return operations
}

// prune drops the sets of unknown outcome that nothing has seen, each of which would double the search.
func prune(operations []porcupine.Operation) []porcupine.Operation {
	seen := map[int64]bool{}
	for _, op := range operations {
		if e := op.Input.(event); e.Op == "pull" {
			seen[e.Value] = true
		}
	}
	return slices.DeleteFunc(operations, func(op porcupine.Operation) bool { return op.Return == math.MaxInt64 && !seen[op.Input.(event).Value] })
}

func TestTheHistoryChecksCanFail(t *testing.T) {
	for name, spoil := range map[string]func(events []event){
		"":                     func([]event) {},
		"a stale register":     func(e []event) { e[1].Value = 0 },
		"a failure is applied": func(e []event) { e[2].Err = "failed" },
		"a write is lost":      func(e []event) { e[3].Partial, e[3].Err = false, "" },
		"half a transaction":   func(e []event) { e[2].Key = "wide rows" },
		"a stale count":        func(e []event) { e[4].Value, e[4].Most = 0, 0 },
		"a count too high":     func(e []event) { e[4].Value, e[4].Most = 2, 2 },
		"half a write":         func(e []event) { e[4].Value, e[4].Begin = 0, 0 },
	} {
		inner, applied := &failures{TB: t}, map[receipt]bool{{"wide", 7}: true}
		h := &history{t: inner, events: []event{
			{Op: "set", Key: "register 0", Value: 2, Begin: 1, End: 2},
			{Op: "pull", Key: "register 0", Value: 2, Begin: 3, End: 4},
			{Op: "add", Key: "wide", Value: 7, Begin: 1, End: 2},
			{Op: "add", Key: "wide", Value: 8, Begin: 1, End: 2, Err: "failed", Partial: true},
			{Op: "count", Key: "wide", Value: 1, Most: 1, Begin: 3, End: 4},
		}}
		spoil(h.events)
		h.checkLinear()
		h.checkWrites(applied, 0)
		h.checkCounts(applied, false)
		assert.Equal(t, name != "", inner.any, name)
	}
}

type failures struct {
	testing.TB
	any bool
}

func (f *failures) Errorf(string, ...any) { f.any = true }
