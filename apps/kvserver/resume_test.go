package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
)

// A trainer is a worker in this process. Its kind is a provider, and then "pool" for pool memory and "apart" for separate outputs.
type trainer struct {
	*kv.Worker
	in, out []kv.Tensor
}

// trainers joins one of each kind, with int64 tensors of the given sizes.
func (j *job) trainers(kinds []string, sizes ...int) []*trainer {
	trainers := make([]*trainer, len(kinds))
	var joins errgroup.Group
	for rank, kind := range kinds {
		joins.Go(func() (err error) {
			trainers[rank], err = j.trainer(rank, kind, sizes...)
			return err
		})
	}
	require.NoError(j.t, joins.Wait())
	return trainers
}

func (j *job) trainer(rank int, kind string, sizes ...int) (*trainer, error) {
	w, err := kv.Join(j.t.Context(), kv.Config{
		Scheduler: j.addr, Token: testToken, Rank: &rank, Providers: providersNamed(strings.Fields(kind)), PeerTimeout: j.patience,
		TLS: &fabric.TLS{Off: true}, Logger: slog.New(slog.DiscardHandler),
	})
	if err != nil {
		return nil, err
	}
	j.t.Cleanup(func() { _ = w.Close() }) // Its servers may have been killed.
	tensors := func() (list []kv.Tensor) {
		for i, size := range sizes {
			t := kv.Wrap(fmt.Sprint("key ", i), make([]int64, size/8))
			if strings.Contains(kind, "pool") && err == nil {
				t, err = w.Alloc(t.Key, dtype.Int64, t.Shape...)
				j.t.Cleanup(func() { assert.NoError(j.t, t.Free()) })
			}
			list = append(list, t)
		}
		return list
	}
	tr := &trainer{Worker: w, in: tensors()}
	if tr.out = tr.in; strings.Contains(kind, "apart") {
		tr.out = tensors()
	}
	return tr, err
}

// addends has an input for each worker, and then their sum. A step takes its tensors from a place of its own in each.
func addends(workers, size int) (all [][]byte) {
	r, sum := rand.New(rand.NewPCG(1, 2)), make([]int64, size/8+steps)
	for range workers {
		values := make([]int64, len(sum))
		for i := range values {
			values[i] = int64(r.Uint64())
			sum[i] += values[i]
		}
		all = append(all, kv.Wrap("", values).Data)
	}
	return append(all, kv.Wrap("", sum).Data)
}

const steps = 1 << 10

func (tr *trainer) fill(values [][]byte, step int) {
	for _, t := range tr.in {
		copy(t.Data, values[tr.Rank()][step%steps*8:])
	}
}

func (tr *trainer) sum(ctx context.Context, values [][]byte, step int) error {
	if err := tr.PushPull(ctx, kv.Sum, tr.in, tr.out); err != nil {
		return err
	}
	for _, t := range tr.out {
		if !bytes.Equal(t.Data, values[len(values)-1][step%steps*8:][:len(t.Data)]) {
			return fmt.Errorf("worker %d has a wrong sum of %d bytes in step %d", tr.Rank(), len(t.Data), step)
		}
	}
	return nil
}

// restart ends a service and starts it again.
func (j *job) restart(i int, signal syscall.Signal) {
	p := j.services[i]
	p.signal(signal)
	p.wait()
	j.services[i] = j.start("%s", strings.Replace(strings.Join(p.cmd.Args[1:], " "), j.host+":0", j.addr, 1))
}

var errEnough = errors.New("the training is over")

// trainThroughRestarts ends a server some times, at random, while the workers sum without a pause. RESTARTS overrides how often.
func (j *job) trainThroughRestarts(restarts int, kinds []string, sizes ...int) {
	asked, _ := strconv.Atoi(os.Getenv("RESTARTS"))
	values := addends(len(kinds), sizes[0])
	var done atomic.Int64
	var enough atomic.Bool
	training, ctx := errgroup.WithContext(j.t.Context())
	for rank, tr := range j.trainers(kinds, sizes...) {
		defer func() { _ = tr.Close() }() // It comes before the servers end, and reports the tensors that are freed later.
		training.Go(func() error {
			for step := 1; ; step++ {
				tr.fill(values, step)
				if err := tr.sum(ctx, values, step); err != nil {
					return err
				}
				if enough.Load() {
					return errEnough
				}
				if rank == 0 {
					done.Store(int64(step))
				}
			}
		})
	}
	twoSteps := func() {
		before := done.Load()
		j.until("two steps", func() bool { return done.Load() >= before+2 || ctx.Err() != nil })
	}
	for n := 0; n < cmp.Or(asked, restarts) && ctx.Err() == nil; n++ {
		if n%4 != 2 { // Otherwise it may still be repairing the last one's rounds.
			twoSteps()
		}
		time.Sleep(rand.N(20 * time.Millisecond))
		signal, i := syscall.SIGKILL, len(j.services)-1-rand.N(max(len(j.services)-1, 1))
		if n%4 == 3 {
			signal = syscall.SIGTERM
		}
		j.restart(i, signal)
		j.services[i].addr()
	}
	twoSteps()
	enough.Store(true)
	require.ErrorIs(j.t, training.Wait(), errEnough)
}

func TestARoundOutlivesItsServer(t *testing.T) {
	t.Parallel()
	large, small := []int{6<<20 + 8, 100 << 10, 8, 0}, []int{200 << 10, 20 << 10, 3 << 10, 1 << 10, 8}
	for name, c := range map[string]struct {
		servers int
		env     string
		kinds   []string
		sizes   []int
	}{
		"mapped":               {2, "PINION_THREADS=2", []string{"shm pool", "shm pool"}, large},
		"copied, with a log":   {2, "PINION_DATA=data", []string{"shm", "shm"}, large},
		"streamed":             {2, "", []string{"tcp", "tcp"}, large},
		"with its scheduler":   {1, "", []string{"tcp", "tcp apart"}, small},
		"mixed, rolled back":   {2, "PINION_DATA=data PINION_DURABILITY=checkpoint", []string{"tcp", "shm pool", "shm pool apart"}, large},
		"mixed, small tensors": {3, "", []string{"shm", "tcp pool", "shm pool"}, small},
	} {
		t.Run(name, func(t *testing.T) {
			storeJob(t, strings.Fields(c.env)...).up(len(c.kinds), c.servers).trainThroughRestarts(4, c.kinds, c.sizes...)
		})
	}
}

func TestRepeatingARoundAfterAWorkerWasLostGivesNoMix(t *testing.T) {
	const size = 8 << 20
	inParallel(t, []string{"shm pool", "shm", "tcp"}, func(t *testing.T, kind string) {
		j, values := storeJob(t).up(2, 2), addends(2, size)
		trainers := j.trainers([]string{kind, kind}, size, 8)
		survivor := trainers[0]
		for refusals := 0; refusals < 2; {
			var leaving errgroup.Group
			leaving.Go(func() error {
				trainers[1].fill(values, 0)
				ctx, cancel := context.WithTimeout(t.Context(), rand.N(20*time.Millisecond))
				defer cancel()
				_ = trainers[1].sum(ctx, values, 0) // It may get that far, or not.
				return trainers[1].Close()
			})
			survivor.fill(values, 0)
			failure := survivor.sum(j.deadline(), values, 0)
			require.NotContains(t, fmt.Sprint(failure), "wrong sum")
			_ = leaving.Wait() // Close reports its tensors, which are freed when the test ends.
			leaving.Go(func() (err error) {
				if trainers[1], err = j.trainer(1, kind, size, 8); err != nil {
					return err
				}
				trainers[1].fill(values, 0)
				return trainers[1].sum(t.Context(), values, 0)
			})
			_, err := survivor.Regroup(j.deadline())
			require.NoError(t, err)
			if failure == nil {
				survivor.fill(values, 0)
			} else if strings.Contains(failure.Error(), "compute it again") {
				for range 2 {
					err = survivor.sum(j.deadline(), values, 0)
					require.ErrorIs(t, err, core.ErrInvalid)
					require.ErrorContains(t, err, "compute the input again")
				}
				survivor.fill(values, 0)
				refusals++
			}
			require.NoError(t, survivor.sum(j.deadline(), values, 0))
			require.NoError(t, leaving.Wait())
		}
	})
}

func TestAWorkerThatHasFinishedStaysForOneThatHasNot(t *testing.T) {
	t.Parallel()
	j, values := storeJob(t).up(2, 2), addends(2, 1<<10)
	for range 6 {
		servers := slices.Clone(j.services[1:])
		var first sync.Once
		var workers errgroup.Group
		for _, tr := range j.trainers([]string{"shm", "tcp"}, 1<<10) {
			workers.Go(func() error {
				tr.fill(values, 0)
				err := tr.sum(t.Context(), values, 0)
				first.Do(func() {
					for _, p := range servers {
						err = errors.Join(err, p.cmd.Process.Kill())
					}
				})
				return errors.Join(err, tr.Close())
			})
		}
		for rank, p := range servers {
			p.wait()
			j.services[1+rank] = j.start("server --rank %d", rank)
		}
		require.NoError(t, workers.Wait())
	}
}

func TestAStoppedWorkerIsNamedInTheMiddleOfARound(t *testing.T) {
	t.Parallel()
	j := local.newJob(t, "PINION_PROVIDER=tcp")
	endlessRound(j.up(2, 1))[1].signal(syscall.SIGSTOP)
	waits := regexp.MustCompile(`round +[\d.]+ s +1\n`)
	j.until("the wait to show", func() bool { return waits.MatchString(j.start("status").succeeds()) })
}

func TestAWorkerThatIsLostWhileAServerIsAwayEndsTheRound(t *testing.T) {
	t.Parallel()
	j := storeJob(t).up(2, 2)
	trainers := j.trainers([]string{"tcp", "tcp"}, 8, 8, 8, 8)
	for _, p := range j.services[1:] {
		p.signal(syscall.SIGKILL)
		p.wait()
	}
	h, err := trainers[0].StartPushPull(j.deadline(), kv.Sum, trainers[0].in, trainers[0].out)
	require.NoError(t, err)
	require.NoError(t, trainers[1].Close())
	j.start("server --rank 0")
	j.start("server --rank 1")
	err = h.Wait(j.deadline())
	assert.ErrorIs(t, err, core.ErrPeerLeft)
	assert.ErrorContains(t, err, "worker 1")
}
