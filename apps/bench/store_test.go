package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/apps/bench/internal/store"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/providers/all"
)

func TestStore(t *testing.T) {
	for provider, memory := range map[string]string{"shm": "pool", "tcp": "heap"} {
		got := results(t, "store --size 256,300k --clients 3 --servers 2 --provider "+provider+" --memory "+memory)
		require.Len(t, got, 2*len(store.Calls))
		for i, r := range got {
			require.Equal(t, []any{store.Calls[i/2], provider, 3, 2, false}, []any{r.Test, r.Provider, r.Workers, r.Servers, r.Data})
			require.InEpsilon(t, 3*r.GBPerSecond, r.JobGBPerSecond, 0.001)
		}
	}
}

func TestStoreWithData(t *testing.T) {
	dir := t.TempDir()
	out, err := bench(t, "store --test push-add,checkpoint --size 1m --servers 2 --json --data "+dir)
	require.NoError(t, err)
	got := parse(t, out)
	require.Len(t, got, 3)
	require.True(t, got[0].Data)
	require.GreaterOrEqual(t, got[1].CheckpointBytes, int64(1<<20))
	require.Positive(t, got[1].Max)
	require.Equal(t, "disk", got[2].Test)
	left, err := os.ReadDir(dir)
	require.NoError(t, err)
	require.Empty(t, left)

	saved := filepath.Join(dir, "results.json")
	require.NoError(t, os.WriteFile(saved, []byte(out), 0o600))
	table, err := bench(t, "report "+saved)
	require.NoError(t, err)
	require.Contains(t, table, "the longest write took")
	_, err = bench(t, "report "+saved+" -o "+saved+".html")
	require.NoError(t, err)
	require.Contains(t, contents(t, saved+".html"), "with data")
}

func TestStoreLeavesNothingInARunningJob(t *testing.T) {
	cfg := kv.Config{Token: "test", Providers: all.Providers()}
	service, err := kv.Serve(t.Context(), cfg, 1)
	require.NoError(t, err)
	defer func() { require.NoError(t, service.Close()) }()
	_, err = bench(t, "store --size 4k --scheduler "+service.Addr(), "PINION_TOKEN=test")
	require.NoError(t, err)
	cfg.Scheduler = service.Addr()
	status, err := kv.Status(t.Context(), cfg)
	require.NoError(t, err)
	require.Zero(t, status.Servers[0].Keys)
}

func TestStoreRefusesWhatItCannotMeasure(t *testing.T) {
	for args, want := range map[string]string{
		"--test push":                   "write any of push-set",
		"--size 0":                      "multiple of 4",
		"--size 64":                     "rows of 256 bytes",
		"--test checkpoint":             "give --data",
		"--memory cuda":                 "host memory",
		"--data " + t.TempDir() + "/no": "a folder that exists",
	} {
		_, err := bench(t, "store "+args)
		require.ErrorContains(t, err, want)
	}
}
