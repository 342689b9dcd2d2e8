package collective

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv"
)

func ones(n int) []kv.Tensor { return only(floats(slices.Repeat([]float32{1}, n)...)) }

func inPlace(kind Kind, op Op, t []kv.Tensor) Call { return Call{Kind: kind, Op: op, In: t, Out: t} }

func TestCallsThatDifferFailEverywhereAndChangeNothing(t *testing.T) {
	for _, ranks := range []int{2, 4, 11} {
		w := start(t, ranks, kv.Config{}).place(strings.Repeat("a", ranks), true)
		const large = 100_000
		for _, test := range []struct {
			usual, odd func() Call
			says       []string
		}{
			{func() Call { return inPlace(AllReduce, Sum, ones(4)) }, func() Call { return inPlace(AllReduce, Sum, ones(large)) }, []string{"float32[4]", "float32[100000]"}},
			{func() Call { return inPlace(AllReduce, Sum, ones(large)) }, func() Call { return inPlace(AllReduce, Max, ones(large)) }, []string{"(sum)", "(max)"}},
			{func() Call { return inPlace(AllReduce, Sum, ones(1)) }, func() Call { return inPlace(AllReduce, Sum, only(kv.Wrap("", []int32{1}))) }, []string{"float32", "int32"}},
			{func() Call { return inPlace(Broadcast, 0, ones(large)) }, func() Call { return Call{Kind: Barrier} }, []string{"broadcast", "barrier"}},
			{func() Call { return inPlace(Broadcast, 0, ones(1)) }, func() Call { return Call{Kind: Broadcast, Peer: 1, Out: ones(1)} }, []string{"rank 0 as the root", "rank 1 as the root"}},
			{
				func() Call { return Call{Kind: AllGather, In: ones(2), Out: ones(2 * ranks)} },
				func() Call { return Call{Kind: AllGather, In: ones(3), Out: ones(2 * ranks)} }, []string{"its input has 3 elements for this rank, and its output 2"},
			},
			{
				func() Call { return Call{Kind: AllToAll, In: ones(ranks), Out: ones(ranks)} },
				func() Call { return Call{Kind: AllToAll, In: ones(ranks), Out: ones(2 * ranks)} }, []string{"rank 0 sends float32[1] to rank", "expects float32[2]"},
			},
		} {
			w.must(t, func(g *Group) error {
				call := test.usual()
				if g.rank == ranks-1 {
					call = test.odd()
				}
				var before []byte
				if len(call.Out) > 0 {
					before = slices.Clone(call.Out[0].Data)
				}
				err := g.Do(w.ctx, call)
				assert.ErrorIs(t, err, kv.ErrMismatch)
				assert.NotErrorIs(t, err, core.ErrQuarantined)
				for _, text := range test.says {
					assert.ErrorContains(t, err, text)
				}
				assert.True(t, before == nil || bytes.Equal(before, call.Out[0].Data))

				x := ones(large)
				err = g.AllReduce(w.ctx, Sum, x[0], x[0])
				assert.Equal(t, float32(ranks), slices.Min(kv.Values[float32](x[0])))
				return err
			})
		}
	}
}

func TestInvalidCallsLeaveTheGroupUsable(t *testing.T) {
	w := start(t, 2, kv.Config{})
	w.must(t, func(g *Group) error {
		for text, call := range map[string]Call{
			"not a kind":          {},
			"cannot be cut":       {Kind: AllGather, In: ones(1), Out: ones(3)},
			"takes one tensor":    {Kind: AllReduce, In: ones(1)},
			"no rank 2":           {Kind: Broadcast, Peer: 2, Out: ones(1)},
			"both float32 and in": {Kind: AllReduce, In: ones(1), Out: only(kv.Wrap("", []int32{1}))},
			"xor":                 inPlace(AllReduce, Xor, ones(1)),
			"as its peer":         {Kind: Send, Peer: g.rank, In: ones(1)},
		} {
			alone, err := g.Sub([]int{g.rank})
			require.NoError(t, err)
			if strings.Contains(text, "cut") {
				alone = g
			}
			err = alone.Do(w.ctx, call)
			assert.ErrorIs(t, err, core.ErrInvalid)
			assert.ErrorContains(t, err, text)
		}
		for _, ranks := range [][]int{nil, {1 - g.rank}, {0, 1, 1}, {0, 1, 2}} {
			_, err := g.Sub(ranks)
			assert.ErrorIs(t, err, core.ErrInvalid)
		}
		return g.Barrier(w.ctx)
	})
}

// A log is safe for concurrent use.
type log struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *log) Write(b []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(b)
}

func (l *log) count(text string) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return strings.Count(l.text.String(), text)
}

func TestALongWaitNamesWhoIsMissingAndGivingUpBreaksTheGroup(t *testing.T) {
	for _, ranks := range []int{4, 11} {
		var lines log
		w := start(t, ranks, kv.Config{PeerTimeout: 6 * time.Second, Logger: slog.New(slog.NewTextHandler(&lines, nil))})
		impatient, giveUp := context.WithCancel(w.ctx)
		gaveUp := make(chan struct{})
		w.must(t, func(g *Group) error {
			ctx := w.ctx
			switch g.rank {
			case 1:
				ctx = impatient
			case 2:
				assert.Eventually(t, func() bool { return lines.count(`missing="rank 2, rank 3"`) >= ranks-2 }, time.Minute, 10*time.Millisecond)
				giveUp()
				fallthrough
			case 3:
				<-gaveUp
			}
			x := ones(100_000)[0]
			err := g.AllReduce(ctx, Sum, x, x)
			if g.rank == 1 {
				close(gaveUp)
			}
			assert.ErrorIs(t, err, map[bool]error{true: context.Canceled, false: kv.ErrAbandoned}[g.rank == 1])
			assert.ErrorContains(t, err, "while it waited for rank 2, rank 3")
			assert.ErrorContains(t, g.Barrier(w.ctx), "rank 1 has given up all-reduce (sum) of float32[100000]")

			sub, err := g.Sub(g.members)
			require.NoError(t, err)
			return sub.Barrier(w.ctx)
		})
		require.NotZero(t, lines.count(`msg="a call waits" role=worker rank=0 call="all-reduce (sum) of float32[100000]"`))
	}
}

func TestARankThatLeavesIsNamed(t *testing.T) {
	for _, ranks := range []int{3, 11} {
		for _, leaver := range []int{0, ranks - 1} {
			for _, warm := range []bool{false, true} {
				w := start(t, ranks, kv.Config{})
				if warm {
					w.must(t, func(g *Group) error { return g.Barrier(w.ctx) })
				}
				w.must(t, func(g *Group) error {
					if g.rank == leaver {
						return g.Close()
					}
					for _, call := range []Call{{Kind: Barrier}, {Kind: Receive, Peer: leaver, Out: ones(1)}, {Kind: Send, Peer: leaver, In: ones(1)}} {
						err := g.Do(w.ctx, call)
						assert.True(t, errors.Is(err, core.ErrPeerLeft) || errors.Is(err, core.ErrPeerLost), "%v", err)
						assert.Regexp(t, `rank `+map[int]string{0: "0", 2: "2", 10: "10"}[leaver]+` at`, err)
					}
					return nil
				})
			}
		}
	}
}

func TestClosingEndsCallsOnBothSides(t *testing.T) {
	w := start(t, 2, kv.Config{})
	var subs [2]*Group
	var handles [2][]kv.Handle
	for rank, g := range w.groups {
		var err error
		subs[rank], err = g.Sub([]int{0, 1})
		require.NoError(t, err)
		for _, call := range []Call{{Kind: Receive, Peer: AnySource, Out: ones(1)}, {Kind: Send, Peer: 1 - rank, Tag: 1, In: ones(100_000)}} {
			h, err := subs[rank].Start(call)
			require.NoError(t, err)
			handles[rank] = append(handles[rank], h)
		}
	}
	require.NoError(t, subs[0].Close())
	for rank, want := range []error{core.ErrClosed, core.ErrPeerLeft} {
		for _, h := range handles[rank] {
			require.ErrorIs(t, h.Wait(w.ctx), want)
		}
		require.ErrorIs(t, subs[rank].Barrier(w.ctx), want)
	}
	w.must(t, func(g *Group) error { return g.Barrier(w.ctx) })
}

func TestASendThatDiffersFailsOnBothSidesAndOneThatIsCancelledIsNotReceived(t *testing.T) {
	w := start(t, 2, kv.Config{})
	for _, err := range w.each(func(g *Group) error {
		return g.Do(w.ctx, Call{Kind: Send + Kind(g.rank), Peer: 1 - g.rank, In: ones(2), Out: ones(3)})
	}) {
		require.ErrorIs(t, err, kv.ErrMismatch)
		require.ErrorContains(t, err, "rank 0 has called send of float32[2] with tag 0, and rank 1 receive of float32[3] with tag 0")
	}
	brief, cancel := context.WithTimeout(w.ctx, 20*time.Millisecond)
	defer cancel()
	require.ErrorContains(t, w.groups[0].Do(brief, Call{Kind: Send, Peer: 1, In: ones(1)}), "while it waited for rank 1")
	got := floats(0)
	w.must(t, func(g *Group) error {
		return errors.Join(g.Barrier(w.ctx), g.Do(w.ctx, Call{Kind: Send + Kind(g.rank), Peer: 1 - g.rank, In: only(floats(7)), Out: only(got)}))
	})
	require.Equal(t, []float32{7}, kv.Values[float32](got))
}

// Whenever a call is cancelled, a rank that reports success has the whole result.
func TestCancellingAtAnyMomentNeverGivesAWrongSum(t *testing.T) {
	w := start(t, 3, kv.Config{})
	for turn := range 60 {
		w.must(t, func(g *Group) error {
			sub, err := g.Sub(g.members)
			require.NoError(t, err)
			sub.layout.shares = turn%2 == 0
			ctx, cancel := context.WithTimeout(w.ctx, map[bool]time.Duration{true: time.Duration(turn*turn) * 10 * time.Microsecond, false: time.Minute}[g.rank == turn%3])
			defer cancel()
			x := ones(400_000)[0]
			if err = sub.AllReduce(ctx, Sum, x, x); err == nil {
				assert.True(t, slices.Min(kv.Values[float32](x)) == 3 && slices.Max(kv.Values[float32](x)) == 3)
			} else {
				assert.Equal(t, g.rank != turn%3, errors.Is(err, kv.ErrAbandoned), "%v", err)
			}
			return g.Barrier(w.ctx)
		})
	}
}

func TestJoining(t *testing.T) {
	t.Setenv("PINION_TOKEN", "")
	ctx := t.Context()
	t.Run("at an address, with rank 0 last", func(t *testing.T) {
		free, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, errors.Join(err, free.Close()))
		for _, err := range each(3, func(rank int) error {
			time.Sleep(time.Duration(2-rank) * 20 * time.Millisecond)
			g, err := Join(ctx, kv.Config{Scheduler: free.Addr().String(), Token: "test", Launch: &kv.Launch{Rank: rank, Count: 3}})
			if err != nil {
				return err
			}
			return errors.Join(g.Barrier(ctx), g.Close())
		}) {
			require.NoError(t, err)
		}
	})
	t.Run("strangers and absentees", func(t *testing.T) {
		g, invitation, err := Invite(ctx, kv.Config{Workers: 4, Listen: "127.0.0.1:0", JoinTimeout: 2 * time.Second})
		require.NoError(t, err)
		defer func() { require.NoError(t, g.Close()) }()
		require.ErrorIs(t, g.Barrier(ctx), core.ErrInvalid)
		_, err = Accept(ctx, kv.Config{Rank: new(1), Workers: 4}, strings.Replace(invitation, `"token":"`, `"token":"x`, 1))
		require.ErrorIs(t, err, core.ErrAuth)
		_, err = Accept(ctx, kv.Config{Rank: new(1), Workers: 5}, invitation)
		require.ErrorContains(t, err, "rank 1 was told of 5 ranks, and rank 0 of 4")
		_, err = Accept(ctx, kv.Config{Rank: new(1), Workers: 4}, invitation[1:])
		require.ErrorIs(t, err, core.ErrInvalid)
		for _, err := range each(2, func(rank int) (err error) {
			if rank == 0 {
				return g.AwaitStart(ctx)
			}
			_, err = Accept(ctx, kv.Config{Rank: new(2), Workers: 4}, invitation)
			return err
		}) {
			require.ErrorIs(t, err, kv.ErrJoinTimeout)
			require.ErrorContains(t, err, "rank 1, rank 3 did not join")
		}
	})
	t.Run("a token that was given stays out of the invitation", func(t *testing.T) {
		g, invitation, err := Invite(ctx, kv.Config{Workers: 2, Listen: "127.0.0.1:0", Token: "secret"})
		require.NoError(t, errors.Join(err, g.Close()))
		require.NotContains(t, invitation, "secret")
	})
}

func FuzzMessages(f *testing.F) {
	f.Add((&header{vote, 1, 2, signature{AllReduce, Max, 1, 0, 8, 0}}).encode(new([headerSize]byte)), []byte{1, 0, 2, 0, 7, 7})
	f.Fuzz(func(t *testing.T, head, payload []byte) {
		var h header
		if h.parse(&fabric.Delivery{Header: head, Payload: payload}) == nil {
			require.Equal(t, head, h.encode(new([headerSize]byte)))
			require.NotEmpty(t, h.describe([]int{0, 1}))
		}
		tensors := make([][]byte, 3)
		if parseEntries(tensors, payload) == nil {
			require.LessOrEqual(t, len(slices.Concat(tensors...)), len(payload))
		}
	})
}
