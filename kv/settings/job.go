package settings

import (
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/etcd"
)

// defaultInterval is how often a server with --data has a checkpoint written.
const defaultInterval = 10 * time.Minute

// Job holds the flags of the roles that stay: a scheduler's and a server's.
type Job struct {
	workers, minWorkers, servers, keep Number
	data                               string
	interval                           interval
}

// AddSize adds the flags for the job's size.
func (j *Job) AddSize(flags *pflag.FlagSet, servers bool) {
	j.workers, j.minWorkers, j.servers = Number{Least: 1, Most: kv.MaxWorkers}, Number{Least: 1, Most: kv.MaxWorkers}, Number{Least: 1, Most: kv.MaxServers}
	flags.Var(&j.workers, "workers", "how many workers take part in a round (default: as many as their launcher starts, or 1)")
	flags.Var(&j.minWorkers, "min-workers", "let a generation start with so few workers, and others join as it regroups (default: all)")
	if servers {
		flags.Var(&j.servers, "servers", "how many servers share the tensors (default: as many as their launcher starts, or 1)")
	}
}

// AddData adds the flags for checkpoints.
func (j *Job) AddData(flags *pflag.FlagSet) {
	j.keep, j.interval = Number{Value: new(2), Least: 1, Most: 1 << 20}, interval{Duration(defaultInterval)}
	flags.StringVar(&j.data, "data", "", "keep checkpoints in the folder `DIR`, and start from the last")
	flags.Var(&j.interval, "checkpoint-interval", "how often to write one if anything has changed, or off")
	flags.Var(&j.keep, "keep-checkpoints", "how many stay on disk")
}

// Apply puts what the flags say into cfg.
func (j *Job) Apply(cfg *kv.Config) {
	value := func(n Number) int {
		if n.Value == nil {
			return 0
		}
		return *n.Value
	}
	cfg.Workers, cfg.MinWorkers, cfg.Servers, cfg.KeepCheckpoints = value(j.workers), value(j.minWorkers), value(j.servers), value(j.keep)
	cfg.Data, cfg.CheckpointInterval = j.data, time.Duration(j.interval.Duration)
}

// An interval is a Duration that may be off.
type interval struct{ Duration }

func (i *interval) Set(text string) error {
	if text = strings.ToLower(strings.TrimSpace(text)); text == "off" || text == "0" || text == "0s" || text == "false" {
		i.Duration = 0
		return nil
	}
	return i.Duration.Set(text)
}

type schedulerAddress Address

func (a *schedulerAddress) Set(text string) error {
	if text = strings.TrimSpace(text); !(kv.Config{Scheduler: text}).InEtcd() {
		return (*Address)(a).Set(text)
	}
	*a = schedulerAddress(text)
	return etcd.CheckURL(text)
}

func (a *schedulerAddress) String() string { return string(*a) }
func (*schedulerAddress) Type() string     { return "ADDR" }
