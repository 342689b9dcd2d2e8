package kv

import (
	"cmp"
	"context"
	"log/slog"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/control"
	"github.com/pinion-ps/pinion/kv/internal/process"
	"github.com/pinion-ps/pinion/kv/internal/wire"
	"github.com/pinion-ps/pinion/mempool"
)

// DefaultJoinTimeout is the [Config.JoinTimeout] of the zero Config.
const DefaultJoinTimeout = 5 * time.Minute

// Config sets up one process of a job. Every field but Scheduler has a default.
type Config struct {
	// Scheduler is the scheduler's host and port. The scheduler itself has no use for it.
	// With Etcd set, it may be etcd://HOST:PORT,HOST:PORT.
	Scheduler string

	// Etcd is etcd.Dial, of the package kv/etcd, for a job that meets there. Package settings sets it.
	Etcd control.Dialer

	// Providers may carry tensors, best first. Use all.Providers() from the module
	// providers/all. If a job has none, tensors go over TCP.
	Providers []core.Provider

	// Rank is the rank that a worker or a server asks for. If it is nil, the scheduler chooses.
	Rank *int

	// Launch is the rank that a launcher gave this process; package settings finds it. It counts if Rank is nil.
	Launch *Launch

	// Workers and Servers are the job's size, for the servers of a job that meets in etcd. A count of 0 is left to the launchers.
	Workers, Servers int

	// MinWorkers is for a scheduler, and lets a generation start with so few workers; see [Worker.Regroup]. The default is all.
	MinWorkers int

	// Data is a server's folder for its log and its checkpoints. All servers of a job have one, or none has, and they may share it.
	// Durability says what that keeps, and is the same on all.
	Data       string
	Durability Durability

	// CheckpointInterval is how often server 0 has a checkpoint written, if anything has changed. With 0, one is written only when a log has grown long.
	// KeepCheckpoints is how many stay on disk. The default is 2.
	CheckpointInterval time.Duration
	KeepCheckpoints    int

	// Groups is for a scheduler, and makes its job that many of the given size, side by
	// side. A process that asks for rank r works only with those of group r % Groups,
	// among which its rank is r / Groups. The default is 1.
	Groups int

	// GPU is the one that this process works with, as CUDA counts them. Its nearest NICs
	// are preferred, and a responder's requests land on it. Tensors may lie on any GPU.
	GPU *int

	// Listen is where a scheduler or a server listens. The default is a free port:
	// on loopback for a scheduler, and for a server on all addresses, unless the whole job is on loopback.
	Listen string

	// Advertise is the host by which others reach a server, in place of all those that it listens on.
	Advertise string

	// Network narrows the path for tensors, and marks their packets.
	core.Network

	Tuning

	// Job must be the same in every process of a job.
	Job string

	// Token is the job's secret; see [fabric.LoadToken] for the default. NoAuth runs without one.
	Token  string
	NoAuth bool

	// TLS, if set, encrypts every TCP connection, or with Off none. By default those with a public address are.
	TLS *fabric.TLS

	// Metrics is the HOST:PORT at which Monitor serves metrics and health. Pprof adds Go's profiles there.
	// Monitor is a metrics.Monitor, of the package kv/metrics. Package settings sets it.
	Metrics string
	Pprof   bool
	Monitor process.Monitor

	// PinBudget and PoolLimit are in bytes; see [mempool.Config].
	PinBudget, PoolLimit int64

	// NUMANode and DebugPool are NUMANode and Debug of [mempool.Config].
	NUMANode  *int
	DebugPool bool

	// Pool, if set, is used in place of one made by [NewPool], and stays the caller's to close.
	Pool *mempool.Pool

	// JoinTimeout is how long to wait for the job's other processes.
	JoinTimeout time.Duration

	// PeerTimeout is the longest that a dead or stopped peer goes unnoticed.
	PeerTimeout time.Duration

	// RoundTimeout, if set, limits each wait for a round as a context's deadline would.
	// On a server, it limits how long a round waits for its last worker after its first.
	RoundTimeout time.Duration

	// Logger gets each record with the role and the rank added.
	Logger *slog.Logger
}

// A Durability says which writes outlive a server that has a data folder.
type Durability uint8

const (
	// DurabilityLog syncs each write to a log before it is acknowledged, so none is lost.
	DurabilityLog Durability = iota

	// DurabilityCheckpoint keeps only checkpoints. When a server is lost, all go back to the last, with a [RollbackError].
	DurabilityCheckpoint
)

// A Launch is a rank among the processes that a launcher started. Count is 0 if it does not say how many.
type Launch struct{ Rank, Count int }

// noPins is the budget of a process that moves no tensor. It takes no share of the memlock limit.
const noPins = 1

// InEtcd reports whether the job meets in etcd, and so has no scheduler of its own.
func (c Config) InEtcd() bool { return control.InEtcd(c.Scheduler) }

// NewPool makes the pool that cfg describes, for memory that is needed before a job or shared among several.
func NewPool(cfg Config) (*mempool.Pool, error) { return mempool.New(cfg.memory()) }

func (c *Config) memory() mempool.Config {
	cfg := mempool.Config{Limit: c.PoolLimit, PinBudget: c.PinBudget, NUMANode: c.NUMANode, Debug: c.DebugPool, Logger: c.Logger}
	for _, p := range c.Providers {
		if gpus, ok := p.(core.GPUProvider); ok {
			cfg.GPUs = gpus
		}
	}
	return cfg
}

func (c *Config) job() control.Config {
	return control.Config{Scheduler: c.Scheduler, Etcd: c.Etcd, Job: c.Job, Token: c.Token, JoinTimeout: c.JoinTimeout, Rank: c.Rank, Launch: (*wire.RankOf)(c.Launch)}
}

// size is that of a job with so many workers and servers in each group.
func (c *Config) size(workers, servers int) (wire.Size, error) {
	size := wire.Size{Workers: workers, MinWorkers: c.MinWorkers, Servers: servers, Groups: cmp.Or(c.Groups, 1)}
	if !size.Valid() {
		return size, core.Errorf(core.ErrInvalid, "a job has 1 to %d workers and 1 to %d servers, not %d and %d", MaxWorkers, MaxServers, workers*size.Groups, servers*size.Groups)
	}
	if size.MinWorkers > 0 && (size.MinWorkers > workers || size.Groups > 1) {
		return size, core.Errorf(core.ErrInvalid, "a job of %d workers in %d groups cannot start with %d", workers, size.Groups, size.MinWorkers).
			Fix("give --workers the most that may take part, and --min-workers no more than that")
	}
	return size, nil
}

// Complete checks the settings and fills in their defaults. It returns those of the transport and of the pool.
func (c *Config) Complete() (fabric.Config, mempool.Config, error) {
	err := c.complete()
	return fabric.Config{
		Providers: c.Providers, Job: c.Job, Token: c.Token, NoAuth: c.NoAuth, TLS: c.TLS,
		PeerTimeout: c.PeerTimeout, Network: c.Network, EagerLimit: c.EagerLimit, SpinTime: c.SpinTime, Logger: c.Logger,
	}, c.memory(), err
}

func (c *Config) complete() (err error) {
	switch least := min(c.JoinTimeout, c.RoundTimeout, c.CheckpointInterval); {
	case least < 0:
		return core.Errorf(core.ErrInvalid, "a timeout or an interval is negative: %v", least)
	case c.Durability > DurabilityCheckpoint:
		return core.Errorf(core.ErrInvalid, "Config.Durability is %d, which is neither DurabilityLog nor DurabilityCheckpoint", c.Durability)
	case c.Metrics == "" && c.Pprof:
		return core.Errorf(core.ErrInvalid, "profiles are served beside the metrics").Fix("give --metrics too")
	case c.Metrics != "" && c.Monitor == nil:
		return core.Errorf(core.ErrUnavailable, "this program was built without metrics").Fix("set Config.Monitor to new(metrics.Monitor), of the package kv/metrics")
	}
	if _, err = process.InterfaceAddrs(c.Interface); err != nil {
		return err
	}
	if err = c.check(); err != nil {
		return err
	}
	c.JoinTimeout, c.PeerTimeout = cmp.Or(c.JoinTimeout, DefaultJoinTimeout), cmp.Or(c.PeerTimeout, fabric.DefaultPeerTimeout)
	if c.NoAuth {
		c.Token = ""
	} else if c.Token == "" {
		c.Token, err = fabric.LoadToken("")
	}
	return err
}

func (c *Config) newProcess(ctx context.Context, role wire.Role) (*process.Process, error) {
	transport, memory, err := c.Complete()
	if err != nil {
		return nil, err
	}
	return process.New(ctx, process.Config{Role: role, Rank: c.Rank, GPU: c.GPU, Pool: c.Pool, Memory: memory, Fabric: transport})
}

// watch serves a process's metrics, if that is asked for.
func (c *Config) watch(p *process.Process, complete func(context.Context, *process.Sample)) error {
	if c.Metrics == "" {
		return nil
	}
	return p.Watch(c.Monitor, c.Metrics, c.Pprof, complete)
}
