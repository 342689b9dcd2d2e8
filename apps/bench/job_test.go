package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/tensorfile"
	"github.com/pinion-ps/pinion/providers/all"
)

// tensorFile writes a file with a 100 × 200 tensor of each type.
func tensorFile(t *testing.T, name string, types ...dtype.Type) string {
	path := filepath.Join(t.TempDir(), name)
	format, err := tensorfile.FormatOf(path)
	require.NoError(t, err)
	var entries []tensorfile.Entry
	for _, of := range types {
		entries = append(entries, tensorfile.Entry{Key: of.String(), DType: of, Shape: []int64{100, 200}})
	}
	w, err := tensorfile.Create(path, format, entries, nil)
	require.NoError(t, err)
	for i, of := range types {
		require.NoError(t, w.WriteAt(i, make([]byte, 100*200*of.Bits()/8), 0))
	}
	require.NoError(t, w.Commit())
	return path
}

func TestResNet50(t *testing.T) {
	r := results(t, "workload resnet50")[0]
	require.Equal(t, []int64{161, 4 * 25_557_032, 2}, []int64{int64(r.Keys), r.Bytes, int64(r.Workers)})
}

func TestATensorFileIsAWorkload(t *testing.T) {
	path := tensorFile(t, "model.safetensors", dtype.Float32, dtype.Float64, dtype.Float16, dtype.BFloat16, dtype.Int32, dtype.Int64, dtype.Bool)
	r := results(t, "workload --workers 3 "+path)[0]
	require.Equal(t, []any{"model.safetensors", 6, int64(20_000 * 28)}, []any{r.Workload, r.Keys, r.Bytes})

	require.EqualValues(t, 40_000, results(t, "workload --workers 1 "+tensorFile(t, "one.npy", dtype.Float16))[0].Bytes)

	_, err := bench(t, "workload "+tensorFile(t, "mask.npy", dtype.Bool))
	require.ErrorContains(t, err, "no tensor of a type that is measured")
}

func TestAnExchangeSaysHowMuchGarbageItMade(t *testing.T) {
	require.Positive(t, results(t, "exchange --garbage --size 32k --duration 500ms")[0].GarbageMBPerSecond)
}

func TestWorkersWithDifferentWorkSaySo(t *testing.T) {
	service, err := kv.Serve(t.Context(), kv.Config{Token: "test", Providers: all.Providers()}, 2)
	require.NoError(t, err)
	defer func() { require.NoError(t, service.Close()) }()
	var workers errgroup.Group
	var errs [2]error
	for i, args := range []string{"pushpull", "workload embedding"} {
		workers.Go(func() error {
			_, errs[i] = bench(t, args+" --scheduler "+service.Addr(), "PINION_TOKEN=test")
			return nil
		})
	}
	require.NoError(t, workers.Wait())
	for _, err := range errs {
		require.ErrorContains(t, err, "workers 0 and 1 were given different work")
	}
}

func contents(t *testing.T, path string) string {
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}
