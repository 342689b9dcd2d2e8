package kv_test

import (
	"context"
	"fmt"
	"log/slog"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// Those of apps/kvserver kill servers in the middle of rounds.

func (j *job) replaceAll() {
	for rank, s := range j.servers {
		require.NoError(j.t, s.Close())
		j.restart(rank)
	}
}

func TestARoundThatWasGivenUpStaysSoOnTheNextServer(t *testing.T) {
	t.Parallel()
	j := startJob(t, 2, 2, kv.Config{})
	ws, x := j.join(), ramp("round", 100_000, 1)
	brief, cancel := context.WithTimeout(j.ctx, 20*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, ws[0].PushPull(brief, kv.Mean, one(x), one(x)), context.DeadlineExceeded)
	j.replaceAll()
	requireFailure(t, ws[1].PushPull(j.ctx, kv.Mean, one(x), one(x)), kv.ErrAbandoned, "worker 0")
	requireSame(t, ramp("round", 100_000, 1), x)
	j.requireMean(ws...)
}

func TestCountsThatAServerHeldOutliveIt(t *testing.T) {
	t.Parallel()
	j := startJob(t, 2, 1, kv.Config{})
	ws := j.join()
	j.requireMean(ws...)
	// The workers come to forget the first key at different times, because they group their keys differently.
	const keys = 2*wire.RoundKeys + 200
	allSucceed(t, 2, func(rank int) (err error) {
		for first, each := 0, []int{100, keys}[rank]; first < keys && err == nil; first += each {
			var tensors []kv.Tensor
			for i := first; i < min(first+each, keys); i++ {
				tensors = append(tensors, ramp(fmt.Sprint(i), 1, 1))
			}
			err = ws[rank].PushPull(j.ctx, kv.Sum, tensors, tensors)
		}
		return err
	})
	j.replaceAll()
	j.requireMean(ws...)
	j.requireMean(ws...)
}

func TestRoundsWaitForALostServerForThePeerTimeout(t *testing.T) {
	t.Parallel()
	j := startJob(t, 1, 1, kv.Config{PeerTimeout: time.Second})
	ws, x := j.join(), ramp("x", 100_000, 1)
	require.NoError(t, j.servers[0].Close())
	requireFailure(t, ws[0].PushPull(j.ctx, kv.Sum, one(x), one(x)), core.ErrPeerLeft, "server 0")
	j.restart(0)
	j.regroup(ws, 0)
	require.NoError(t, ws[0].PushPull(j.ctx, kv.Sum, one(x), one(x)))
	requireSame(t, ramp("x", 100_000, 1), x)
}

func TestTheFinishedKeysOfAFailedCallAreNotSummedAgain(t *testing.T) {
	t.Parallel()
	j := startJob(t, 2, 1, kv.Config{})
	ws := j.join()
	allSucceed(t, 2, func(rank int) error {
		tensors := []kv.Tensor{ramp("fine", 1, 1), ramp("differs", 1+rank, 1)}
		assert.ErrorContains(t, ws[rank].PushPull(j.ctx, kv.Sum, tensors, tensors), `the input of "fine" has been overwritten`)
		tensors[1] = ramp("differs", 1, 1)
		assert.ErrorContains(t, ws[rank].PushPull(j.ctx, kv.Sum, tensors, tensors), "compute the input again")
		copy(tensors[0].Data, ramp("", 1, 1).Data)
		defer func() { assert.Equal(t, []float32{2}, kv.Values[float32](tensors[0])) }()
		return ws[rank].PushPull(j.ctx, kv.Sum, tensors, tensors)
	})
}

func TestTensorsOfOneCallMayShareMemory(t *testing.T) {
	t.Parallel()
	const n = 1 << 20
	j := startJob(t, 2, 2, kv.Config{})
	ws := j.join()
	view := func(key string, of kv.Tensor, from, to int) kv.Tensor {
		return kv.Wrap(key, kv.Values[float32](of)[from:to])
	}
	allSucceed(t, 2, func(rank int) error {
		x := ramp("", n, float32(rank+1))
		tied := []kv.Tensor{view("part", x, 5, n/2), view("a", x, 0, n), view("b", x, 0, n)}
		assert.NoError(t, ws[rank].PushPull(j.ctx, kv.Sum, tied, tied))
		assert.True(t, string(x.Data) == string(ramp("", n, 3).Data), "tied")

		assert.NoError(t, ws[rank].PushPull(j.ctx, kv.Sum, one(view("shifted", x, 0, n-1)), one(view("", x, 1, n))))
		assert.True(t, string(x.Data[4:]) == string(ramp("", n-1, 6).Data), "shifted")

		in, out := []kv.Tensor{ramp("a", n, 1), ramp("b", n, 2)}, []kv.Tensor{x, x}
		assert.ErrorContains(t, ws[rank].PushPull(j.ctx, kv.Sum, in, out), "share memory, and their inputs differ")
		if rank == 0 {
			in = []kv.Tensor{view("a", x, 0, n), view("b", x, 0, n)}
			assert.ErrorContains(t, ws[rank].PushPull(j.ctx, kv.Sum, in, in), "another worker's values differ")
			return nil
		}
		return ws[rank].PushPull(j.ctx, kv.Sum, in, in)
	})
	x := ramp("", n, 0)
	require.NoError(t, ws[0].Push(j.ctx, kv.Set, ramp("first", n, 1), ramp("last", n, 2)))
	require.NoError(t, ws[0].Pull(j.ctx, view("first", x, 0, n), view("last", x, 0, n)))
	requireSame(t, ramp("", n, 2), x)
}

type lines struct {
	sync.Mutex
	strings.Builder
}

func (l *lines) Write(p []byte) (int, error) {
	l.Lock()
	defer l.Unlock()
	return l.Builder.Write(p)
}

func (l *lines) match(pattern string) bool {
	l.Lock()
	defer l.Unlock()
	return regexp.MustCompile(pattern).MatchString(l.String())
}

func TestAHangExplainsItself(t *testing.T) {
	t.Parallel()
	var log lines
	j := startJob(t, 2, 2, kv.Config{PeerTimeout: 3 * time.Second, Logger: slog.New(slog.NewTextHandler(&log, nil))})
	for rank, w := range j.join() {
		x := ramp(fmt.Sprint("key", rank), 300_000, 1)
		_, err := w.StartPushPull(j.ctx, kv.Sum, one(x), one(x))
		require.NoError(t, err)
	}
	for _, role := range []string{"server", "worker"} {
		for rank := range 2 {
			line := fmt.Sprintf(`msg="a round waits" role=%s rank=\d key=key%d for=[\d.]+s missing="worker %d"`, role, rank, 1-rank)
			require.Eventually(t, func() bool { return log.match(line) }, time.Minute, 10*time.Millisecond, line)
		}
	}
	status, err := kv.Status(j.ctx, j.cfg)
	require.NoError(t, err)
	missing := map[string][]int{}
	for _, w := range status.Waits {
		missing[w.Key] = w.Missing
		assert.GreaterOrEqual(t, w.Age, time.Second)
	}
	assert.Equal(t, map[string][]int{"key0": {1}, "key1": {0}}, missing)
}

func TestABarrierSaysWhomItWaitsFor(t *testing.T) {
	t.Parallel()
	var log lines
	j := startJob(t, 3, 1, kv.Config{PeerTimeout: 3 * time.Second, Logger: slog.New(slog.NewTextHandler(&log, nil))})
	ws := j.join()
	brief, cancel := context.WithTimeout(j.ctx, 1500*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, ws[1].Barrier(brief), context.DeadlineExceeded)
	line := `msg="a barrier waits" role=worker rank=1 .* missing="worker 0, worker 2"`
	require.Eventually(t, func() bool { return log.match(line) }, time.Minute, 10*time.Millisecond)
	status, err := kv.Status(j.ctx, j.cfg)
	require.NoError(t, err)
	require.Len(t, status.Waits, 1)
	assert.Equal(t, []int{0, 2}, status.Waits[0].Missing)
}

func TestAServersRoundTimeoutApplies(t *testing.T) {
	t.Parallel()
	j := startJob(t, 2, 2, kv.Config{RoundTimeout: 200 * time.Millisecond})
	j.cfg.RoundTimeout = 0
	for _, w := range j.join() {
		x := ramp("x", 300_000, 1)
		requireFailure(t, w.PushPull(j.ctx, kv.Sum, one(x), one(x)), context.DeadlineExceeded, `key "x" for worker 1`, "round timeout")
	}
}
