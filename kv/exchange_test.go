package kv_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
)

// startExchanges makes a job whose pools must be left empty.
func startExchanges(t *testing.T, workers, servers int, cfg kv.Config) (*job, []*kv.Worker, []*kv.Responder) {
	cfg.DebugPool = true
	j := startScheduler(t, workers, servers, cfg)
	responders := startRanks(j, servers, kv.StartResponder)
	return j, j.join(), responders
}

func (j *job) begin(w *kv.Worker, send, receive []kv.Tensor) kv.Handle {
	j.t.Helper()
	h, err := w.StartExchange(j.ctx, kv.Exchange{Send: send, Receive: receive})
	require.NoError(j.t, err)
	return h
}

func (j *job) batch(r *kv.Responder) []kv.Request {
	j.t.Helper()
	batch, err := r.NextBatch(j.ctx, nil)
	require.NoError(j.t, err)
	return batch
}

func (j *job) moment() context.Context {
	ctx, cancel := context.WithTimeout(j.ctx, 50*time.Millisecond)
	j.t.Cleanup(cancel)
	return ctx
}

func TestMicroBatchesInFlight(t *testing.T) {
	t.Parallel()
	const workers, servers = 3, 2
	j, ws, rs := startExchanges(t, workers, servers, kv.Config{})
	scale := func(worker, batch int) float32 { return float32(1 + worker + workers*batch) }
	var handles []kv.Handle
	var results [][]kv.Tensor
	for _, rank := range []int{2, 0, 1} {
		for batch, length := range lengths {
			send := []kv.Tensor{ramp("x", length, scale(rank, batch)), kv.Wrap("count", []int32{int32(batch)})}
			results = append(results, []kv.Tensor{blank(send[0]), blank(send[0])})
			handles = append(handles, j.begin(ws[rank], send, results[len(results)-1]))
		}
	}
	random := rand.New(rand.NewPCG(1, 2))
	for server, r := range rs {
		var replies []func()
		for batch, length := range lengths {
			for rank, q := range j.batch(r) {
				require.Equal(t, rank, q.Worker)
				require.Equal(t, []kv.Info{{Key: "x", DType: dtype.Float32, Shape: []int64{int64(length)}}}, q.Wanted)
				require.Equal(t, []int32{int32(batch)}, kv.Values[int32](q.Tensors[1]))
				requireSame(t, ramp("x", length, scale(rank, batch)), q.Tensors[0])
				replies = append(replies, func() {
					require.NoError(t, q.Respond(j.ctx, ramp("", length, scale(rank, batch)*float32(server+2))))
				})
			}
		}
		for _, i := range random.Perm(len(replies)) {
			replies[i]()
		}
	}
	for i, h := range handles {
		require.NoError(t, h.Wait(j.ctx))
		rank, batch := []int{2, 0, 1}[i/len(lengths)], i%len(lengths)
		for server, got := range results[i] {
			requireSame(t, ramp("x", lengths[batch], scale(rank, batch)*float32(server+2)), got)
		}
	}
}

// More than the bits of any integer.
func TestExchangeOfManyWorkers(t *testing.T) {
	t.Parallel()
	const workers = 70
	j, ws, rs := startExchanges(t, workers, 1, kv.Config{})
	allSucceed(t, workers+1, func(rank int) (err error) {
		if rank == workers {
			batch, err := rs[0].NextBatch(j.ctx, nil)
			for i, q := range batch {
				err = errors.Join(err, q.Respond(j.ctx, kv.Wrap("", []int32{kv.Values[int32](q.Tensors[0])[0] + int32(i)})))
			}
			return err
		}
		value := []int32{int32(rank)}
		err = ws[rank].Exchange(j.ctx, kv.Exchange{Send: one(kv.Wrap("x", value)), Receive: one(kv.Wrap("y", value))})
		assert.EqualValues(t, 2*rank, value[0])
		return err
	})
}

func TestTraceIsInOrderOnTheMonotonicClock(t *testing.T) {
	t.Parallel()
	j, ws, rs := startExchanges(t, 1, 2, kv.Config{})
	now := func() time.Duration {
		var ts unix.Timespec
		require.NoError(t, unix.ClockGettime(unix.CLOCK_MONOTONIC, &ts))
		return time.Duration(ts.Nano())
	}
	x, traces, before := ramp("x", 20_000, 1), make([]kv.Trace, 2), now()
	h, err := ws[0].StartExchange(j.ctx, kv.Exchange{Send: one(x), Receive: []kv.Tensor{blank(x), blank(x)}, Traces: traces})
	require.NoError(t, err)
	for _, r := range rs {
		q := j.batch(r)[0]
		require.NoError(t, q.Respond(j.ctx, q.Tensors...))
	}
	require.NoError(t, h.Wait(j.ctx))
	for _, tr := range traces {
		assert.IsNonDecreasing(t, []time.Duration{before, tr.Started, tr.Sent, tr.Arrived, tr.Landed, tr.Responded, tr.Replied, tr.Received, tr.Finished, now()})
	}
	assert.Less(t, traces[0].Replied, traces[1].Responded)
}

func TestEachSizeOfAKeyKeepsItsFixedAddress(t *testing.T) {
	t.Parallel()
	j, ws, rs := startExchanges(t, 1, 1, kv.Config{})
	rs[0].FixAddresses()
	lengths, out := []int{20_000, 3, 20_001, 20_000, 0, 40_000, 20_001}, one(ramp("y", 1, 0))
	var handles []kv.Handle
	for i, length := range lengths {
		handles = append(handles, j.begin(ws[0], one(ramp("x", length, float32(i+1))), out))
	}
	var kept []kv.Tensor
	for i, length := range lengths {
		q := j.batch(rs[0])[0]
		tensor, err := q.Keep(0)
		require.NoError(t, err)
		requireSame(t, ramp("x", length, float32(i+1)), tensor)
		kept = append(kept, tensor)
		require.NoError(t, errors.Join(q.Respond(j.ctx, ramp("", 1, 1)), handles[i].Wait(j.ctx)))
	}
	for i, first := range map[int]int{1: 0, 3: 0, 5: 2, 6: 2} {
		assert.Same(t, &kept[first].Data[0], &kept[i].Data[0])
	}
	for _, tensor := range kept {
		require.NoError(t, tensor.Free())
	}
}

func TestNamedMemoryTakesOneRequestAtATime(t *testing.T) {
	t.Parallel()
	j, ws, rs := startExchanges(t, 1, 1, kv.Config{})
	w, r, named := ws[0], rs[0], make([]float32, 20_000)
	require.NoError(t, r.ReceiveInto(0, "x", kv.Wrap("", named).Data))
	requireFailure(t, r.ReceiveInto(1, "x", nil), core.ErrInvalid, "no worker 1")
	out := one(ramp("y", 1, 0))
	handles := []kv.Handle{j.begin(w, one(ramp("x", 20_000, 1)), out), j.begin(w, one(ramp("x", 3, 2)), out), j.begin(w, one(ramp("x", 20_001, 3)), out)}

	q := j.batch(r)[0]
	_, err := r.NextBatch(j.moment(), nil)
	requireFailure(t, err, context.DeadlineExceeded, "a response to worker 0")
	requireFailure(t, r.ReceiveInto(0, "x", nil), core.ErrInvalid, "is using")
	requireSame(t, ramp("x", 20_000, 1), kv.Wrap("", named))
	require.NoError(t, errors.Join(q.Respond(j.ctx, ramp("", 1, 1)), handles[0].Wait(j.ctx)))

	q = j.batch(r)[0]
	assert.Equal(t, []float32{2, 4, 6, 4}, named[:4])
	assert.Same(t, &named[0], &kv.Values[float32](q.Tensors[0])[0])
	require.NoError(t, errors.Join(q.Respond(j.ctx, ramp("", 1, 1)), handles[1].Wait(j.ctx)))

	requireFailure(t, j.batch(r)[0].Err, kv.ErrMismatch, "80004 bytes", "named 80000")
	requireFailure(t, handles[2].Wait(j.ctx), kv.ErrMismatch, "80004 bytes")
}

func TestRepliesAreChecked(t *testing.T) {
	t.Parallel()
	j, ws, rs := startExchanges(t, 1, 1, kv.Config{})
	for _, length := range []int{4, 20_000} {
		out := ramp("y", length, 1)
		h := j.begin(ws[0], nil, one(out))
		q := j.batch(rs[0])[0]
		requireFailure(t, q.Respond(j.ctx), kv.ErrMismatch, "waits for 1 tensors")
		requireFailure(t, q.Respond(j.ctx, ramp("", 3, 1)), kv.ErrMismatch, `key "y"`, "float32[3]")
		requireFailure(t, q.Respond(j.ctx, kv.Wrap("", make([]int32, length))), kv.ErrMismatch, "int32")
		require.NoError(t, q.Refuse(errors.New("no such layer")))
		requireFailure(t, h.Wait(j.ctx), core.ErrRefused, "server 0", "no such layer")

		h, err := ws[0].StartExchange(j.ctx, kv.Exchange{Receive: one(out), Loose: true})
		require.NoError(t, err)
		next := j.batch(rs[0])[0]
		requireFailure(t, q.Respond(j.ctx, out), core.ErrInvalid, "already been answered")
		requireFailure(t, next.Respond(j.ctx, ramp("", length+1, 1)), kv.ErrMismatch)
		require.NoError(t, errors.Join(next.Respond(j.ctx, kv.Wrap("", []int32{0, 0})), h.Wait(j.ctx)))
		assert.Equal(t, []float32{0, 0, 3, 4}, kv.Values[float32](out)[:4])
	}
}

func TestExchangesThatCannotStart(t *testing.T) {
	t.Parallel()
	j := startJob(t, 1, 2, kv.Config{})
	w, x := j.join()[0], ramp("x", 1<<18, 1)
	for text, e := range map[string]kv.Exchange{
		"needs a tensor": {}, "among 2 servers": {Receive: one(x)}, "room for 1 traces": {Send: one(x), Traces: make([]kv.Trace, 1)},
		"no ranges": {Send: one(x.Range(0))}, "the limit is 1024": {Send: make([]kv.Tensor, 1025)}, "runs no code": {Send: one(x)},
	} {
		require.ErrorContains(t, w.Exchange(j.ctx, e), text)
	}
	require.NoError(t, w.Push(j.ctx, kv.Set, x))
}

func TestCancelledExchangeKeepsItsPlace(t *testing.T) {
	t.Parallel()
	j, ws, rs := startExchanges(t, 2, 1, kv.Config{})
	tensors := func(scale float32) []kv.Tensor { return one(ramp("x", 300_001, scale)) }
	require.ErrorIs(t, j.begin(ws[0], tensors(1), tensors(0)).Wait(j.moment()), context.DeadlineExceeded)
	require.NoError(t, ws[0].Push(j.ctx, kv.Set, ramp("the cancellation is seen", 1, 1)))
	handles := []kv.Handle{j.begin(ws[1], tensors(2), tensors(0)), j.begin(ws[0], tensors(3), tensors(0)), j.begin(ws[1], tensors(4), tensors(0))}

	first, second := j.batch(rs[0]), j.batch(rs[0])
	requireFailure(t, first[0].Err, kv.ErrAbandoned, "worker 0 gave up the exchange")
	require.NoError(t, errors.Join(first[1].Respond(j.ctx, first[1].Tensors...), handles[0].Wait(j.ctx)))

	// What the server's code has in hand stays its own when the worker gives up.
	require.ErrorIs(t, handles[1].Wait(j.moment()), context.DeadlineExceeded)
	require.NoError(t, ws[0].Push(j.ctx, kv.Set, ramp("the cancellation is seen", 1, 1)))
	requireSame(t, tensors(3)[0], second[0].Tensors[0])
	requireFailure(t, second[0].Respond(j.ctx, second[0].Tensors...), kv.ErrAbandoned)
	kept, err := second[1].Keep(0)
	require.NoError(t, errors.Join(err, second[1].Respond(j.ctx, kept), handles[2].Wait(j.ctx)))
	assert.Positive(t, rs[0].Stats().Pool.Extents.InUse)
	requireSame(t, tensors(4)[0], kept)
	require.NoError(t, kept.Free())
}

func TestWorkerThatLeavesEndsTheBatches(t *testing.T) {
	t.Parallel()
	j, ws, rs := startExchanges(t, 2, 1, kv.Config{})
	x := ramp("x", 20_000, 1)
	require.NoError(t, errors.Join(ws[0].Exchange(j.ctx, kv.Exchange{Send: one(x)}), ws[0].Close()))
	handles := []kv.Handle{j.begin(ws[1], one(x), one(blank(x))), j.begin(ws[1], one(x), one(blank(x)))}

	batch := j.batch(rs[0])
	requireSame(t, x, batch[0].Tensors[0])
	require.NoError(t, errors.Join(batch[0].Respond(j.ctx), batch[1].Respond(j.ctx, x), handles[0].Wait(j.ctx)))
	_, err := rs[0].NextBatch(j.ctx, nil)
	requireFailure(t, err, core.ErrPeerLeft, "worker 0")
	requireFailure(t, handles[1].Wait(j.ctx), core.ErrPeerLeft, "cannot be completed")
	requireFailure(t, ws[1].Exchange(j.ctx, kv.Exchange{Send: one(x)}), core.ErrPeerLeft)
	require.NoError(t, ws[1].Close())

	// The next set is served, and closing fails what it still waits for.
	ws = j.join()
	for i, w := range ws {
		handles[i] = j.begin(w, one(x), one(blank(x)))
	}
	batch = j.batch(rs[0])
	require.NoError(t, errors.Join(batch[0].Refuse(nil), batch[1].Refuse(nil)))
	h := j.begin(ws[0], one(x), one(blank(x)))
	require.False(t, h.Await(j.moment()))
	require.NoError(t, rs[0].Close())
	requireFailure(t, h.Wait(j.ctx), core.ErrPeerLeft, "server 0")
	_, err = rs[0].NextBatch(j.ctx, nil)
	requireFailure(t, err, core.ErrClosed)
}

func TestSmallPoolHoldsRequestsBack(t *testing.T) {
	t.Parallel()
	const length, count = 1 << 18, 24
	j, ws, rs := startExchanges(t, 2, 1, kv.Config{PoolLimit: 8 << 20})
	var handles []kv.Handle
	for _, w := range ws {
		for i := range count {
			handles = append(handles, j.begin(w, one(ramp("x", length, float32(i))), nil))
		}
	}
	for i := range count {
		for _, q := range j.batch(rs[0]) {
			require.NoError(t, q.Err)
			requireSame(t, ramp("x", length, float32(i)), q.Tensors[0])
			require.NoError(t, q.Respond(j.ctx))
		}
	}
	for _, h := range handles {
		require.NoError(t, h.Wait(j.ctx))
	}
	requireFailure(t, ws[0].Exchange(j.ctx, kv.Exchange{Send: one(ramp("x", 3<<20, 1))}), core.ErrPoolLimit, "server 0 has no room")
}

func TestGroupsWorkApartAndShareBarriers(t *testing.T) {
	t.Parallel()
	const workers, groups = 2, 3
	j := startScheduler(t, workers, 1, kv.Config{Groups: groups})
	rs, ws := startRanks(j, groups, kv.StartResponder), startRanks(j, workers*groups, kv.Join)
	require.NoError(t, j.scheduler.AwaitStart(j.ctx))
	for rank, w := range ws {
		require.Equal(t, [3]int{rank / groups, workers, 1}, [3]int{w.Rank(), w.Workers(), w.Servers()})
		require.NoError(t, w.Exchange(j.ctx, kv.Exchange{Send: one(ramp(fmt.Sprint(rank), 1, 1))}))
	}
	for group, r := range rs {
		for node, q := range j.batch(r) {
			assert.Equal(t, fmt.Sprint(groups*node+group), q.Tensors[0].Key)
			require.NoError(t, q.Respond(j.ctx))
		}
	}
	var servers, all atomic.Int32
	allSucceed(t, len(rs)+len(ws), func(i int) (err error) {
		time.Sleep(time.Duration(i) * time.Millisecond)
		barrier := ws[max(i-groups, 0)].Barrier
		if i < groups {
			servers.Add(1)
			err, barrier = rs[i].Barrier(j.ctx), rs[i].Barrier
			assert.EqualValues(t, groups, servers.Load())
		}
		all.Add(1)
		err = errors.Join(err, barrier(j.ctx, kv.BothRoles))
		assert.EqualValues(t, len(rs)+len(ws), all.Load())
		return err
	})
	allSucceed(t, 3, func(i int) error {
		return []func(context.Context, ...kv.Scope) error{rs[1].Barrier, ws[1].Barrier, ws[1+groups].Barrier}[i](j.ctx, kv.BothRoles, kv.OwnGroup)
	})
	status, err := kv.Status(j.ctx, j.cfg)
	require.NoError(t, errors.Join(err, status.Servers[groups-1].Err))

	for _, w := range ws {
		require.NoError(t, w.Close())
	}
	requireFailure(t, rs[0].Barrier(j.ctx, kv.BothRoles), core.ErrPeerLeft, "worker")
	require.ErrorIs(t, j.scheduler.AwaitEnd(j.moment()), context.DeadlineExceeded)
	for _, r := range rs {
		require.NoError(t, r.Close())
	}
	require.NoError(t, j.scheduler.AwaitEnd(j.ctx))
}
