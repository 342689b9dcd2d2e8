package kv_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
)

// model has a tensor of each length, and a scalar.
func model(scale float32) []kv.Tensor {
	tensors := []kv.Tensor{{Info: kv.Info{Key: "scalar", DType: dtype.Int8}, Data: []byte{byte(scale)}}}
	for _, length := range lengths {
		tensors = append(tensors, ramp(fmt.Sprint("w", length), length, scale))
	}
	return tensors
}

func blanks(like []kv.Tensor) (tensors []kv.Tensor) {
	for _, t := range like {
		tensors = append(tensors, blank(t))
	}
	return tensors
}

func (j *job) publish(c *kv.Client, tensors ...kv.Tensor) kv.Version {
	j.t.Helper()
	v, err := c.Publish(j.ctx, "m", kv.Publication{}, tensors...)
	require.NoError(j.t, err)
	return v
}

func (j *job) fetch(c *kv.Client, want kv.Want, tensors ...kv.Tensor) kv.Version {
	j.t.Helper()
	v, err := c.Fetch(j.ctx, "m", want, tensors...)
	require.NoError(j.t, err)
	return v
}

// status also gives the bytes that the servers store.
func (j *job) status() (status kv.JobStatus, stored int64) {
	status, err := kv.Status(j.ctx, j.cfg)
	require.NoError(j.t, err)
	for _, s := range status.Servers {
		require.NoError(j.t, s.Err)
		stored += s.Bytes
	}
	return status, stored
}

func (j *job) eventuallyStores(bytes int64) {
	j.t.Helper()
	require.Eventually(j.t, func() bool { _, stored := j.status(); return stored == bytes }, time.Minute, 5*time.Millisecond)
}

func (j *job) awaitWaiters(count int) {
	require.Eventually(j.t, func() bool {
		status, _ := j.status()
		return len(status.Names) == 1 && len(slices.DeleteFunc(status.Names[0].Behind, func(r kv.ReaderStatus) bool { return !r.Waiting })) == count
	}, time.Minute, 5*time.Millisecond)
}

func TestVersionsAreNumberedKeptAndDeleted(t *testing.T) {
	t.Parallel()
	j := startJob(t, 1, 3, kv.Config{})
	trainer, reader, got := j.visit(), j.visit(), blanks(model(0))
	_, err := reader.Fetch(j.ctx, "m", kv.Want{}, got...)
	requireFailure(t, err, kv.ErrUnknownKey, `unknown name "m"`, "not touched")

	var v kv.Version
	for step := 1; step <= 4; step++ {
		v, err = trainer.Publish(j.ctx, "m", kv.Publication{Metadata: map[string]string{"step": fmt.Sprint(step)}}, model(float32(step))...)
		require.NoError(t, err)
		require.EqualValues(t, step, v.Number)
	}
	fetched := j.fetch(reader, kv.Want{Version: 3}, got...)
	requireAllSame(t, model(3), got)
	assert.Equal(t, map[string]string{"step": "3"}, fetched.Metadata)
	assert.Equal(t, v.Bytes, fetched.Moved)

	status, stored := j.status()
	assert.Equal(t, 2*v.Bytes, stored)
	require.Len(t, status.Names, 1)
	assert.Equal(t, kv.NameStatus{Name: "m", Newest: 4, Kept: 2, Bytes: stored, Readers: 1, Behind: status.Names[0].Behind}, status.Names[0])
	assert.EqualValues(t, 3, status.Names[0].Behind[0].Version)
	keys, err := reader.List(j.ctx)
	require.NoError(t, err)
	assert.Empty(t, keys)

	for number, text := range map[uint64]string{2: "version 2 of \"m\" has gone: those that remain are 4, 3", 5: "has not been published: the versions are 4, 3"} {
		_, err = reader.Fetch(j.ctx, "m", kv.Want{Version: number}, got...)
		requireFailure(t, err, kv.ErrUnknownKey, text)
	}
	other := ramp("other", 5, 1)
	_, err = trainer.Publish(j.ctx, "m", kv.Publication{Keep: 3}, other)
	require.NoError(t, err)
	listed, err := reader.Versions(j.ctx)
	require.NoError(t, err)
	require.Len(t, listed, 3)
	assert.Equal(t, kv.Version{Name: "m", Number: 5, Bytes: 20, Time: listed[2].Time}, listed[2])

	require.NoError(t, trainer.Unpublish(j.ctx, "m"))
	require.ErrorIs(t, trainer.Unpublish(j.ctx, "m"), kv.ErrUnknownKey)
	j.eventuallyStores(0)
	assert.EqualValues(t, 6, j.publish(j.visit(), other).Number)
}

func TestAReaderWaitsForTheNextVersion(t *testing.T) {
	t.Parallel()
	j := startJob(t, 1, 2, kv.Config{})
	trainer, reader, got := j.visit(), j.visit(), ramp("w", 1000, 0)
	for step := range uint64(3) {
		allSucceed(t, 2, func(rank int) (err error) {
			if rank == 0 {
				_, err = reader.Fetch(j.ctx, "m", kv.Want{After: &step}, got)
				return err
			}
			j.awaitWaiters(1)
			_, err = trainer.Publish(j.ctx, "m", kv.Publication{}, ramp("w", 1000, float32(step+1)))
			return err
		})
		requireSame(t, ramp("w", 1000, float32(step+1)), got)
	}
	assert.EqualValues(t, 3, j.fetch(reader, kv.Want{After: new(uint64(1))}, got).Number)
	brief, cancel := context.WithTimeout(j.ctx, 20*time.Millisecond)
	defer cancel()
	_, err := reader.Fetch(brief, "m", kv.Want{After: new(uint64(3))}, got)
	requireFailure(t, err, context.DeadlineExceeded, `waiting for a version of "m" after 3`, "not touched")
	j.awaitWaiters(0)
}

func TestPublishersOfOneNameGetNumbersOfTheirOwn(t *testing.T) {
	t.Parallel()
	const publishers, each = 4, 10
	j := startJob(t, 1, 2, kv.Config{})
	clients, numbers := startRanks(j, publishers, kv.Visit), make([]uint64, publishers*each)
	allSucceed(t, publishers, func(rank int) error {
		for i := rank * each; i < (rank+1)*each; i++ {
			v, err := clients[rank].Publish(j.ctx, "m", kv.Publication{Keep: len(numbers)}, ramp("w", 40_000, float32(i)))
			if numbers[i] = v.Number; err != nil {
				return err
			}
		}
		return nil
	})
	for i, number := range numbers {
		got := ramp("w", 40_000, 0)
		j.fetch(clients[0], kv.Want{Version: number}, got)
		requireSame(t, ramp("w", 40_000, float32(i)), got)
	}
	j.eventuallyStores(j.publish(clients[0], ramp("w", 40_000, 0)).Bytes * 2)
}

func TestTiedTensorsMoveOnce(t *testing.T) {
	t.Parallel()
	j := startJob(t, 1, 2, kv.Config{})
	c, a := j.visit(), ramp("a", 300_000, 1)
	as := func(key string, t kv.Tensor) kv.Tensor { t.Key = key; return t }
	assert.EqualValues(t, len(a.Data), j.publish(c, a, as("b", a)).Moved)
	j.eventuallyStores(int64(len(a.Data)))

	apart := blanks([]kv.Tensor{a, as("b", a)})
	assert.EqualValues(t, len(a.Data), j.fetch(c, kv.Want{}, apart...).Moved)
	requireAllSame(t, []kv.Tensor{a, as("b", a)}, apart)
	r, err := c.OpenVersion(j.ctx, "m", kv.Want{})
	require.NoError(t, err)
	defer r.Close()
	made, err := r.ReadAll(j.ctx)
	require.NoError(t, err)
	requireAllSame(t, apart, made)
	assert.Same(t, &made[0].Data[0], &made[1].Data[0])

	tied := []kv.Tensor{blank(a), {}}
	tied[1] = as("b", tied[0])
	for _, published := range [][]kv.Tensor{{a}, {a, ramp("b", 300_000, 1)}} {
		clear(tied[0].Data)
		j.publish(c, published...)
		j.fetch(c, kv.Want{}, tied...)
		requireSame(t, a, tied[0])
	}
	j.publish(c, a, ramp("b", 300_000, 2))
	_, err = c.Fetch(j.ctx, "m", kv.Want{}, tied...)
	requireFailure(t, err, kv.ErrMismatch, `key "b" is tied to another in the destination`)
	require.ErrorIs(t, err, kv.ErrTouched)
}

func TestBadInputToVersionsChangesNothing(t *testing.T) {
	t.Parallel()
	j := startJob(t, 1, 2, kv.Config{PoolLimit: 16 << 20})
	c, a, b := j.visit(), ramp("a", 8, 1), ramp("b", 8, 2)
	j.publish(c, a, b)
	part := func(from, to int64) kv.Tensor { return ramp("a", int(to-from), 1).Slice([]int64{8}, []int64{from}) }
	for text, bad := range map[string]struct {
		kind    error
		name    string
		how     kv.Publication
		tensors []kv.Tensor
	}{
		"[0:5] and [4:8], which overlap":       {core.ErrInvalid, "m", kv.Publication{}, []kv.Tensor{part(0, 5), part(4, 8)}},
		`"a" has the slices [0:8] and [0:8]`:   {core.ErrInvalid, "m", kv.Publication{}, []kv.Tensor{a, a}},
		"leave a gap of 1 elements":            {core.ErrInvalid, "m", kv.Publication{}, []kv.Tensor{part(0, 3), part(4, 8)}},
		"no slice of the shape [5]":            {core.ErrInvalid, "m", kv.Publication{}, []kv.Tensor{part(4, 9)}},
		"both as float32[8] and as float32[4]": {kv.ErrMismatch, "m", kv.Publication{}, []kv.Tensor{part(0, 4), ramp("a", 4, 1)}},
		"its 40 MiB do not fit":                {core.ErrPoolLimit, "m", kv.Publication{}, []kv.Tensor{ramp("a", 10<<20, 1)}},
		"cannot be a name":                     {core.ErrInvalid, "", kv.Publication{}, nil},
		"versions can be kept":                 {core.ErrInvalid, "m", kv.Publication{Keep: -1}, nil},
		"need a tag":                           {core.ErrInvalid, "m", kv.Publication{Ranks: 2}, nil},
	} {
		_, err := c.Publish(j.ctx, bad.name, bad.how, bad.tensors...)
		requireFailure(t, err, bad.kind, text)
	}
	require.ErrorContains(t, c.Push(j.ctx, kv.Set, part(0, 8)), "is a slice")

	x, y, both := blank(a), blank(b), make([]float32, 12)
	for text, bad := range map[string][]kv.Tensor{
		`lacks its key "b"`: {x},
		`has no key "c"`:    {x, y, ramp("c", 1, 0)},
		`"b" is float32[8] there, and float32[2, 4] in the d`: {x, kv.Wrap("b", both[:8], 2, 4)},
		`"b" is float32[8] there, and int32[8] in the d`:      {x, kv.Wrap("b", make([]int32, 8))},
		"share some of their memory":                          {kv.Wrap("a", both[:8]), kv.Wrap("b", both[4:])},
	} {
		_, err := c.Fetch(j.ctx, "m", kv.Want{}, bad...)
		require.ErrorContains(t, err, text)
		require.NotErrorIs(t, err, kv.ErrTouched)
	}
	requireSame(t, blank(a), x)
	assert.EqualValues(t, 1, j.fetch(c, kv.Want{Subset: true}, x).Number)
	requireSame(t, a, x)
	j.eventuallyStores(64)
}

// A grid is a tensor of 16-bit values, in which each is a function of its place and of a step.
type grid struct{ whole []int64 }

func (g grid) slice(start, shape []int64, step int) kv.Tensor {
	size, _ := dtype.BFloat16.Size(shape)
	t := kv.Tensor{Info: kv.Info{Key: "w", DType: dtype.BFloat16, Shape: shape}, Data: make([]byte, size)}
	for i := range size / 2 {
		place, stride, rest := int64(0), int64(1), i
		for dim, length := range slices.Backward(shape) {
			place, stride, rest = place+(start[dim]+rest%length)*stride, stride*g.whole[dim], rest/length
		}
		value := uint64(place+1) * 0x9E3779B97F4A7C15 >> 32
		if value%50 == 0 { // So 2% change in each step.
			value += uint64(step)
		}
		t.Data[2*i], t.Data[2*i+1] = byte(value), byte(value>>8)
	}
	return t.Slice(g.whole, start)
}

// cut divides a slice at random.
func cut(random *rand.Rand, start, shape []int64, times int) (parts [][2][]int64) {
	if times == 0 {
		return [][2][]int64{{start, shape}}
	}
	dim := random.IntN(len(shape))
	first, second, from := slices.Clone(shape), slices.Clone(shape), slices.Clone(start)
	first[dim] = random.Int64N(shape[dim] + 1)
	second[dim], from[dim] = shape[dim]-first[dim], start[dim]+first[dim]
	return append(cut(random, start, first, times-1), cut(random, from, second, times-1)...)
}

func TestAnySlicesOfAnyShardsAreRightAndOnlyTheyMove(t *testing.T) {
	t.Parallel()
	random := rand.New(rand.NewPCG(1, 0))
	for servers := 1; servers <= 3; servers++ {
		j := startJob(t, 1, servers, kv.Config{})
		ranks, reader := startRanks(j, 3, kv.Visit), j.visit()
		for _, whole := range [][]int64{{7}, {300, 701}, {5, 9, 4001}, {3, 2, 50, 3}} {
			g, origin := grid{whole}, make([]int64, len(whole))
			shards, wanted := cut(random, origin, whole, 3), cut(random, origin, whole, 2)[1:]
			var got []kv.Tensor
			var size int64
			for _, w := range wanted {
				got = append(got, g.slice(w[0], w[1], 0))
				size += int64(len(got[len(got)-1].Data))
				clear(got[len(got)-1].Data)
			}
			for step := range 2 {
				allSucceed(t, len(ranks), func(rank int) error {
					var own []kv.Tensor
					for i := rank; i < len(shards); i += len(ranks) {
						own = append(own, g.slice(shards[i][0], shards[i][1], step))
					}
					_, err := ranks[rank].Publish(j.ctx, "m", kv.Publication{Rank: rank, Ranks: len(ranks), Tag: fmt.Sprint(step)}, own...)
					return err
				})
				moved := j.fetch(reader, kv.Want{}, got...).Moved
				for i, w := range wanted {
					requireSame(t, g.slice(w[0], w[1], step), got[i])
				}
				if step == 0 {
					assert.Equal(t, size, moved)
				} else if size > 10_000 {
					assert.Less(t, moved, size/20)
				}
			}
		}
	}
}

func TestADifferenceIsCheckedAndSkippedWhereItIsLarge(t *testing.T) {
	t.Parallel()
	j := startJob(t, 1, 2, kv.Config{})
	c, g := j.visit(), grid{[]int64{4 << 20}}
	at := func(step int) kv.Tensor { return g.slice([]int64{0}, g.whole, step) }
	got, size := at(0), int64(8<<20)
	j.publish(c, got)
	next := at(1)
	j.publish(c, next)
	got.Data[5000] ^= 1
	assert.InDelta(t, size*3/100+512<<10, j.fetch(c, kv.Want{}, got).Moved, float64(size/200), "the difference, and one part again")
	requireSame(t, next, got)
	assert.Less(t, j.fetch(c, kv.Want{}, got).Moved, size/20)

	next.Data = bytes.Repeat([]byte{1, 2}, int(size/2))
	j.publish(c, next)
	assert.Equal(t, size, j.fetch(c, kv.Want{}, got).Moved)
	requireSame(t, next, got)
}

func TestDifferencesResumeAfterTensorsThatHaveChangedWholly(t *testing.T) {
	t.Parallel()
	j := startJob(t, 1, 1, kv.Config{})
	c, got, next := j.visit(), []kv.Tensor{}, []kv.Tensor{}
	for i := range 200 {
		key := fmt.Sprintf("%03d", i)
		got, next = append(got, ramp(key, 128<<10, 1.1)), append(next, ramp(key, 128<<10, float32(1.1)+float32(1-min(i/50, 1))/7))
	}
	j.publish(c, got...)
	j.publish(c, next...)
	moved := j.fetch(c, kv.Want{}, got...).Moved / (512 << 10)
	assert.True(t, moved >= 50 && moved < 80, moved)
	for i := range got {
		requireSame(t, next[i], got[i])
	}
}

func TestAVersionThatIsBeingReadStaysUntilAPublisherNeedsItsMemory(t *testing.T) {
	t.Parallel()
	j := startJob(t, 1, 2, kv.Config{PoolLimit: 32 << 20, PeerTimeout: time.Hour})
	trainer, reader := j.visit(), j.visit()
	for _, length := range []int{1 << 18, 1 << 20} {
		four := func(scale float32) []kv.Tensor {
			return []kv.Tensor{ramp("a", length, scale), ramp("b", length, scale), ramp("c", length, scale), ramp("d", length, scale)}
		}
		j.publish(trainer, four(1)...)
		r, err := reader.OpenVersion(j.ctx, "m", kv.Want{})
		require.NoError(t, err)
		for range 4 {
			j.publish(trainer, four(2)...)
		}
		got := four(0)
		if err = r.Read(j.ctx, got...); length == 1<<18 {
			require.NoError(t, err)
			requireAllSame(t, four(1), got)
		} else {
			requireFailure(t, err, kv.ErrUnknownKey, "version 6 of \"m\" has gone: those that remain are 10, 9", "not touched")
		}
		r.Close()
	}
}

func TestRanksPublishWhollyOrNotAtAll(t *testing.T) {
	t.Parallel()
	j := startJob(t, 1, 2, kv.Config{})
	ranks, g := startRanks(j, 3, kv.Visit), grid{[]int64{3, 100_000}}
	row := func(rank int) kv.Tensor { return g.slice([]int64{int64(rank), 0}, []int64{1, 100_000}, 0) }
	errBroken := errors.New("the disk broke")
	for text, third := range map[string]func(kv.Publication) error{
		"which overlap": func(how kv.Publication) error {
			_, err := ranks[2].Publish(j.ctx, "m", how, row(1), row(2))
			return err
		},
		"leave a gap": func(how kv.Publication) error { _, err := ranks[2].Publish(j.ctx, "m", how); return err },
		"no slice":    func(how kv.Publication) error { _, err := ranks[2].Publish(j.ctx, "m", how, row(3)); return err },
		`both "1" and "2" as the metadata "step"`: func(how kv.Publication) error {
			how.Metadata = map[string]string{"step": "2"}
			_, err := ranks[2].Publish(j.ctx, "m", how, row(2))
			return err
		},
		"waiting for rank 2": func(kv.Publication) error { return errors.New("waiting for rank 2") },
		"rank 2 gave up: the disk broke": func(how kv.Publication) error {
			how.Stream = func(context.Context, func(context.Context, ...kv.Tensor) (kv.Handle, error)) error { return errBroken }
			_, err := ranks[2].Publish(j.ctx, "m", how, row(2))
			return err
		},
		"rank 2 has gone": func(how kv.Publication) error {
			c, err := kv.Visit(j.ctx, j.cfg)
			how.Stream = func(context.Context, func(context.Context, ...kv.Tensor) (kv.Handle, error)) error {
				j.eventuallyStores(200_000)
				return errors.Join(c.Close(), errors.New("rank 2 has gone"))
			}
			if err == nil {
				_, err = c.Publish(j.ctx, "m", how, row(2))
			}
			return err
		},
	} {
		for _, err := range atOnce(3, func(rank int) error {
			how := kv.Publication{Rank: rank, Ranks: 3, Tag: text, Metadata: map[string]string{"step": "1"}}
			if text == "waiting for rank 2" {
				how.JoinTimeout = 200 * time.Millisecond
			}
			if rank == 2 {
				return third(how)
			}
			_, err := ranks[rank].Publish(j.ctx, "m", how, row(rank))
			return err
		}) {
			require.ErrorContains(t, err, text)
			require.NotErrorIs(t, err, kv.ErrPartial)
		}
		j.eventuallyStores(0)
	}
	versions, err := ranks[0].Versions(j.ctx)
	require.NoError(t, err)
	assert.Empty(t, versions)
}

// sent is what the servers' links have carried to clients, and from them.
func (j *job) sent() (bytes int64) {
	for _, s := range j.servers {
		bytes += s.Stats().Transport.Streamed
	}
	return bytes
}

func TestReadersShareWhatTheServersSend(t *testing.T) {
	t.Parallel()
	const readers = 6
	j := startJob(t, 1, 2, kv.Config{PeerTimeout: 5 * time.Minute})
	trainer, clients, g := j.visit(), startRanks(j, readers, kv.Visit), grid{[]int64{2 << 20}}
	var got [readers]kv.Tensor
	for i := range got {
		got[i] = kv.Tensor{Info: kv.Info{Key: "w", DType: dtype.BFloat16, Shape: g.whole}, Data: make([]byte, 4<<20)}
	}
	for step := range uint64(2) {
		want, before := g.slice([]int64{0}, g.whole, int(step)), j.sent()
		var moved [readers]int64
		allSucceed(t, readers, func(i int) error {
			if i == 0 { // It comes late.
				j.awaitWaiters(readers - 1)
				j.publish(trainer, want)
				time.Sleep(100 * time.Millisecond)
			}
			v, err := clients[i].Fetch(j.ctx, "m", kv.Want{After: &step}, got[i])
			moved[i] = v.Moved
			return err
		})
		for i := range got {
			requireSame(t, want, got[i])
		}
		assert.Equal(t, moved[0], j.sent()-before-4<<20)
		assert.Equal(t, step == 1, moved[0] < 200<<10)
	}
}

func TestVersionsOutliveACrashAndAnotherNumberOfServers(t *testing.T) {
	t.Parallel()
	cfg, g := durable(t), grid{[]int64{1 << 20}}
	at := func(step int) kv.Tensor { return g.slice([]int64{0}, g.whole, step) }
	got := at(0)
	for life, servers := range []int{2, 3, 3, 1} {
		j := startJob(t, 1, servers, cfg)
		c := j.visit()
		if life > 0 {
			v := j.fetch(c, kv.Want{}, got)
			requireSame(t, at(2*life), got)
			assert.EqualValues(t, 2*life, v.Number)
			assert.Less(t, v.Moved, v.Bytes/20, "the versions still lie side by side")
		}
		got = at(2*life + 1)
		j.publish(c, got)
		j.checkpoint(c)
		j.eventuallyStores(2 * j.publish(c, at(2*life+2)).Bytes)
		j.crash()
	}
}

func TestAServerRemovesTheSharesOfADraftWhenItStarts(t *testing.T) {
	t.Parallel()
	j := startJob(t, 1, 2, durable(t))
	ranks, g := startRanks(j, 2, kv.Visit), grid{[]int64{2, 100_000}}
	for _, err := range atOnce(2, func(rank int) error {
		how := kv.Publication{Rank: rank, Ranks: 2, Tag: "1"}
		if rank == 0 {
			how.Stream = func(context.Context, func(context.Context, ...kv.Tensor) (kv.Handle, error)) error {
				j.eventuallyStores(200_000)
				j.crash()
				return errors.Join(ranks[0].Close(), ranks[1].Close(), errors.New("the power failed"))
			}
		}
		_, err := ranks[rank].Publish(j.ctx, "m", how, g.slice([]int64{int64(rank), 0}, []int64{1, 100_000}, 0))
		return err
	}) {
		require.Error(t, err)
	}
	j.servers = startRanks(j, 2, kv.StartServer)
	j.eventuallyStores(0)
}

func TestALostVersionTouchesNoReaderAndItsNumberIsNotGivenAgain(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ servers, replaced int }{{1, 0}, {2, 0}, {2, 1}} {
		j := startJob(t, 1, c.servers, kv.Config{})
		reader, got := j.visit(), ramp("w", 1<<20, 0)
		j.publish(j.visit(), ramp("w", 1<<20, 1))
		j.fetch(reader, kv.Want{}, got)
		require.NoError(t, j.servers[c.replaced].Close())
		j.restart(c.replaced)
		trainer := j.visit()
		_, err := trainer.Fetch(j.ctx, "m", kv.Want{}, got)
		require.True(t, errors.Is(err, kv.ErrLost) || c.servers == 1 && errors.Is(err, kv.ErrUnknownKey), err)
		require.NotErrorIs(t, err, kv.ErrTouched)
		allSucceed(t, 2, func(rank int) (err error) {
			if rank == 0 {
				j.awaitWaiters(1)
				assert.EqualValues(t, 2, j.publish(trainer, ramp("w", 1<<20, 2)).Number)
				return nil
			}
			for err = core.ErrPeerLost; errors.Is(err, core.ErrPeerLost) || errors.Is(err, core.ErrPeerLeft); {
				_, err = reader.Fetch(j.ctx, "m", kv.Want{After: new(uint64(1))}, got)
			}
			return err
		})
		requireSame(t, ramp("w", 1<<20, 2), got)
		j.publish(trainer, got)
		j.eventuallyStores(2 * j.publish(trainer, got).Bytes)
	}
}
