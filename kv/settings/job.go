package settings

import (
	"errors"
	"slices"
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
	workers, minWorkers, servers, keep int
	data                               string
	durability                         kv.Durability
	interval                           time.Duration
}

// AddSize adds the flags for the job's size.
func (j *Job) AddSize(flags *pflag.FlagSet, servers bool) {
	flags.Var(between(1, kv.MaxWorkers, &j.workers), "workers", "how many workers take part in a round (default: as many as their launcher starts, or 1)")
	flags.Var(between(1, kv.MaxWorkers, &j.minWorkers), "min-workers", "let a generation start with so few workers, and others join as it regroups (default: all)")
	if servers {
		flags.Var(between(1, kv.MaxServers, &j.servers), "servers", "how many servers share the tensors (default: as many as their launcher starts, or 1)")
	}
}

// AddData adds the flags for the data folder.
func (j *Job) AddData(flags *pflag.FlagSet) {
	j.keep, j.interval = 2, defaultInterval
	flags.StringVar(&j.data, "data", "", "keep the store in the folder `DIR`, and start from what is there")
	flags.Var(durability{&j.durability}, "durability", "log syncs each write to --data before it is acknowledged; checkpoint is faster, and rolls back when a server is lost")
	flags.Var(parsed[time.Duration]{&j.interval, "TIME", parseInterval}, "checkpoint-interval", "how often to write a checkpoint if anything has changed, or off")
	flags.Var(between(1, 1<<20, &j.keep), "keep-checkpoints", "how many checkpoints stay on disk")
}

// Apply puts what the flags say into cfg.
func (j *Job) Apply(cfg *kv.Config) {
	cfg.Workers, cfg.MinWorkers, cfg.Servers, cfg.KeepCheckpoints = j.workers, j.minWorkers, j.servers, j.keep
	cfg.Data, cfg.Durability, cfg.CheckpointInterval = j.data, j.durability, j.interval
}

var durabilities = []string{kv.DurabilityLog: "log", kv.DurabilityCheckpoint: "checkpoint"}

type durability struct{ *kv.Durability }

func (d durability) String() string { return durabilities[*d.Durability] }
func (durability) Type() string     { return strings.Join(durabilities, "|") }

func (d durability) Set(text string) error {
	i := slices.Index(durabilities, strings.ToLower(strings.TrimSpace(text)))
	if i < 0 {
		return errors.New("it must be log or checkpoint")
	}
	*d.Durability = kv.Durability(i)
	return nil
}

// parseInterval reads a [Duration], or gives 0 for off.
func parseInterval(text string) (time.Duration, error) {
	if text = strings.ToLower(strings.TrimSpace(text)); text == "off" || text == "0" || text == "0s" || text == "false" {
		return 0, nil
	}
	var d Duration
	err := d.Set(text)
	return time.Duration(d), err
}

// parseScheduler reads an [Address], or the URL of etcd.
func parseScheduler(text string) (string, error) {
	if text = strings.TrimSpace(text); (kv.Config{Scheduler: text}).InEtcd() {
		return text, etcd.CheckURL(text)
	}
	return text, new(Address).Set(text)
}
