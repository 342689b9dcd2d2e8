package sendq_test

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/pinion-ps/pinion/providers/ibverbs/internal/sendq"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/slots"
)

// TestMain fixes the seed, so that every run is the same. -rapid.seed gives another.
func TestMain(m *testing.M) {
	if flag.Set("rapid.seed", "1") != nil || flag.Set("rapid.checks", "500") != nil {
		os.Exit(2)
	}
	m.Run()
}

type request struct {
	sendq.Entry
	id     uint64
	signal bool
}

func TestAQueueAgainstAModelOfTheDevice(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		pool, depth := slots.NewPool(40), 1<<rapid.IntRange(0, 6).Draw(t, "depth")
		holder := pool.Join(0, func() {})
		q := sendq.New(holder, depth)
		var holds []request
		var last, written uint64
		signalled := func() int { return slices.IndexFunc(holds, func(r request) bool { return r.signal }) }
		t.Repeat(map[string]func(*rapid.T){
			"post a chain": func(t *rapid.T) {
				for n := rapid.IntRange(1, 20).Draw(t, "requests"); n > 0 && q.HasRoom(); n-- {
					r := request{Entry: sendq.Entry{Op: sendq.Op(rapid.IntRange(0, 3).Draw(t, "op")), Len: 1 << rapid.IntRange(0, 20).Draw(t, "bytes")}}
					if r.Op == sendq.FromSlot {
						var ok bool
						if r.Slot, ok = holder.Take(); !ok {
							break
						}
					}
					r.id, r.signal = q.Push(r.Entry)
					require.Equal(t, last+1, r.id)
					require.Contains(t, q.Describe(r.id), fmt.Sprintf(" of %d bytes", r.Len))
					last, holds = r.id, append(holds, r)
				}
				if q.EndChain() {
					holds[len(holds)-1].signal = true
				}
			},
			"complete": func(t *rapid.T) {
				i := signalled()
				if i < 0 {
					t.Skip()
				}
				q.Complete(holds[i].id)
				for _, r := range holds[:i+1] {
					if r.Op >= sendq.Write {
						written++
					}
				}
				holds = holds[i+1:]
			},
			"complete what is not in the queue": func(*rapid.T) {
				q.Complete(last + 1)
				q.Complete(last - uint64(len(holds)))
			},
			"": func(t *rapid.T) {
				require.Equal(t, written, q.Written())
				require.Equal(t, len(holds) < depth, q.HasRoom())
				require.True(t, q.HasRoom() || signalled() >= 0, "full, with no completion to come")
				waits := false
				for _, r := range holds {
					waits = (waits || r.Op != sendq.Inline) && !r.signal
				}
				require.False(t, waits, "memory is held, with no completion to come")
			},
		})
		q.Abandon()
		require.Equal(t, 40, pool.Free())
	})
}

func TestShortRequestsShareCompletions(t *testing.T) {
	for e, want := range map[sendq.Entry]int{{Len: 8}: 100, {Op: sendq.Read, Len: 128 << 10}: 400, {Op: sendq.Write, Len: 1 << 20}: 1600} {
		q, signals := sendq.New(nil, 64), 0
		for range 1600 {
			if id, signal := q.Push(e); signal {
				signals++
				q.Complete(id)
			}
		}
		assert.Equal(t, want, signals, "%+v", e)
	}
}
