package settings

import (
	"errors"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/spf13/pflag"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
)

type named string

func (n named) Name() string                       { return string(n) }
func (named) Open(core.Env) (core.Endpoint, error) { return nil, core.ErrUnavailable }

func newFlags() (*pflag.FlagSet, *common) {
	flags := pflag.NewFlagSet("test", pflag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.Int("rank", -1, "")
	flags.Bool("help", false, "")
	return flags, addFlags(flags, Providers{BuiltIn: []core.Provider{named("fast"), named("middling"), named("slow")}})
}

// isolate hides the user's variables and token, and moves to an empty folder.
func isolate(t *testing.T) {
	for _, pair := range os.Environ() {
		if name, _, _ := strings.Cut(pair, "="); strings.HasPrefix(name, "PINION_") {
			t.Setenv(name, "")
		}
	}
	dir := t.TempDir()
	t.Setenv("XDG_CONFIG_HOME", dir)
	t.Chdir(dir)
}

func write(t *testing.T, path, text string) {
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
}

func resolve(args ...string) (kv.Config, error) {
	flags, s := newFlags()
	if err := flags.Parse(args); err != nil {
		return kv.Config{}, Usage(err)
	}
	other := pflag.NewFlagSet("other", pflag.ContinueOnError)
	other.Int("workers", 1, "")
	return s.resolve(flags, other)
}

func mustResolve(t *testing.T, args ...string) kv.Config {
	config, err := resolve(args...)
	require.NoError(t, err)
	return config
}

func TestDefaults(t *testing.T) {
	isolate(t)
	config := mustResolve(t)
	assert.Equal(t, "fast, middling, slow", names(config.Providers))
	assert.True(t, config.Logger.Enabled(t.Context(), slog.LevelInfo))
	assert.False(t, config.Logger.Enabled(t.Context(), slog.LevelDebug))
	assert.NotNil(t, config.Etcd)
	assert.Same(t, mustResolve(t).Monitor, config.Monitor)
	config.Providers, config.Logger, config.Token, config.Etcd, config.Monitor = nil, nil, "", nil, nil
	assert.Equal(t, kv.Config{JoinTimeout: 5 * time.Minute, PeerTimeout: 30 * time.Second}, config)
}

func TestFlagBeatsVariableBeatsFile(t *testing.T) {
	isolate(t)
	write(t, "job.toml", "\ufeff"+strings.ReplaceAll(`# For every command.
job = "file"
advertise = "file"
interface = "file"
scheduler = "node0:7070"
provider = ["slow", "fast"]
pin-budget = "8m"
pool-limit = 1_000_000
join-timeout = 1.5
peer-timeout = "2 min"
auth = false
workers = 4
traffic-class = 106
service-level = 3
numa-node = 0
debug-pool = true
`, "\n", "\r\n"))
	t.Setenv("PINION_CONFIG", "job.toml")
	t.Setenv("PINION_JOB", "variable")
	t.Setenv("PINION_ADVERTISE", "variable")
	config := mustResolve(t, "--job", "flag")
	config.Logger, config.Etcd, config.Monitor = nil, nil, nil
	assert.Equal(t, kv.Config{
		Job: "flag", Advertise: "variable", Scheduler: "node0:7070", NUMANode: new(0), DebugPool: true,
		Network:   core.Network{Interface: "file", TrafficClass: 106, ServiceLevel: 3},
		Providers: []core.Provider{named("fast"), named("slow")}, PinBudget: 8 << 20, PoolLimit: 1e6,
		JoinTimeout: 1500 * time.Millisecond, PeerTimeout: 2 * time.Minute, NoAuth: true,
	}, config)
	assert.Equal(t, "middling", names(mustResolve(t, "--provider", "middling").Providers))
	assert.Equal(t, int64(1), mustResolve(t, "--pin-budget", "0").PinBudget)
}

func TestCommandsOwnFlagsAreVariables(t *testing.T) {
	isolate(t)
	t.Setenv("PINION_RANK", "3")
	t.Setenv("PINION_JSON", "yes")
	t.Setenv("PINION_HELP", "see the manual")
	flags, s := newFlags()
	_, err := s.resolve(flags)
	require.NoError(t, err)
	assert.Equal(t, "3", flags.Lookup("rank").Value.String())
	assert.True(t, flags.Changed("rank"))
	assert.True(t, s.JSON)
}

func TestToken(t *testing.T) {
	isolate(t)
	assert.Empty(t, mustResolve(t, "--auth", "off", "--token-file", "absent").Token)
	assert.Empty(t, mustResolve(t).Token)
	assert.NoFileExists(t, "pinion/token")

	write(t, "etc/job.toml", `token-file = "secret"`)
	write(t, "etc/secret", "beside the settings\n")
	write(t, "secret", "named by a flag\n")
	assert.Equal(t, "beside the settings", mustResolve(t, "--config", "etc/job.toml").Token)
	t.Setenv("PINION_TOKEN", "variable")
	assert.Empty(t, mustResolve(t, "--config", "etc/job.toml").Token, "the variable beats the file")
	assert.Equal(t, "named by a flag", mustResolve(t, "--config", "etc/job.toml", "--token-file", "secret").Token)

	_, err := resolve("--token-file", "absent")
	assert.ErrorIs(t, err, os.ErrNotExist)
}

func TestTuningReachesTheConfig(t *testing.T) {
	isolate(t)
	write(t, "tuned.toml", "eager-limit = '1 KiB'\npart-size = '64k'\ndepth = 3\nspin-time = '5us'\nstreams = 2")
	cfg := mustResolve(t, "--config", "tuned.toml")
	assert.Equal(t, kv.Tuning{EagerLimit: 1 << 10, PartSize: 64 << 10, Depth: 3, SpinTime: 5 * time.Microsecond}, cfg.Tuning)
	assert.Equal(t, 2, cfg.Streams)
}

func TestUnknownProviderNamesTheKnownOnes(t *testing.T) {
	isolate(t)
	_, err := resolve("--provider", "fast,pigeon")
	require.ErrorAs(t, err, new(usageError))
	assert.ErrorContains(t, err, `"pigeon": choose from fast, middling, slow, or give --plugin-dir`)
}

func TestBadValuesSayWhereTheyCameFrom(t *testing.T) {
	for _, c := range []struct{ name, value, want string }{
		{"pin-budget", "8 megs", "8MiB"},
		{"pool-limit", "0", "needs some memory"},
		{"provider", ",", "at least one"},
		{"peer-timeout", "-1s", "above zero"},
		{"join-timeout", "soon", "30s"},
		{"scheduler", "node0", "HOST:PORT"},
		{"scheduler", "node0:70000", "HOST:PORT"},
		{"auth", "maybe", "on or off"},
		{"log-level", "loud", "debug"},
		{"traffic-class", "256", "from 0 to 255"},
		{"service-level", "16", "from 0 to 15"},
		{"eager-limit", "33k", "a size from 1 B to 32 KiB"},
		{"part-size", "48k", "a power of two from 16 KiB to 512 KiB"},
		{"depth", "0", "from 1 to 256"},
		{"threads", "65", "from 1 to 64"},
		{"streams", "5", "from 1 to 4"},
		{"numa-node", "near", "from 0 to"},
		{"cpus", "3-1", "such as 0-3,8"},
	} {
		t.Run(c.name, func(t *testing.T) {
			isolate(t)
			check := func(source string, args ...string) {
				_, err := resolve(args...)
				var text strings.Builder
				assert.Equal(t, 2, report(&text, "test", err))
				for _, want := range []string{source, c.name, c.value, c.want} {
					assert.Contains(t, strings.ReplaceAll(text.String(), variable(c.name), "variable "+c.name), want)
				}
			}
			check("flag", "--"+c.name, c.value)
			write(t, "job.toml", c.name+` = "`+c.value+`"`)
			check("job.toml", "--config", "job.toml")
			t.Setenv(variable(c.name), c.value)
			check("variable")
		})
	}
}

var badFiles = map[string]string{
	`pin-budgit = "8m"`:            `unknown key "pin-budgit"` + "\ndid you mean pin-budget?",
	`schedular = "a:1"`:            "did you mean scheduler?",
	`budget = "8m"`:                "did you mean pin-budget?",
	`colour = true`:                "keys are named as the flags",
	`PIN_BUDGET = "8m"`:            "write it as pin-budget",
	`token = "secret"`:             "token-file",
	`config = "other.toml"`:        `unknown key "config"`,
	"[pinion]\njob = 'a'":          "under no [table]",
	"job = 'a'\npin-budget = 8m":   "line 2",
	"job = 'a'\njob = 'b'":         "already defined",
	"job = 2024-01-01":             "text in quotes",
	"provider = []":                "empty",
	strings.Repeat("#", maxFile+1): "longer than",
}

func TestAFileInUTF16IsRead(t *testing.T) {
	isolate(t)
	write(t, "job.toml", "\xff\xfe"+strings.Join(strings.Split("job = 'a'\r\nthreads = 3\r\n", ""), "\x00")+"\x00")
	config := mustResolve(t, "--config", "job.toml")
	assert.Equal(t, []any{"a", 3}, []any{config.Job, config.Threads})
}

func TestBadFiles(t *testing.T) {
	isolate(t)
	for text, want := range badFiles {
		write(t, "job.toml", text)
		_, err := resolve("--config", "job.toml")
		assert.ErrorContains(t, err, want)
		assert.ErrorContains(t, err, "job.toml")
	}
	_, err := resolve("--config", "absent.toml")
	assert.ErrorIs(t, err, os.ErrNotExist)
}

func TestExitStatus(t *testing.T) {
	var text strings.Builder
	assert.Equal(t, 0, report(&text, "test", Usage(nil)))
	assert.Equal(t, 1, report(&text, "test", errors.New("open \x1b[2J: no\nlook again")))
	assert.Equal(t, "test: open \\x1b[2J: no\nlook again\n", text.String())
}

func FuzzFile(f *testing.F) {
	f.Add("provider = ['fast']\npeer-timeout = 1.5\npin-budget = '1.5g'\njson = true\nscheduler = ':1'")
	for text := range badFiles {
		f.Add(text[:min(len(text), 100)])
	}
	f.Fuzz(func(t *testing.T, text string) {
		flags, s := newFlags()
		if applyFile([]byte(text), flags, nil) == nil {
			assert.Positive(t, min(s.config.JoinTimeout, s.config.PeerTimeout))
			assert.GreaterOrEqual(t, min(s.config.PinBudget, s.config.PoolLimit), int64(0))
			if chosen, err := s.providers.chosen(); err == nil {
				assert.NotEmpty(t, chosen)
			}
		}
	})
}
