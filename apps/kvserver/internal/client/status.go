package client

import (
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
	Servers        []serverStatus `json:"servers"`
}

type serverStatus struct {
	Rank       int             `json:"rank"`
	State      string          `json:"state"`
	Addr       string          `json:"addr"`
	Error      string          `json:"error,omitempty"`
	Keys       int             `json:"keys"`
	Bytes      int64           `json:"bytes"`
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
	stop := waiting.Mention(cfg, "visitor", "the job to answer")
	job, err := kv.Status(ctx, cfg)
	stop()
	if err != nil {
		return nil, err
	}
	status := &JobStatus{Workers: job.Workers, WorkersPresent: job.WorkersPresent, WorkersWaiting: job.WorkersWaiting, Sets: job.Sets}
	for rank, s := range job.Servers {
		server := serverStatus{
			Rank: rank, State: serving, Addr: s.Addr, Keys: s.Keys, Bytes: s.Bytes, Workers: map[string]int{},
			Pool: s.Pool.Reserve.Held + s.Pool.Slabs.Held + s.Pool.Extents.Held, PoolLimit: s.Pool.Limit,
			Pinned: s.Pool.Pinned, PinnedPeak: s.Pool.PinnedPeak, PinBudget: s.Pool.PinBudget, Queues: s.Pool.Queues,
			Tiers: map[string]tier{"reserve": tier(s.Pool.Reserve), "slabs": tier(s.Pool.Slabs), "extents": tier(s.Pool.Extents)},
		}
		maps.Copy(server.Workers, s.Workers)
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
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprint(table, strings.Join(rows, "\n")) // A Builder does not fail.
	_ = table.Flush()
	return fmt.Sprintf("workers: %d of %d at work, %d waiting; sets started: %d\nstored: %s, %s\n%s",
		j.WorkersPresent, j.Workers, j.WorkersWaiting, j.Sets, countKeys(j.Keys), size(j.Bytes), &text)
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
