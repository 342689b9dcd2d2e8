package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/providers/all"
)

// asBench makes the test binary act as the command, and so as its children too.
const asBench = "BENCH_TEST_IS_BENCH"

func TestMain(m *testing.M) {
	if os.Getenv(asBench) != "" {
		main()
	}
	m.Run()
}

// bench runs the command with no home folder, briefly.
func bench(t *testing.T, args string, env ...string) (stdout string, err error) {
	return benchUnder(t, nil, args, env...)
}

// benchUnder is bench as the last words of another command.
func benchUnder(t *testing.T, under []string, args string, env ...string) (stdout string, err error) {
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	words := slices.Concat(under, os.Args[:1], strings.Fields(args))
	cmd := exec.CommandContext(ctx, words[0], words[1:]...)
	cmd.Env = append(env, asBench+"=1", "PINION_DURATION=10ms", "GORACE=atexit_sleep_ms=0")
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		err = errors.Join(err, errors.New(stderr.String()))
	}
	return string(out), err
}

func parse(t *testing.T, out string) (results []measure.Result) {
	for line := range strings.Lines(out) {
		var r measure.Result
		var fields map[string]json.RawMessage
		require.NoError(t, errors.Join(json.Unmarshal([]byte(line), &r), json.Unmarshal([]byte(line), &fields)))
		for name := range strings.FieldsSeq("test provider bytes p50_us p99_us gb_per_s allocs_per_op registrations_per_op pinned_peak_bytes pin_budget_bytes verified") {
			require.Contains(t, fields, name)
		}
		require.True(t, r.Verified && r.Ops > 0 && r.P50 > 0 && r.P99 >= r.P50, line)
		results = append(results, r)
	}
	return results
}

func results(t *testing.T, args string) []measure.Result {
	out, err := bench(t, args+" --json")
	require.NoError(t, err)
	return parse(t, out)
}

func checkProvider(t *testing.T, provider string) (all []measure.Result) {
	for _, args := range []string{
		"latency", "bandwidth", "bandwidth --memory heap", "pushpull --workers 3 --servers 2 --keys 2", "exchange --workers 2 --servers 2",
		"allreduce --huge-pages", "allreduce --ranks 3 --memory pool",
	} {
		var sizes []int64
		for _, r := range results(t, args+" --size 0,8,20KB,2m --provider "+provider) {
			require.Equal(t, strings.Fields(args)[0], r.Test)
			require.Equal(t, provider, r.Provider)
			require.Equal(t, r.Bytes > 0, r.GBPerSecond > 0)
			sizes, all = append(sizes, r.Bytes), append(all, r)
		}
		require.Equal(t, []int64{0, 8, 20_000, 2 << 20}, sizes)
	}
	for _, workload := range []string{"afd", "embedding"} {
		r := results(t, "workload "+workload+" --servers 2 --provider "+provider)[0]
		require.Equal(t, []string{"workload", workload, provider}, []string{r.Test, r.Workload, r.Provider})
		require.InEpsilon(t, 2*r.GBPerSecond, r.JobGBPerSecond, 0.001)
		all = append(all, r)
	}
	return all
}

func TestOwnProcesses(t *testing.T) {
	checkProvider(t, "shm")
	checkProvider(t, "tcp")
}

func TestLocalTests(t *testing.T) {
	for _, r := range results(t, "pool --size 64,2m") {
		require.Positive(t, r.SyncPoolP50)
	}
	var types []string
	for _, r := range results(t, "reduce --size 1000 --inputs 64") {
		types = append(types, r.Type)
	}
	require.Equal(t, []string{"float32", "float64", "float16", "bfloat16", "int32", "int64"}, types)
}

func TestTable(t *testing.T) {
	out, err := bench(t, "latency")
	require.NoError(t, err)
	require.Regexp(t, `^test +provider +size +p50 µs .*\n(latency +shm +[0-9.]+ \w+ .* true\n){4}$`, out)
}

func TestInARunningJob(t *testing.T) {
	cfg := kv.Config{Token: "test", Providers: all.Providers()}
	service, err := kv.Serve(t.Context(), cfg, 2)
	require.NoError(t, err)
	defer func() { require.NoError(t, service.Close()) }()
	cfg.Scheduler = service.Addr()
	for _, test := range []string{"pushpull", "latency", "bandwidth"} {
		var outs [2]string
		var workers errgroup.Group
		for i := range outs {
			workers.Go(func() (err error) {
				outs[i], err = bench(t, test+" --json --size 64k --scheduler "+cfg.Scheduler, "PINION_TOKEN=test")
				return err
			})
		}
		require.NoError(t, workers.Wait())
		require.Len(t, parse(t, outs[0]+outs[1]), 1)
	}
	status, err := kv.Status(t.Context(), cfg)
	require.NoError(t, err)
	require.Zero(t, status.Servers[0].Keys)
}

func TestFailures(t *testing.T) {
	for _, c := range []struct {
		args, text string
		status     int
	}{
		{"", "name a command", 2},
		{"latency --size 8,many", "--size", 2},
		{"latency --provider smoke", `no provider "smoke"`, 2},
		{"latency --duration 0", "above zero", 2},
		{"pushpull --size 6", "multiple of 4", 2},
		{"allreduce --size 6", "multiple of 4", 2},
		{"allreduce --ranks 1", "from 2 to", 2},
		{"allreduce --scheduler 127.0.0.1:1", "give --rank", 2},
		{"allreduce --memory pool --size 64m --pool-limit 8m", "raise --pool-limit", 1},
		{"pushpull --workers 0", "from 1 to", 2},
		{"pool --format xml", "table, json, csv or benchstat", 2},
		{"pool --format csv --json", "give one of them", 2},
		{"exchange --respond", "give --scheduler", 2},
		{"workload", "name one workload", 2},
		{"workload resnet", "neither a workload nor a file: name resnet50", 2},
		{"workload embedding --memory cuda", "host memory", 2},
		{"workload go.mod", "go.mod", 1},
		{"tune afd --size 8", "leave --size and --keys out", 2},
		{"tune --size 0", "give some bytes", 2},
		{"tune --scheduler 127.0.0.1:1", "leave --scheduler out", 2},
		{"tune --format csv", "leave --format out", 2},
		{"tune -o absent/tuned.toml", `write "absent/tuned.toml": no such file`, 1},
		{"tune --size 64m --pool-limit 8m", "raise --pool-limit", 1},
		{"tune --time-limit 1ms", "raise --time-limit", 1},
		{"report", "name a file", 2},
		{"report absent.json", "absent.json", 1},
		{"report go.mod", "go.mod:1: this is not a JSON object", 1},
		{"reduce --type bool", "float32", 2},
		{"bandwidth --size 64m --pool-limit 8m", "raise --pool-limit", 1},
		{"pushpull --size 64m --pool-limit 8m", "raise --pool-limit", 1},
	} {
		out, err := bench(t, c.args)
		var exit *exec.ExitError
		require.ErrorAs(t, err, &exit, c.args)
		require.Equal(t, c.status, exit.ExitCode(), c.args)
		require.ErrorContains(t, err, c.text)
		require.Empty(t, out)
	}
}

func FuzzSizeList(f *testing.F) {
	f.Add("8, 1k,64MiB,1.5GB")
	f.Fuzz(func(t *testing.T, text string) {
		var sizes sizeList
		if sizes.Set(text) == nil {
			require.Len(t, sizes, strings.Count(text, ",")+1)
			for _, size := range sizes {
				require.True(t, size >= 0 && size <= maxSize)
			}
		}
	})
}
