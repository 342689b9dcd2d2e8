package kv_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/internal/storage/journal"
)

// crash ends every server with no checkpoint.
func (j *job) crash() {
	j.t.Helper()
	allSucceed(j.t, len(j.servers), func(rank int) error { return j.servers[rank].Close() })
}

func TestCloseLosesNothingWithADataFolder(t *testing.T) {
	t.Parallel()
	cfg, x := kv.Config{Token: "test", Data: t.TempDir()}, ramp("x", 300_001, 1)
	for life := range 3 {
		s, err := kv.Serve(t.Context(), cfg, 1)
		require.NoError(t, err)
		j := &job{t: t, ctx: t.Context(), cfg: kv.Config{Token: cfg.Token, Scheduler: s.Addr()}}
		c := j.visit()
		require.NoError(t, c.Push(j.ctx, kv.Add, x))
		j.requireStored(c, ramp("x", 300_001, float32(life+1)))
		require.NoError(t, errors.Join(c.Close(), s.Close()))
	}
}

func TestClientsSeeOnlyAPauseWhenAServerIsLost(t *testing.T) {
	t.Parallel()
	j := startJob(t, 1, 3, durable(t))
	ones := slices.Repeat([]int32{1}, 100_000)
	ctx, stop := context.WithCancel(j.ctx)
	var pushes [3]int32
	var pushers sync.WaitGroup
	for i := range pushes {
		c := j.visit()
		pushers.Go(func() {
			for ; ctx.Err() == nil && assert.NoError(t, c.Push(j.ctx, kv.Add, kv.Wrap("large", ones), kv.Wrap("small", ones[:1]))); pushes[i]++ {
				assert.NoError(t, c.Push(j.ctx, kv.Add, kv.Wrap("alone", ones[:1])))
			}
		})
	}
	c := j.visit()
	for turn := range 12 {
		require.NoError(t, c.Push(j.ctx, kv.Add, kv.Wrap("turns", ones)))
		if turn%4 == 3 {
			j.checkpoint(c)
		}
		require.NoError(t, j.servers[turn%3].Close())
		j.restart(turn % 3)
	}
	stop()
	pushers.Wait()
	total := pushes[0] + pushes[1] + pushes[2]
	requireAllSame(t, []kv.Tensor{
		kv.Wrap("alone", []int32{total}), kv.Wrap("large", slices.Repeat([]int32{total}, len(ones))),
		kv.Wrap("small", []int32{total}), kv.Wrap("turns", slices.Repeat([]int32{12}, len(ones))),
	}, j.tensors(c))
}

func TestAClientCanJoinWhileServersRestart(t *testing.T) {
	t.Parallel()
	j := startJob(t, 1, 2, durable(t))
	ctx, stop := context.WithCancel(j.ctx)
	var joining sync.WaitGroup
	joining.Go(func() {
		for ctx.Err() == nil {
			if c, err := kv.Visit(j.ctx, j.cfg); assert.NoError(t, err) {
				assert.NoError(t, errors.Join(c.Push(j.ctx, kv.Add, ramp("x", 3, 1)), c.Close()))
			}
		}
	})
	for turn := range 20 {
		time.Sleep(time.Duration(turn) * time.Millisecond)
		require.NoError(t, j.servers[turn%2].Shutdown(j.ctx))
		j.restart(turn % 2)
	}
	stop()
	joining.Wait()
}

func TestAServerThatIsStoppingDoesNotRefuseForGood(t *testing.T) {
	t.Parallel()
	j := startJob(t, 1, 2, durable(t))
	c := j.visit()
	for range 10 {
		require.NoError(t, c.Push(j.ctx, kv.Add, ramp("x", 1<<18, 1)))
		var stopping errgroup.Group
		stopping.Go(func() error { return j.servers[0].Shutdown(j.ctx) })
		var err error
		for err == nil {
			_, err = c.Checkpoint(j.ctx)
		}
		_, again := c.Checkpoint(j.ctx)
		require.NotErrorIs(t, errors.Join(err, again), core.ErrRefused, "a caller takes that to be lasting")
		require.NoError(t, stopping.Wait())
		j.restart(0)
	}
}

func TestAPullOfRowsGivesOnlyWhatTheLogHas(t *testing.T) {
	t.Parallel()
	const writers, writes = 8, 25
	cfg := durable(t)
	j, table := startJob(t, 1, 1, cfg), kv.Table{Key: "t", Width: 1}
	reader, writer := j.visit(), j.visit()
	var writing sync.WaitGroup
	defer writing.Wait()
	for id := range uint64(writers) {
		writing.Go(func() {
			for n := range uint64(writes) {
				assert.NoError(t, writer.PushRows(j.ctx, table, kv.Set, upTo(writers)[id:id+1], []float32{float32(1+id*writes+n) / 7919}))
			}
		})
	}
	for last := false; !last && !t.Failed(); {
		rows := j.rows(reader, table, upTo(writers)...)
		log, err := os.ReadFile(cfg.Data + "/server-0-of-1.log/00000001.log")
		require.NoError(t, err)
		last = true
		for id, value := range rows {
			require.True(t, value == 0 || bytes.Contains(log, kv.Wrap("", rows[id:id+1]).Data))
			last = last && value == float32((id+1)*writes)/7919
		}
	}
}

// loseLastCommit makes a log what it would be if the power had failed just before its last commit was synced.
func loseLastCommit(t *testing.T, dir string) {
	var records [][]byte
	last := -1
	require.NoError(t, journal.Replay(t.Context(), dir, 1, func(_ uint64, record []byte) error {
		if records = append(records, slices.Clone(record)); record[0] == '+' {
			last = len(records) - 1
		}
		return nil
	}))
	require.NoError(t, os.Remove(dir+"/00000001.log"))
	log, err := journal.Open(dir, func(_ journal.Position, err error) { assert.NoError(t, err) })
	require.NoError(t, err)
	for _, record := range records[:last] {
		log.Append(record, nil)
	}
	require.NoError(t, log.Close())
}

func TestACommitCountsIfAnyServerHasLoggedIt(t *testing.T) {
	t.Parallel()
	for _, servers := range []int{1, 3, 4} {
		for lost, pushes := range map[int]float32{1: 2, 2: 2, 3: 1} {
			cfg := durable(t)
			j := startJob(t, 1, 3, cfg)
			c, table := j.visit(), kv.Table{Key: "t", Width: 1}
			for range 2 {
				tx := c.Begin()
				require.NoError(t, errors.Join(tx.Push(j.ctx, kv.Add, ramp("x", 300_001, 1)), tx.PushRows(j.ctx, table, kv.Add, upTo(50), slices.Repeat([]float32{1}, 50)), tx.Commit(j.ctx)))
			}
			j.crash()
			for rank := range lost {
				loseLastCommit(t, fmt.Sprintf("%s/server-%d-of-3.log", cfg.Data, rank))
			}
			for range 2 {
				j = startJob(t, 1, servers, cfg)
				c = j.visit()
				j.requireStored(c, ramp("x", 300_001, pushes))
				require.Equal(t, slices.Repeat([]float32{pushes}, 50), j.rows(c, table, upTo(50)...))
				j.crash()
			}
		}
	}
}

func TestATornLogIsPassedOverAndADamagedOneIsNamed(t *testing.T) {
	t.Parallel()
	cfg := durable(t)
	j := startJob(t, 1, 1, cfg)
	c, path := j.visit(), cfg.Data+"/server-0-of-1.log/00000001.log"
	var lengths []int
	var whole []byte
	for range 3 {
		require.NoError(t, c.Push(j.ctx, kv.Add, ramp("x", 100, 1)))
		var err error
		whole, err = os.ReadFile(path)
		require.NoError(t, err)
		whole = bytes.TrimRight(whole, "\x00")
		lengths = append(lengths, len(whole))
	}
	j.crash()
	damaged := slices.Clone(whole)
	damaged[lengths[1]-100] ^= 1
	require.NoError(t, os.WriteFile(path, damaged, 0o600))
	requireFailure(t, failsToStart(t, 1, func(_ int, own *kv.Config) { own.Data = cfg.Data }), kv.ErrCheckpoint, path, "damaged")

	require.NoError(t, os.WriteFile(path, whole[:len(whole)-3], 0o600))
	j = startJob(t, 1, 1, cfg)
	j.requireStored(j.visit(), ramp("x", 100, 2))
}

func TestAServerThatHasLostItsLogDoesNotStart(t *testing.T) {
	t.Parallel()
	cfg := durable(t)
	j := startJob(t, 1, 2, cfg)
	require.NoError(t, j.visit().Push(j.ctx, kv.Add, ramp("x", 300_001, 1)))
	j.crash()
	require.NoError(t, os.RemoveAll(cfg.Data+"/server-1-of-2.log"))
	requireFailure(t, failsToStart(t, 2, func(_ int, own *kv.Config) { own.Data = cfg.Data }), kv.ErrCheckpoint, "server-1-of-2.log")
}

// randomWrite gives a call on one of a few keys, whose kind and shape change now and then. It may well be refused.
func randomWrite(random *rand.Rand) func(context.Context, *kv.Client) error {
	key, scale, mode := fmt.Sprint("k", random.IntN(5)), float32(random.IntN(5)), kv.PushMode(random.IntN(2))
	kind := int(key[1]-'0') + random.IntN(12)/11
	length := []int{3, 40_000, 600_000, 600_000, 1, 70}[kind]
	tensor, table := ramp(key, length, scale), kv.Table{Key: key, Width: length, Init: kv.Uniform, Scale: 1}
	if kind == 3 {
		tensor = halves(key, dtype.BFloat16, slices.Repeat([]uint16{0x3f00 + uint16(random.IntN(900))}, length)...)
	}
	if (kind == 2 || kind == 3) && random.IntN(4) == 0 {
		tensor = kv.Tensor{Info: tensor.Info, Data: tensor.Data[:kv.RangeAlign]}.Range(0)
	}
	ids := upTo(3000)[random.IntN(3000):]
	ids = ids[:random.IntN(len(ids)+1)]
	optimizer, choice := []kv.Optimizer{kv.Adam(0.5), kv.SGD(1)}[random.IntN(2)], random.IntN(10)
	return func(ctx context.Context, c *kv.Client) error {
		switch {
		case choice == 0:
			return c.Delete(ctx, key)
		case kind >= 4 && choice < 5:
			return c.StepRows(ctx, table, optimizer, ids, kv.Values[float32](ramp("", length*len(ids), scale)))
		case kind >= 4:
			return c.PushRows(ctx, table, mode, ids, kv.Values[float32](ramp("", length*len(ids), scale)))
		case kind != 3 && choice < 4:
			return c.Step(ctx, optimizer, tensor)
		}
		return c.Push(ctx, mode, tensor)
	}
}

// contents gives all that a client can see of the store.
func (j *job) contents(c *kv.Client) (all []kv.Tensor) {
	infos, err := c.List(j.ctx)
	require.NoError(j.t, err)
	for _, info := range infos {
		size, _ := info.Size()
		t := kv.Tensor{Info: info, Data: make([]byte, size)}
		if err = c.Pull(j.ctx, t); errors.Is(err, kv.ErrIncomplete) {
			t.Data = t.Data[:kv.RangeAlign]
			err = c.Pull(j.ctx, t.Range(0))
		}
		require.NoError(j.t, err)
		all = append(all, t)
	}
	tables, err := c.Tables(j.ctx)
	require.NoError(j.t, err)
	for _, t := range tables {
		all = append(all, kv.Wrap(fmt.Sprint(t.Table, t.Rows), j.rows(c, t.Table, upTo(3000)...)))
	}
	return all
}

// The reference is one server that never stops. Checkpoints are written while the writes go on.
func TestRandomWritesOutliveRestarts(t *testing.T) {
	t.Parallel()
	for seed := range uint64(seeds(t, 1)) {
		random, cfg := rand.New(rand.NewPCG(seed, 1)), durable(t)
		model := startJob(t, 1, 1, kv.Config{})
		reference, servers := model.visit(), 2
		for life := range 6 {
			j := startJob(t, 1, servers, cfg)
			c, saver := j.visit(), j.visit()
			requireAllSame(t, model.contents(reference), j.contents(c))
			var saving sync.WaitGroup
			for range 25 {
				if random.IntN(6) == 0 {
					saving.Go(func() { j.checkpoint(saver) })
				}
				want, got := reference.Begin(), c.Begin()
				for range 1 + random.IntN(3) {
					write := randomWrite(random)
					_, _ = write(j.ctx, want.Client), write(j.ctx, got.Client) // The commit tells.
				}
				refusal, err := want.Commit(j.ctx), got.Commit(j.ctx)
				require.Equal(t, refusal == nil, err == nil, "seed %d, life %d: %v, and %v", seed, life, refusal, err)
			}
			saving.Wait()
			requireAllSame(t, model.contents(reference), j.contents(c))
			if cfg.Durability == kv.DurabilityCheckpoint {
				j.shutDown()
			}
			j.crash()
			if random.IntN(3) == 0 {
				servers = 1 + random.IntN(5)
			}
			cfg.Durability = kv.Durability(random.IntN(5) / 4)
		}
	}
}

// seeds is how many a property test tries. SEEDS asks for more.
func seeds(t *testing.T, usual int) int {
	if text := os.Getenv("SEEDS"); text != "" {
		_, err := fmt.Sscan(text, &usual)
		require.NoError(t, err)
	}
	return usual
}
