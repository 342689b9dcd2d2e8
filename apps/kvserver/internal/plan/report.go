package plan

import (
	"fmt"
	"strings"
	"text/tabwriter"

	"github.com/dustin/go-humanize"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/mempool"
)

// A Report is what the command prints.
type Report struct {
	Workers       int    `json:"workers"`
	Servers       int    `json:"servers"`
	Memlock       *int64 `json:"memlock_bytes"` // nil if it is unlimited
	PageSize      int    `json:"page_bytes"`
	Cards         int    `json:"cards"` // 0 if no allowed provider pins
	CardsFound    bool   `json:"cards_found"`
	QueuesCharged bool   `json:"queues_charged"`

	Works     bool   `json:"works"`
	Least     int64  `json:"least_memlock_bytes"`
	FullSpeed int64  `json:"full_speed_memlock_bytes"`
	Roles     []role `json:"roles"`

	pinBudget int64
}

type role struct {
	Role      string `json:"role"`
	Works     bool   `json:"works"`
	Devices   int    `json:"devices"`
	Reserve   int64  `json:"reserve_bytes"`
	Queues    int64  `json:"queues_bytes"`
	Slabs     int64  `json:"slabs_bytes"`
	Extents   int64  `json:"extents_bytes"`
	Pinned    int64  `json:"pinned_bytes"`
	Least     int64  `json:"least_memlock_bytes"`
	FullSpeed int64  `json:"full_speed_memlock_bytes"`
}

func (r *Report) add(name string, f mempool.Forecast) {
	r.Roles = append(r.Roles, role{name, f.Works, f.Devices, f.Reserve, f.Queues, f.Slabs, f.Extents, f.Total(), f.Least, f.FullSpeed})
	r.Works, r.Least, r.FullSpeed = r.Works && f.Works, max(r.Least, f.Least), max(r.FullSpeed, f.FullSpeed)
}

// Err says why the job would not run on RDMA, or is nil.
func (r *Report) Err() error {
	switch {
	case r.Works:
		return nil
	case r.Memlock == nil || *r.Memlock >= r.Least:
		return core.Errorf(core.ErrPinLimit, "this job needs %s pinned, and the pin budget is %s", size(r.Least), size(r.pinBudget)).
			Fix("raise --pin-budget to at least %s", limit(r.Least))
	}
	return core.Errorf(core.ErrPinLimit, "this job needs %s pinned, and the memlock limit is %s", size(r.Least), size(*r.Memlock)).
		Fix("raise it to at least %s: %s", limit(r.Least), mempool.RaiseMemlock(r.Least))
}

func size(n int64) string { return humanize.IBytes(uint64(n)) }

// limit gives a size that can be set as it is printed: rounding down would be too little.
func limit(n int64) string {
	if n > 10<<20 {
		return fmt.Sprint((n+1<<20-1)>>20, " MiB")
	}
	return fmt.Sprint((n+1<<10-1)>>10, " KiB")
}

func (r *Report) String() string {
	if r.Cards == 0 {
		return "the allowed providers pin nothing, so any memlock limit works at full speed"
	}
	memlock, source, queues := "unlimited", "assumed", "pin nothing"
	if r.Memlock != nil {
		memlock = size(*r.Memlock)
	}
	if r.CardsFound {
		source = "found here"
	}
	if r.QueuesCharged {
		queues = "are pinned"
	}
	var text strings.Builder
	fmt.Fprintf(&text, "workers %d, servers %d, all over RDMA; memlock %s; pages of %s; cards: %d, %s, whose queues %s\n",
		r.Workers, r.Servers, memlock, size(int64(r.PageSize)), r.Cards, source, queues)
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, "ROLE\tRESERVE\tQUEUES\tSLABS\tEXTENTS\tPINNED\tLEAST LIMIT\tFULL SPEED") // A Builder does not fail.
	for _, p := range r.Roles {
		pinned := "-\t-\t-\t-\ttoo low"
		if p.Works {
			pinned = strings.Join([]string{size(p.Reserve), size(p.Queues), size(p.Slabs), size(p.Extents), size(p.Pinned)}, "\t")
		}
		_, _ = fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", p.Role, pinned, limit(p.Least), limit(p.FullSpeed))
	}
	_ = table.Flush()
	fmt.Fprintf(&text, "the least memlock limit that works is %s, and full speed needs %s", limit(r.Least), limit(r.FullSpeed))
	return text.String()
}
