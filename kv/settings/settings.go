// Package settings gives Pinion's commands their common flags, and their common
// way to start and end.
//
// Each flag of a command is also a variable and a key of a TOML file: --pin-budget
// is PINION_PIN_BUDGET and pin-budget. Flag beats variable beats file.
package settings

import (
	"errors"
	"fmt"
	"log/slog"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/etcd"
	"github.com/pinion-ps/pinion/kv/internal/affinity"
	"github.com/pinion-ps/pinion/kv/internal/launcher"
	"github.com/pinion-ps/pinion/kv/metrics"
)

// maxNode is the highest NUMA node that a kernel has.
const maxNode = 1023

// maxGPU is above what any machine has.
const maxGPU = 1023

// monitor is in every Config that this package returns. A port belongs to the whole
// process, so its roles can share an address however many times they load their settings.
var monitor metrics.Monitor

// common holds the values of the common flags.
type common struct {
	// JSON says that results are to be printed as JSON. It is valid after resolve.
	JSON bool

	config                kv.Config
	providers             providerList
	tokenFile, configFile string
	level                 logLevel
	node, gpu             Number
	cpus                  cpuList
	tls                   tlsFiles
	implied               bool // the scheduler's address is from the launcher
}

// addFlags adds the common flags to flags.
func addFlags(flags *pflag.FlagSet, providers Providers) *common {
	s := &common{providers: providerList{Providers: providers}, node: Number{Most: maxNode}, gpu: Number{Most: maxGPU}}
	c := &s.config
	c.Etcd, c.Monitor = etcd.Dial, &monitor
	c.JoinTimeout, c.PeerTimeout = kv.DefaultJoinTimeout, fabric.DefaultPeerTimeout
	flags.Var(parsed[string]{&c.Scheduler, "ADDR", parseScheduler}, "scheduler", "the scheduler's HOST:PORT, or etcd://HOSTS (default: what the launcher implies)")
	flags.Var(&s.providers, "provider", "use only these providers: any of "+names(providers.BuiltIn)+", or a plugin's name")
	flags.StringVar(&s.providers.dir, "plugin-dir", "", "also offer the providers in `DIR`, each a program named pinion-provider-NAME")
	flags.StringVar(&s.providers.checksums, "plugin-checksums", "", "start only plugins whose SHA-256 is in `FILE`, as sha256sum prints them")
	flags.Var(parsed[int64]{&c.PinBudget, "SIZE", parsePinBudget}, "pin-budget", "the most memory to pin (default: what the memlock limit allows)")
	flags.Var(parsed[int64]{&c.PoolLimit, "SIZE", parsePoolLimit}, "pool-limit", "the most memory for tensors (default: what the machine and the cgroup allow)")
	flags.StringVar(&c.Job, "job", "", "the job's `NAME`, the same in all its processes")
	flags.StringVar(&c.Interface, "interface", "", "the `NAME` of the RDMA device, interface, alias or subnet for tensors, or a list of them")
	flags.Var(between(0, math.MaxUint8, &c.TrafficClass), "traffic-class", "the traffic class of RoCE and TCP packets: four times the DSCP, plus ECN")
	flags.Var(between(0, core.MaxServiceLevel, &c.ServiceLevel), "service-level", "the InfiniBand service level")
	flags.Var(&s.cpus, "cpus", "run only on these CPUs, such as 0-3,8, as far as they are allowed")
	flags.Var(&s.node, "numa-node", "prefer this NUMA node's memory and cards (default: that of the CPUs)")
	flags.Var(&s.gpu, "gpu", "the GPU that this process works with, whose nearest NICs it prefers")
	flags.BoolVar(&c.DebugPool, "debug-pool", false, "report buffers that are never freed, with their stacks")
	flags.StringVar(&c.Advertise, "advertise", "", "the `HOST` by which others reach this server")
	flags.Var((*Duration)(&c.JoinTimeout), "join-timeout", "how long to wait for the job's other processes")
	flags.Var((*Duration)(&c.PeerTimeout), "peer-timeout", "the longest that a dead or stopped peer goes unnoticed")
	flags.Var((*Duration)(&c.RoundTimeout), "round-timeout", "how long a round may wait, after which it names the missing ranks (default: no limit)")
	flags.StringVar(&s.tokenFile, "token-file", "", "read the job's secret from `FILE` (default: PINION_TOKEN, else a private file)")
	flags.Var((*authOff)(&c.NoAuth), "auth", "whether peers must know the token")
	flags.VarPF(&s.tls.wanted, "tls", "", "encrypt all TCP connections, or with --tls=off none (default: those with a public address)").NoOptDefVal = "true"
	flags.StringVar(&s.tls.certificate, "tls-cert", "", "with TLS, this process's certificate: a PEM `FILE`")
	flags.StringVar(&s.tls.key, "tls-key", "", "its key: a PEM `FILE` (default: in the certificate's)")
	flags.StringVar(&s.tls.authorities, "tls-ca", "", "the authorities that peers' certificates must be from: a PEM `FILE`")
	flags.Var((*Address)(&c.Metrics), "metrics", "serve /metrics, /healthz and /readyz at this HOST:PORT")
	flags.BoolVar(&c.Pprof, "pprof", false, "serve Go's profiles there too, under /debug/pprof/")
	addTuning(flags, c)
	flags.StringVar(&s.configFile, "config", "", "read settings from a TOML `FILE`, whose keys are named as the flags")
	flags.BoolVar(&s.JSON, "json", false, "print results as JSON")
	flags.Var(&s.level, "log-level", "what to log: debug, info, warn or error")
	return s
}

// resolve completes a command's parsed flags, which include the common ones, from
// the variables and the file. It returns what the common ones say, with a logger that
// writes to stderr. Unless a file is named, the token is left for package kv to find.
//
// others are the flags of the program's other commands. The file may set them too,
// so that one file serves a whole job. A bad value is a [Usage] error.
func (s *common) resolve(flags *pflag.FlagSet, others ...*pflag.FlagSet) (kv.Config, error) {
	if err := readVariables(flags); err != nil {
		return kv.Config{}, Usage(err)
	}
	if s.configFile != "" {
		// The paths that the file gives start from its folder.
		paths := slices.DeleteFunc([]*string{&s.tls.certificate, &s.tls.key, &s.tls.authorities, &s.providers.dir, &s.providers.checksums},
			func(path *string) bool { return *path != "" })
		named := s.tokenFile != ""
		if err := readFile(s.configFile, flags, others); err != nil {
			return kv.Config{}, Usage(err)
		}
		for _, path := range paths {
			if *path != "" && !filepath.IsAbs(*path) {
				*path = filepath.Join(filepath.Dir(s.configFile), *path)
			}
		}
		switch {
		case named || s.tokenFile == "":
		case strings.TrimSpace(os.Getenv(variable("token"))) != "":
			s.tokenFile = ""
		case !filepath.IsAbs(s.tokenFile):
			s.tokenFile = filepath.Join(filepath.Dir(s.configFile), s.tokenFile)
		}
	}
	config := s.config
	providers, err := s.providers.chosen()
	if err != nil {
		return config, Usage(err)
	}
	config.Providers, config.GPU, config.NUMANode = providers, s.gpu.Value, s.node.Value
	config.Logger = slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.Level(s.level)}))
	if s.cpus != nil {
		affinity.Pin(s.cpus, config.Logger)
	}
	launched, err := launcher.Find(os.Getenv)
	if err != nil {
		return config, Usage(err)
	}
	if launched.Ranked {
		config.Launch = &kv.Launch{Rank: launched.Rank, Count: launched.Count}
	}
	if s.implied = config.Scheduler == "" && launched.Scheduler != ""; s.implied {
		config.Scheduler = launched.Scheduler
	}
	if config.TLS, err = s.tls.load(); err == nil && s.tokenFile != "" && !config.NoAuth {
		config.Token, err = fabric.LoadToken(s.tokenFile)
	}
	return config, err
}

// Load is for a program with no flags of Pinion's. It gives what the launcher, the variables and their file say.
func Load(providers Providers) (kv.Config, error) {
	return Parse(nil, providers, func(*pflag.FlagSet) {})
}

// Parse is for a library whose callers give settings as text. Each is NAME=VALUE, with the
// name of a common flag, or of one that extra adds. The variables and the file supply the rest.
func Parse(given []string, providers Providers, extra func(*pflag.FlagSet)) (kv.Config, error) {
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	s := addFlags(flags, providers)
	s.level = logLevel(slog.LevelWarn)
	extra(flags)
	for _, setting := range given {
		name, text, _ := strings.Cut(setting, "=")
		f := flags.Lookup(name)
		if f == nil {
			return kv.Config{}, core.Errorf(core.ErrInvalid, "there is no setting %q", name).Fix("%s", suggest(name, "settings are named as the flags of kvserver, such as pin-budget", flags))
		}
		if err := set(f, text); err != nil {
			return kv.Config{}, core.Errorf(core.ErrInvalid, "invalid value %q for the setting %s: %w", text, name, err)
		}
	}
	config, err := s.resolve(flags, programKeys())
	if errors.As(err, new(usageError)) {
		err = &core.Error{Kind: core.ErrInvalid, Cause: err}
	}
	return config, err
}

// programKeys are those that a job's file may have for kvserver's own flags.
func programKeys() *pflag.FlagSet {
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	for _, name := range []string{"per-numa-node", "key", "mean", "set", "output", "compress", "listen", "rank", "workers", "servers", "min-workers", "data", "durability", "checkpoint-interval", "keep-checkpoints"} {
		flags.String(name, "", "")
	}
	return flags
}

func variable(flag string) string {
	return "PINION_" + strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))
}

// isSetting leaves out the flags that only print something. PINION_VERSION is
// just what an installing script would call its own variable.
func isSetting(name string) bool { return name != "help" && name != "version" }

// readVariables takes an empty variable for one that is not set.
func readVariables(flags *pflag.FlagSet) (err error) {
	flags.VisitAll(func(f *pflag.Flag) {
		text := os.Getenv(variable(f.Name))
		if err != nil || f.Changed || text == "" || !isSetting(f.Name) {
			return
		}
		if err = set(f, text); err != nil {
			err = fmt.Errorf("invalid value %q for the variable %s: %w", text, variable(f.Name), err)
		}
	})
	return err
}

func set(f *pflag.Flag, text string) error {
	if f.Value.Type() == "bool" {
		on, err := parseSwitch(text)
		if err != nil {
			return err
		}
		text = fmt.Sprint(on)
	}
	f.Changed = true
	return f.Value.Set(text)
}
