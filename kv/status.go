package kv

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/client"
	"github.com/pinion-ps/pinion/kv/internal/control"
	"github.com/pinion-ps/pinion/kv/internal/wire"
	"github.com/pinion-ps/pinion/mempool"
)

// JobStatus is a look at a running job.
type JobStatus struct {
	Workers        int    // how many the job has when all are there
	WorkersPresent int    // that have a rank
	WorkersWaiting int    // for one
	Sets           uint64 // how many generations of workers have started under this scheduler
	Members        []WorkerStatus
	Servers        []ServerStatus

	// Largest has the ten largest keys, and Slowest the ten ranks that have kept rounds waiting longest.
	Largest []KeySize
	Slowest []Lag

	// Waits has the ten keys that have waited longest, and then the barrier that has.
	Waits []Wait

	// Names has up to 32 under which versions are published or awaited.
	Names []NameStatus

	Tables []TableInfo
}

// A NameStatus has a name's Newest version, how many are Kept and their Bytes, how many Readers are connected, and those that are furthest Behind.
type NameStatus = wire.NameReport

// A ReaderStatus has a reader's Process as HOST:PID, the Version that it holds or 0, and whether it is Waiting for the next.
type ReaderStatus = wire.ReaderReport

// A Wait is a round, an exchange or a barrier that some workers hold up. Its key is cut off after 256 bytes.
type Wait struct {
	Key     string
	Kind    string // "round", "exchange", or "barrier", which has no key
	Age     time.Duration
	Missing []int // the first 64 ranks; none if an exchange waits for the server's own code
}

// WorkerStatus is one of the first 64 workers that are present.
type WorkerStatus struct {
	Rank int
	Host string
}

// A KeySize is the bytes of a tensor, or of a table's rows. A key is cut off after 256 bytes.
type KeySize struct {
	Key   string
	Bytes int64
	Table bool
}

// A Lag is how long rounds have waited for a worker that was the last to announce them, on the server that waited most.
type Lag struct {
	Rank   int
	Rounds int64
	Time   time.Duration
}

// ServerStatus is one server's part of a [JobStatus].
type ServerStatus struct {
	Joined bool
	Addr   string

	// Err is why a server that has joined did not report the fields below.
	Err error

	Keys      int            // of which it is the home
	Bytes     int64          // of the parts and rows that it stores
	Rows      int64          // of all tables
	Workers   map[string]int // that are connected, by provider
	Pool      mempool.Stats
	Transport fabric.Stats

	// Checkpoint is the last version, or 0, if the server is Durable.
	Durable    bool
	Checkpoint uint64

	LogBytes int64 // that it has logged since then
	Lost     int   // keys of which it lacks what a predecessor with no data folder held
}

// Status asks the scheduler and the servers about their job. It does not wait for
// missing servers, and pins nothing.
func Status(ctx context.Context, cfg Config) (status JobStatus, err error) {
	cfg.Providers, cfg.Rank, cfg.Launch, cfg.GPU, cfg.PinBudget = nil, nil, nil, nil, noPins
	p, err := cfg.newProcess(ctx, wire.Client)
	if err != nil {
		return status, err
	}
	m := control.NewMember(p, cfg.job(), wire.MemberState{Observer: true})
	defer func() { err = errors.Join(err, client.New(m, 0).Close()) }()
	if err = m.Dial(ctx, time.Now().Add(cfg.JoinTimeout), nil); err != nil {
		return status, err
	}
	m.Start("")
	within, cancel := context.WithTimeoutCause(ctx, cfg.PeerTimeout,
		core.Errorf(core.ErrPeerLost, "no scheduler has answered for %v", cfg.PeerTimeout).Fix("in etcd, check that a server of this --job runs"))
	defer cancel()
	roster, err := m.Roster(within)
	if err != nil {
		return status, err
	}
	status = JobStatus{Workers: roster.Workers, WorkersPresent: roster.Present, WorkersWaiting: roster.Waiting, Sets: roster.Generations}
	for _, worker := range roster.Members {
		status.Members = append(status.Members, WorkerStatus(worker))
	}
	status.Servers = make([]ServerStatus, len(roster.Servers))
	reports, errs := client.Reports(ctx, m, roster)
	for rank, r := range reports {
		if at := roster.Servers[rank]; at.ID != "" {
			status.Servers[rank] = ServerStatus{true, m.ServerAddr(at.Addr), errs[rank], r.Keys, r.Bytes, r.Rows, r.Clients, r.Pool, r.Transport, r.Durable, r.Checkpoint, r.LogBytes, r.Lost}
		}
	}
	status.rank(reports)
	if b := roster.Barrier; b != nil {
		status.Waits = append(status.Waits, Wait{Kind: b.Kind, Age: b.Age, Missing: b.Missing})
	}
	return status, nil
}

func (j *JobStatus) rank(reports []wire.ServerReport) {
	sizes, lags, waits := map[string]KeySize{}, map[int]Lag{}, map[string]Wait{}
	tables := map[string]wire.TableEntry{}
	for _, r := range reports {
		for _, t := range r.Tables {
			tables[string(t.Key)] = t.Plus(tables[string(t.Key)])
		}
		j.Names = append(j.Names, r.Names...)
		for _, w := range r.Waits {
			if key := string(w.Key); w.Age > waits[key].Age {
				waits[key] = Wait{key, w.Kind, w.Age, w.Missing}
			}
		}
		for _, k := range r.Largest {
			key := string(k.Key)
			if k.Table {
				k.Bytes += sizes[key].Bytes
			}
			sizes[key] = KeySize{key, k.Bytes, k.Table}
		}
		for _, l := range r.Slowest {
			if l.Time > lags[l.Rank].Time {
				lags[l.Rank] = Lag(l)
			}
		}
	}
	j.Tables = tableInfos(tables)
	j.Largest = slices.SortedFunc(maps.Values(sizes), func(a, b KeySize) int { return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), cmp.Compare(a.Key, b.Key)) })
	j.Slowest = slices.SortedFunc(maps.Values(lags), func(a, b Lag) int { return cmp.Compare(b.Time, a.Time) })
	j.Waits = slices.SortedFunc(maps.Values(waits), func(a, b Wait) int { return cmp.Compare(b.Age, a.Age) })[:min(len(waits), wire.MaxListed)]
	j.Largest, j.Slowest = j.Largest[:min(len(j.Largest), wire.MaxListed)], j.Slowest[:min(len(j.Slowest), wire.MaxListed)]
}
