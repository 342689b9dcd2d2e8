package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/pinion-ps/pinion/apps/kvserver/internal/waiting"
	"github.com/pinion-ps/pinion/kv"
)

// JobStatus is a [kv.JobStatus] as the command prints it.
type JobStatus struct {
	Workers        int            `json:"workers"`
	WorkersPresent int            `json:"workers_present"`
	WorkersWaiting int            `json:"workers_waiting"`
	Sets           uint64         `json:"sets"`
	Keys           int            `json:"keys"`
	Bytes          int64          `json:"bytes"`
	Members        []member       `json:"members"`
	Servers        []serverStatus `json:"servers"`
	Largest        []keySize      `json:"largest_keys"`
	Slowest        []lag          `json:"slowest_workers"`
	Waits          []wait         `json:"waiting_keys"`
	Names          []name         `json:"versions"`
	Tables         []tableStatus  `json:"tables"`
}

type name struct {
	Name    string   `json:"name"`
	Newest  uint64   `json:"newest"`
	Kept    int      `json:"kept"`
	Bytes   int64    `json:"bytes"`
	Count   int      `json:"reader_count"`
	Readers []reader `json:"readers"`
}

type reader struct {
	Process string `json:"process"`
	Version uint64 `json:"version"`
	Behind  uint64 `json:"behind"`
	Waiting bool   `json:"waiting"`
}

type wait struct {
	Key     string  `json:"key"`
	Kind    string  `json:"kind"`
	Seconds float64 `json:"seconds"`
	Missing []int   `json:"missing_ranks"`
}

type member struct {
	Rank int    `json:"rank"`
	Host string `json:"host"`
}

type keySize struct {
	Key   string `json:"key"`
	Bytes int64  `json:"bytes"`
	Table bool   `json:"table"`
}

type lag struct {
	Rank    int     `json:"rank"`
	Rounds  int64   `json:"rounds"`
	Seconds float64 `json:"seconds"`
}

type serverStatus struct {
	Rank       int             `json:"rank"`
	State      string          `json:"state"`
	Addr       string          `json:"addr"`
	Error      string          `json:"error,omitempty"`
	Keys       int             `json:"keys"`
	Bytes      int64           `json:"bytes"`
	Rows       int64           `json:"rows"`
	Checkpoint *uint64         `json:"checkpoint"` // nil without --data
	LogBytes   int64           `json:"log_bytes"`
	Lost       int             `json:"lost_keys"`
	Heap       int64           `json:"heap_bytes"` // that counts towards the pool's limit
	Workers    map[string]int  `json:"workers"`
	Pool       int64           `json:"pool_bytes"`
	PoolLimit  int64           `json:"pool_limit_bytes"`
	Pinned     int64           `json:"pinned_bytes"`
	PinnedPeak int64           `json:"pinned_peak_bytes"`
	PinBudget  int64           `json:"pin_budget_bytes"`
	Queues     int64           `json:"queues_bytes"`
	Tiers      map[string]tier `json:"tiers"`
}

type tier struct {
	Held        int64 `json:"held_bytes"`
	InUse       int64 `json:"in_use_bytes"`
	Quarantined int64 `json:"quarantined_bytes"`
	Pinned      int64 `json:"pinned_bytes"`
	Regions     int   `json:"regions"`
	Pins        int   `json:"registrations"`
}

const (
	serving     = "serving"
	absent      = "absent"
	unreachable = "unreachable"
)

// Status asks the scheduler and the servers about their job.
func Status(ctx context.Context, cfg kv.Config) (*JobStatus, error) {
	stop := waiting.Mention(cfg, "client", "the job to answer")
	job, err := kv.Status(ctx, cfg)
	stop()
	if err != nil {
		return nil, err
	}
	status := &JobStatus{Workers: job.Workers, WorkersPresent: job.WorkersPresent, WorkersWaiting: job.WorkersWaiting, Sets: job.Sets}
	status.Members, status.Largest, status.Slowest = []member{}, []keySize{}, []lag{}
	for _, m := range job.Members {
		status.Members = append(status.Members, member(m))
	}
	for _, k := range job.Largest {
		status.Largest = append(status.Largest, keySize(k))
	}
	status.Waits = []wait{}
	for _, w := range job.Waits {
		status.Waits = append(status.Waits, wait{w.Key, w.Kind, w.Age.Seconds(), append([]int{}, w.Missing...)})
	}
	status.Names, status.Tables = []name{}, []tableStatus{}
	for _, t := range job.Tables {
		status.Tables = append(status.Tables, tableStatus{t.Key, t.Rows, t.Bytes, t.Waiting, t.Misses, t.Admissions, t.Evictions, t.Expirations})
	}
	for _, n := range job.Names {
		readers := []reader{}
		for _, r := range n.Behind {
			readers = append(readers, reader{r.Process, r.Version, n.Newest - min(r.Version, n.Newest), r.Waiting})
		}
		status.Names = append(status.Names, name{n.Name, n.Newest, n.Kept, n.Bytes, n.Readers, readers})
	}
	for _, l := range job.Slowest {
		status.Slowest = append(status.Slowest, lag{l.Rank, l.Rounds, l.Time.Seconds()})
	}
	for rank, s := range job.Servers {
		server := serverStatus{
			Rank: rank, State: serving, Addr: s.Addr, Keys: s.Keys, Bytes: s.Bytes, Rows: s.Rows, LogBytes: s.LogBytes, Lost: s.Lost, Heap: s.Pool.Heap, Workers: map[string]int{},
			Pool: s.Pool.Reserve.Held + s.Pool.Slabs.Held + s.Pool.Extents.Held, PoolLimit: s.Pool.Limit,
			Pinned: s.Pool.Pinned, PinnedPeak: s.Pool.PinnedPeak, PinBudget: s.Pool.PinBudget, Queues: s.Pool.Queues,
			Tiers: map[string]tier{"reserve": tier(s.Pool.Reserve), "slabs": tier(s.Pool.Slabs), "extents": tier(s.Pool.Extents)},
		}
		if maps.Copy(server.Workers, s.Workers); s.Durable {
			server.Checkpoint = &s.Checkpoint
		}
		if !s.Joined {
			server.State = absent
		} else if s.Err != nil {
			server.State, server.Error = unreachable, s.Err.Error()
		}
		status.Keys += s.Keys
		status.Bytes += s.Bytes
		status.Servers = append(status.Servers, server)
	}
	return status, nil
}

// Err says why servers that have joined did not answer, or is nil.
func (j *JobStatus) Err() (err error) {
	for _, s := range j.Servers {
		if s.State == unreachable {
			err = errors.Join(err, fmt.Errorf("server %d did not report: %s", s.Rank, s.Error))
		}
	}
	return err
}

func (j *JobStatus) String() string {
	rows := []string{"SERVER\tSTATE\tADDRESS\tKEYS\tSTORED\tPOOL\tPINNED\tWORKERS"}
	for _, s := range j.Servers {
		rows = append(rows, s.row())
	}
	text := fmt.Sprintf("workers: %d of %d at work, %d waiting; generations started: %d\nstored: %s, %s", j.WorkersPresent, j.Workers, j.WorkersWaiting, j.Sets, countKeys(j.Keys), size(j.Bytes))
	var version *uint64
	for _, s := range j.Servers {
		version = cmp.Or(version, s.Checkpoint)
	}
	if version != nil && *version > 0 {
		text += fmt.Sprint("; last checkpoint: ", *version)
	} else if version != nil {
		text += "; no checkpoint yet"
	}
	for _, s := range j.Servers {
		if s.Lost > 0 {
			text += fmt.Sprintf("\nserver %d was replaced, and has lost what it held of %s", s.Rank, countKeys(s.Lost))
		}
	}
	text += "\n" + columns(rows)
	if rows = []string{"WAITING KEYS\tKIND\tFOR\tMISSING RANKS"}; len(j.Waits) > 0 {
		for _, w := range j.Waits {
			rows = append(rows, fmt.Sprintf("%q\t%s\t%.1f s\t%s", w.Key, w.Kind, w.Seconds, cmp.Or(strings.Trim(fmt.Sprint(w.Missing), "[]"), "-")))
		}
		text += "\n\n" + columns(rows)
	}
	if rows = []string{"WORKER\tHOST\tKEPT OTHERS WAITING"}; len(j.Members) > 0 {
		for _, m := range j.Members {
			waited := "-"
			if i := slices.IndexFunc(j.Slowest, func(l lag) bool { return l.Rank == m.Rank }); i >= 0 {
				waited = fmt.Sprintf("%.3f s in %d rounds", j.Slowest[i].Seconds, j.Slowest[i].Rounds)
			}
			rows = append(rows, fmt.Sprintf("%d\t%q\t%s", m.Rank, m.Host, waited))
		}
		text += "\n\n" + columns(rows)
	}
	if rows = []string{"LARGEST KEYS\tKIND\tSIZE"}; len(j.Largest) > 0 {
		for _, k := range j.Largest {
			rows = append(rows, fmt.Sprintf("%q\t%s\t%s", k.Key, kind(k.Table), size(k.Bytes)))
		}
		text += "\n\n" + columns(rows)
	}
	return text + j.tables() + j.versions()
}

func (j *JobStatus) versions() (text string) {
	names, readers := []string{"NAME\tNEWEST\tKEPT\tSIZE\tREADERS"}, []string{"READER\tNAME\tVERSION\tBEHIND\tWAITING"}
	for _, n := range j.Names {
		names = append(names, fmt.Sprintf("%q\t%d\t%d\t%s\t%d", n.Name, n.Newest, n.Kept, size(n.Bytes), n.Count))
		for _, r := range n.Readers {
			readers = append(readers, fmt.Sprintf("%q\t%q\t%d\t%d\t%t", r.Process, n.Name, r.Version, r.Behind, r.Waiting))
		}
	}
	for _, rows := range [...][]string{names, readers} {
		if len(rows) > 1 {
			text += "\n\n" + columns(rows)
		}
	}
	return text
}

// columns lines up rows whose cells are parted by tabs.
func columns(rows []string) string {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprint(table, strings.Join(rows, "\n")) // A Builder does not fail.
	_ = table.Flush()
	return text.String()
}

func (s serverStatus) row() string {
	if s.State != serving {
		return fmt.Sprintf("%d\t%s\t%s\t-\t-\t-\t-\t-", s.Rank, s.State, s.Addr)
	}
	var workers []string
	for _, provider := range slices.Sorted(maps.Keys(s.Workers)) {
		workers = append(workers, fmt.Sprint(s.Workers[provider], " on ", provider))
	}
	if workers == nil {
		workers = []string{"0"}
	}
	return fmt.Sprintf("%d\t%s\t%s\t%d\t%s\t%s\t%s\t%s",
		s.Rank, s.State, s.Addr, s.Keys, size(s.Bytes), size(s.Pool), size(s.Pinned), strings.Join(workers, ", "))
}
