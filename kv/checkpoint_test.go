package kv_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
)

func durable(t *testing.T) kv.Config { return kv.Config{Data: t.TempDir(), DebugPool: true} }

// unlogged keeps checkpoints alone.
func unlogged(t *testing.T) kv.Config {
	cfg := durable(t)
	cfg.Durability = kv.DurabilityCheckpoint
	return cfg
}

func eachDurability(t *testing.T, test func(*testing.T, kv.Config)) {
	t.Parallel()
	t.Run("log", func(t *testing.T) { test(t, durable(t)) })
	t.Run("checkpoint", func(t *testing.T) { test(t, unlogged(t)) })
}

func (j *job) checkpoint(c *kv.Client) uint64 {
	j.t.Helper()
	saved, err := c.Checkpoint(j.ctx)
	require.NoError(j.t, err)
	return saved.Version
}

func (j *job) shutDown() {
	j.t.Helper()
	allSucceed(j.t, len(j.servers), func(rank int) error { return j.servers[rank].Shutdown(j.ctx) })
}

func (j *job) restart(rank int) {
	j.t.Helper()
	s, err := kv.StartServer(j.ctx, j.as(rank))
	require.NoError(j.t, err)
	closeAtEnd(j.t, s)
	j.servers[rank] = s
}

// train uses every kind of state that a checkpoint must keep, and gives all the values afterwards.
func (j *job) train(c *kv.Client, step int) []kv.Tensor {
	j.t.Helper()
	const length = 700_001
	half := func(bits uint16) kv.Tensor {
		return halves("half", dtype.BFloat16, slices.Repeat([]uint16{bits}, length)...)
	}
	packed := kv.Tensor{Info: kv.Info{Key: "\xff", DType: dtype.Float4, Shape: []int64{8 * length}}, Data: ramp("", length, 3).Data}
	odd := []kv.Tensor{packed, ramp("__metadata__", 3, 1), ramp("", 0, 1), ramp("adam/exp_avg", 2, 1)}
	if step == 0 {
		require.NoError(j.t, c.Push(j.ctx, kv.Set, append(odd, ramp("adam", length, 1), ramp("momentum", 5, 1), half(0x4380))...))
	}
	// 256 + 0.5 rounds back to 256 in bfloat16, so only the float32 sums carry it on.
	require.NoError(j.t, c.Push(j.ctx, kv.Add, half(0x3f00)))
	momentum := kv.SGD(0.5)
	momentum.Momentum = 0.5
	require.NoError(j.t, errors.Join(c.Step(j.ctx, kv.Adam(1), ramp("adam", length, float32(step+1))), c.Step(j.ctx, momentum, ramp("momentum", 5, 1))))
	table, ids := kv.Table{Key: "rows", Width: 48, Init: kv.Normal, Scale: 1, Seed: 5}, upTo(9000)
	require.NoError(j.t, c.StepRows(j.ctx, table, kv.Adam(1), ids[step*500:][:6000], kv.Values[float32](ramp("", 48*6000, float32(step-2)))))

	return append(j.tensors(c), kv.Wrap("rows", j.rows(c, table, ids...)))
}

// tensors pulls every stored one.
func (j *job) tensors(c *kv.Client) (all []kv.Tensor) {
	j.t.Helper()
	infos, err := c.List(j.ctx)
	require.NoError(j.t, err)
	for _, info := range infos {
		size, _ := info.Size()
		all = append(all, kv.Tensor{Info: info, Data: make([]byte, size)})
	}
	require.NoError(j.t, c.Pull(j.ctx, all...))
	return all
}

func requireAllSame(t testing.TB, want, got []kv.Tensor) {
	t.Helper()
	require.Len(t, got, len(want))
	for i := range want {
		require.Equal(t, want[i].Info, got[i].Info)
		requireSame(t, want[i], got[i])
	}
}

func TestTrainingGoesOnAlikeOnAnyNumberOfServers(t *testing.T) {
	eachDurability(t, trainingGoesOnAlike)
}

func trainingGoesOnAlike(t *testing.T, cfg kv.Config) {
	unbroken := startJob(t, 1, 1, kv.Config{})
	reference := unbroken.visit()
	for step, servers := range []int{1, 3, 3, 16, 2} {
		j := startJob(t, 1, servers, cfg)
		requireAllSame(t, unbroken.train(reference, step), j.train(j.visit(), step))
		j.shutDown()
	}
	folders, _ := filepath.Glob(cfg.Data + "/checkpoint-*")
	assert.Len(t, folders, 2)
}

// The fixture was written by two servers of f2e8596.
func TestFormat1OpensOnAnyNumberOfServers(t *testing.T) {
	t.Parallel()
	table, ids, ones := kv.Table{Key: "rows", Width: 4, Init: kv.Normal, Scale: 1, Seed: 5}, make([]uint64, 100), slices.Repeat([]float32{1}, 400)
	for i := range ids {
		ids[i] = uint64(i)
	}
	half := func(bits uint16) kv.Tensor { return halves("half", dtype.BFloat16, bits, bits, bits, bits, bits) }
	// Its optimisers' state and its sums show only in what later steps give.
	step := func(j *job, c *kv.Client) []kv.Tensor {
		require.NoError(t, errors.Join(c.Step(j.ctx, kv.Adam(1), ramp("spread", 20_000, 1)), c.Push(j.ctx, kv.Add, half(0x3f00)), c.StepRows(j.ctx, table, kv.Adam(1), ids, ones)))
		return append(j.tensors(c), kv.Wrap("rows", j.rows(c, table, ids...)))
	}
	reference := startJob(t, 1, 1, kv.Config{})
	c := reference.visit()
	odd := kv.Tensor{Info: kv.Info{Key: "\xff", DType: dtype.Uint8, Shape: []int64{3}}, Data: []byte{1, 2, 3}}
	require.NoError(t, c.Push(reference.ctx, kv.Set, ramp("spread", 20_000, 1), half(0x4380), odd, ramp("", 0, 1)))
	var want [][]kv.Tensor
	for range 7 {
		want = append(want, step(reference, c))
	}
	for _, servers := range []int{1, 2, 5} {
		cfg := durable(t)
		require.NoError(t, os.CopyFS(cfg.Data, os.DirFS("testdata/format1")))
		for life := range 2 {
			j := startJob(t, 1, servers, cfg)
			c := j.visit()
			for i := range 3 {
				requireAllSame(t, want[1+3*life+i], step(j, c))
			}
			j.crash()
		}
	}
}

func TestACheckpointWritesWhatHasChanged(t *testing.T) {
	t.Parallel()
	j := startJob(t, 1, 2, durable(t))
	c, table, ids := j.visit(), kv.Table{Key: "t", Width: 64}, upTo(20_000)
	large, rows := ramp("large", 2<<20, 1), kv.Values[float32](ramp("", 64*len(ids), 1))
	require.NoError(t, errors.Join(c.Push(j.ctx, kv.Set, large, ramp("small", 9, 1)), c.PushRows(j.ctx, table, kv.Set, ids, rows)))
	first, err := c.Checkpoint(j.ctx)
	require.NoError(t, err)
	assert.Greater(t, first.Bytes, int64(len(large.Data)+4*len(rows)))

	piece := kv.Tensor{Info: large.Info, Data: large.Data[:kv.RangeAlign]}.Range(0)
	require.NoError(t, errors.Join(c.Push(j.ctx, kv.Set, piece), c.PushRows(j.ctx, table, kv.Set, ids[:100], rows[:6400]), c.Delete(j.ctx, "small")))
	second, err := c.Checkpoint(j.ctx)
	require.NoError(t, err)
	assert.InDelta(t, kv.RangeAlign+100*(8+256), second.Bytes, 4096)
	logs, _ := filepath.Glob(j.cfg.Data + "/server-*.log/*.log")
	for _, path := range logs {
		info, err := os.Stat(path)
		require.NoError(t, err)
		assert.Less(t, info.Size(), int64(4096), path)
	}
	assert.Len(t, logs, 2)
}

func TestACheckpointNeverCutsAPush(t *testing.T) {
	t.Parallel()
	for name, limit := range map[string]int64{"with room to set data aside": 0, "on full servers": 16 << 20} {
		t.Run(name, func(t *testing.T) {
			const checkpoints, length = 6, 1 << 20
			cfg := unlogged(t)
			cfg.KeepCheckpoints, cfg.PoolLimit = checkpoints, limit
			j := startJob(t, 1, 2, cfg)
			j.cfg.PoolLimit, cfg.PoolLimit = 0, 0
			table, ids, ones := kv.Table{Key: "t", Width: 16}, upTo(20_000), slices.Repeat([]float32{1}, length)
			tensors := []kv.Tensor{kv.Wrap("a", ones[:1]), kv.Wrap("b", ones), kv.Wrap("c", ones[:9000]), kv.Wrap("d", ones)}
			push := func(c *kv.Client) (err error) {
				for err = kv.ErrAgain; errors.Is(err, kv.ErrAgain); {
					end := c.Together()
					err = errors.Join(c.Push(j.ctx, kv.Add, tensors...), c.PushRows(j.ctx, table, kv.Add, ids, ones[:16*len(ids)]), end())
				}
				return err
			}
			c := j.visit()
			require.NoError(t, push(c))
			ctx, stop := context.WithCancel(j.ctx)
			var pushers sync.WaitGroup
			for _, c := range []*kv.Client{j.visit(), j.visit()} {
				pushers.Go(func() {
					for ctx.Err() == nil && assert.NoError(t, push(c)) { // The condition does the work.
					}
				})
			}
			for version := range uint64(checkpoints) {
				require.Equal(t, version+1, j.checkpoint(c))
				require.NoError(t, push(c))
			}
			stop()
			pushers.Wait()
			require.NoError(t, errors.Join(j.servers[0].Close(), j.servers[1].Close()))

			var counts []float32
			for version := checkpoints; version > 0; version-- {
				j := startJob(t, 1, 1, cfg)
				c := j.visit()
				values := j.rows(c, table, ids...)
				for _, tensor := range tensors {
					got := blank(tensor)
					require.NoError(t, c.Pull(j.ctx, got))
					values = append(values, kv.Values[float32](got)...)
				}
				require.Equal(t, slices.Min(values), slices.Max(values), "version %d", version)
				counts = append(counts, values[0])
				require.NoError(t, errors.Join(j.servers[0].Close(), os.RemoveAll(fmt.Sprintf("%s/checkpoint-%08d", cfg.Data, version))))
			}
			assert.Greater(t, counts[0], counts[checkpoints-1], "the job went on")
		})
	}
}

func TestAllGoBackWhenAServerIsLost(t *testing.T) {
	t.Parallel()
	j := startJob(t, 2, 2, unlogged(t))
	ws, x := j.join(), ramp("x", 300_001, 1)
	require.NoError(t, ws[0].Push(j.ctx, kv.Add, x))
	require.EqualValues(t, 1, j.checkpoint(ws[0].Client))
	require.NoError(t, ws[0].Push(j.ctx, kv.Add, x, ramp("later", 1, 1)))
	require.NoError(t, j.servers[1].Close())
	waiting, err := ws[0].StartPush(j.ctx, kv.Add, x)
	require.NoError(t, err)
	j.restart(1)

	for _, err := range []error{waiting.Wait(j.ctx), ws[1].Pull(j.ctx, blank(x))} {
		back, ok := errors.AsType[*kv.RollbackError](err)
		require.True(t, ok, "%v", err)
		assert.EqualValues(t, 1, back.Version)
		assert.ErrorContains(t, err, "went back to checkpoint 1")
	}
	for _, w := range ws {
		j.requireStored(w.Client, x)
		requireFailure(t, w.Pull(j.ctx, ramp("later", 1, 1)), kv.ErrUnknownKey)
	}
	j.requireMean(ws...)
}

func TestServersThatShutDownLoseNothing(t *testing.T) { eachDurability(t, shutDownLosesNothing) }

func shutDownLosesNothing(t *testing.T, cfg kv.Config) {
	j := startJob(t, 1, 2, cfg)
	c, ones := j.visit(), kv.Wrap("x", slices.Repeat([]int32{1}, 100_000))
	ctx, stop := context.WithCancel(j.ctx)
	var pushes int32
	var pusher sync.WaitGroup
	pusher.Go(func() {
		for ; ctx.Err() == nil && assert.NoError(t, c.Push(j.ctx, kv.Add, ones)); pushes++ { // The condition does the work.
		}
	})
	for _, rank := range []int{0, 1, 1, 0} {
		time.Sleep(20 * time.Millisecond)
		require.NoError(t, j.servers[rank].Shutdown(j.ctx))
		j.restart(rank)
	}
	require.NoError(t, errors.Join(j.servers[0].Shutdown(j.ctx), j.servers[1].Shutdown(j.ctx)))
	startRanks(j, 2, kv.StartServer)
	stop()
	pusher.Wait()
	require.Positive(t, pushes)
	j.requireStored(c, kv.Wrap("x", slices.Repeat([]int32{pushes}, 100_000)))
}

func TestWritesFailWhileAServerStaysAway(t *testing.T) { eachDurability(t, writesFailWhileAway) }

func writesFailWhileAway(t *testing.T, cfg kv.Config) {
	cfg.PeerTimeout = 2 * time.Second
	j := startJob(t, 1, 2, cfg)
	c, x := j.visit(), ramp("x", 300_001, 1)
	require.NoError(t, errors.Join(c.Push(j.ctx, kv.Add, x), j.servers[1].Shutdown(j.ctx)))
	for range 2 {
		requireFailure(t, c.Push(j.ctx, kv.Add, x), core.ErrPeerLeft, "server", "nothing was applied")
	}
	j.restart(1)
	j.requireStored(c, x)
}

func TestCheckpointsAtAnIntervalSkipWhatHasNotChanged(t *testing.T) {
	t.Parallel()
	cfg := durable(t)
	cfg.CheckpointInterval = 5 * time.Millisecond
	j := startJob(t, 1, 2, cfg)
	c := j.visit()
	require.NoError(t, c.Push(j.ctx, kv.Set, ramp("x", 3, 1)))
	require.Eventually(t, func() bool { return exists(cfg.Data + "/checkpoint-00000001/manifest.json") }, time.Minute, time.Millisecond)
	time.Sleep(50 * time.Millisecond)
	assert.EqualValues(t, 2, j.checkpoint(c))
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// failsToStart gives the error of the first of a job's servers to fail.
func failsToStart(t *testing.T, servers int, change func(rank int, cfg *kv.Config)) error {
	j := startScheduler(t, 1, servers, kv.Config{})
	ctx, cancel := context.WithCancelCause(j.ctx)
	defer cancel(nil)
	for _, err := range atOnce(servers, func(rank int) error {
		cfg := j.as(rank)
		change(rank, &cfg)
		s, err := kv.StartServer(ctx, cfg)
		if cancel(err); err == nil {
			closeAtEnd(t, s)
		}
		return err
	}) {
		require.Error(t, err)
	}
	return context.Cause(ctx)
}

func TestADamagedCheckpointIsNamedAndNotLoaded(t *testing.T) {
	t.Parallel()
	cfg := durable(t)
	j := startJob(t, 1, 2, cfg)
	c := j.visit()
	for range 2 {
		require.NoError(t, c.Push(j.ctx, kv.Add, ramp("x", 100_000, 1)))
		j.checkpoint(c)
	}
	j.shutDown()
	folder := cfg.Data + "/checkpoint-00000002"
	files, _ := filepath.Glob(folder + "/*")
	require.Len(t, files, 5)
	for _, path := range files {
		whole, err := os.ReadFile(path)
		require.NoError(t, err)
		older, err := os.ReadFile(strings.NewReplacer("00000002", "00000001", ".2.records", ".1.records").Replace(path))
		require.NoError(t, err)
		flipped := slices.Clone(whole)
		flipped[len(whole)-20] ^= 1
		for _, damaged := range [][]byte{flipped, whole[:len(whole)-1], {}, older, nil} {
			if require.NoError(t, os.Remove(path)); damaged != nil {
				require.NoError(t, os.WriteFile(path, damaged, 0o600))
			} else if strings.HasSuffix(path, "manifest.json") {
				continue
			}
			requireFailure(t, failsToStart(t, 2, func(_ int, own *kv.Config) { own.Data = cfg.Data }), kv.ErrCheckpoint, path)
		}
		require.NoError(t, os.WriteFile(path, whole, 0o600))
	}
	require.NoError(t, os.WriteFile(folder+"/manifest.json", []byte(`{"format":3}`), 0o600))
	requireFailure(t, failsToStart(t, 2, func(_ int, own *kv.Config) { own.Data = cfg.Data }), kv.ErrCheckpoint, "format 3")

	// The logs go on from the damaged one, so going back takes the user's word that they are given up too.
	require.NoError(t, os.Rename(folder, cfg.Data+"/damaged"))
	requireFailure(t, failsToStart(t, 2, func(_ int, own *kv.Config) { own.Data = cfg.Data }), kv.ErrCheckpoint, "does not reach back", "server-*.log")
	require.NoError(t, errors.Join(os.RemoveAll(cfg.Data+"/server-0-of-2.log"), os.RemoveAll(cfg.Data+"/server-1-of-2.log")))
	j = startJob(t, 1, 2, cfg)
	j.requireStored(j.visit(), ramp("x", 100_000, 1))
}

func TestServersWithFoldersOfTheirOwn(t *testing.T) {
	t.Parallel()
	folders := []string{t.TempDir(), t.TempDir()}
	start := func(order ...int) *job {
		j := startScheduler(t, 1, 2, kv.Config{})
		j.servers = startRanks(j, 2, func(ctx context.Context, cfg kv.Config) (*kv.Service, error) {
			cfg.Data, cfg.Rank = folders[order[*cfg.Rank]], nil
			return kv.StartServer(ctx, cfg)
		})
		return j
	}
	j, x := start(0, 1), ramp("x", 300_001, 1)
	require.NoError(t, j.visit().Push(j.ctx, kv.Set, x))
	j.shutDown()
	for _, order := range [][]int{{1, 0}, {0, 1}} {
		j = start(order...)
		j.requireStored(j.visit(), x)
		j.shutDown()
	}
	requireFailure(t, failsToStart(t, 1, func(_ int, cfg *kv.Config) { cfg.Data = folders[0] }), kv.ErrCheckpoint, "is missing", "the files of all")
	folders[1] = t.TempDir()
	requireFailure(t, failsToStart(t, 2, func(rank int, cfg *kv.Config) { cfg.Data = folders[rank] }), kv.ErrCheckpoint, "is missing")
}

func TestTwoServersCannotShareAShard(t *testing.T) {
	t.Parallel()
	cfg := durable(t)
	startJob(t, 1, 1, cfg)
	requireFailure(t, failsToStart(t, 1, func(_ int, own *kv.Config) { own.Data = cfg.Data }), kv.ErrCheckpoint, "in use by another server", fmt.Sprint(os.Getpid()))
	requireFailure(t, failsToStart(t, 2, func(rank int, own *kv.Config) { own.Data = []string{"", t.TempDir()}[rank] }), core.ErrRefused, "only one of", "--data")
	requireFailure(t, failsToStart(t, 2, func(rank int, own *kv.Config) { own.Data, own.Durability = t.TempDir(), kv.Durability(rank) }), core.ErrRefused, "--durability")
	j := startJob(t, 1, 1, kv.Config{})
	_, err := j.visit().Checkpoint(j.ctx)
	requireFailure(t, err, kv.ErrCheckpoint, "--data")
}
