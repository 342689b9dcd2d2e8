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
)

const slotSize = 1000

// TestMain fixes the seed, so that every run is the same. -rapid.seed gives another.
func TestMain(m *testing.M) {
	if flag.Set("rapid.seed", "1") != nil || flag.Set("rapid.checks", "500") != nil {
		os.Exit(2)
	}
	m.Run()
}

type posted struct {
	sendq.Request
	endsWrite bool
}

// A pair is a queue, and what a device would hold for it.
type pair struct {
	*sendq.Queue
	depth, inline int
	holds         []posted
	lastID        uint64
	written       uint64
}

func (p *pair) post(t *rapid.T, r sendq.Request, endsWrite bool) {
	p.lastID++
	require.Equal(t, p.lastID, r.ID)
	require.Positive(t, r.Len)
	p.holds = append(p.holds, posted{r, endsWrite})
	require.LessOrEqual(t, len(p.holds), p.depth, "the device would refuse this request")
}

// signalled is the index of the oldest request that will have a completion, or -1.
func (p *pair) signalled() int {
	return slices.IndexFunc(p.holds, func(r posted) bool { return r.Signal })
}

func TestQueuesAgainstAModelOfTheDevice(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		total := rapid.IntRange(1, 40).Draw(t, "slots")
		slots := sendq.NewSlots(total)
		newPair := func(t *rapid.T) *pair {
			p := &pair{depth: rapid.IntRange(1, 64).Draw(t, "depth"), inline: rapid.SampledFrom([]int{0, 20, 212}).Draw(t, "inline")}
			p.Queue = sendq.New(slots, p.depth, p.inline, slotSize)
			return p
		}
		pairs := []*pair{newPair(t), newPair(t), newPair(t)}
		pick := func(t *rapid.T) int { return rapid.IntRange(0, len(pairs)-1).Draw(t, "queue") }
		var batch [16]sendq.Request

		t.Repeat(map[string]func(*rapid.T){
			"send": func(t *rapid.T) {
				p, n := pairs[pick(t)], rapid.OneOf(rapid.IntRange(1, 250), rapid.IntRange(1, 30*slotSize)).Draw(t, "bytes")
				requests := p.Send(n, batch[:])
				for _, r := range requests {
					p.post(t, r, false)
					most := slotSize
					if r.Slot == sendq.NoSlot {
						most = p.inline
					}
					require.LessOrEqual(t, r.Len, min(most, n))
					require.Contains(t, p.Describe(r.ID), fmt.Sprintf("send of %d bytes", r.Len))
					n -= r.Len
				}
				if len(requests) == 0 && p.signalled() < 0 {
					// Only a queue that cannot send inline may have to wait for another's slots.
					require.Zero(t, p.inline, "refused, with no completion to come")
					require.Zero(t, slots.Free(), "refused, with no completion to come")
				}
			},
			"write": func(t *rapid.T) {
				const limit = 100
				p := pairs[pick(t)]
				n := rapid.IntRange(1, limit*min(len(batch), p.MaxPieces())).Draw(t, "bytes")
				requests := p.Write(sendq.Buffer{Len: n, From: 0x1000, To: 0x9000}, limit, batch[:])
				if len(requests) == 0 {
					require.GreaterOrEqual(t, p.signalled(), 0, "refused, with no completion to come")
					return
				}
				for i, r := range requests {
					n -= r.Len
					p.post(t, r, n == 0)
					require.LessOrEqual(t, r.Len, limit)
					require.Equal(t, fmt.Sprintf("RDMA write of %d bytes from %#x to the peer's %#x", r.Len, 0x1000+i*limit, 0x9000+i*limit), p.Describe(r.ID))
				}
				require.Zero(t, n, "bytes left out of the write")
			},
			"complete": func(t *rapid.T) {
				p := pairs[pick(t)]
				i := p.signalled()
				if i < 0 {
					t.Skip()
				}
				p.Complete(p.holds[i].ID)
				for _, r := range p.holds[:i+1] {
					if r.endsWrite {
						p.written++
					}
				}
				p.holds = p.holds[i+1:]
			},
			"complete what is not in the queue": func(t *rapid.T) {
				p := pairs[pick(t)]
				p.Complete(p.lastID + 1)
				p.Complete(p.lastID - uint64(len(p.holds)))
			},
			"reconnect": func(t *rapid.T) {
				i := pick(t)
				pairs[i].Abandon()
				pairs[i] = newPair(t)
			},
			"": func(t *rapid.T) {
				used := map[int]bool{}
				for _, p := range pairs {
					require.Equal(t, p.written, p.Written())
					waits := false
					for _, r := range p.holds {
						if r.Slot != sendq.NoSlot {
							require.True(t, r.Slot < total && !used[r.Slot], "slot %d is not free", r.Slot)
							used[r.Slot] = true
						}
						waits = (waits || r.Slot != sendq.NoSlot || r.endsWrite) && !r.Signal
					}
					require.False(t, waits, "memory is held, with no completion to come")
				}
				// Each queue may have been handed one in line.
				require.LessOrEqual(t, slots.Free(), total-len(used))
				require.GreaterOrEqual(t, slots.Free(), total-len(used)-len(pairs))
			},
		})
		for _, p := range pairs {
			p.Abandon()
		}
		require.Equal(t, total, slots.Free())
	})
}

func TestStalledQueuesLeaveSlotsToOthers(t *testing.T) {
	slots := sendq.NewSlots(32)
	for _, left := range []int{16, 8, 4, 2, 1, 0, 0} {
		q, sent := sendq.New(slots, 64, 212, slotSize), 0
		for len(q.Send(1<<20, make([]sendq.Request, 16))) > 0 {
			sent++
		}
		assert.Positive(t, sent)
		assert.Equal(t, left, slots.Free())
	}
}

func TestShortSendsShareCompletions(t *testing.T) {
	q, signals := sendq.New(sendq.NewSlots(8), 64, 212, slotSize), 0
	for range 1600 {
		if r := q.Send(8, make([]sendq.Request, 1))[0]; r.Signal {
			signals++
			q.Complete(r.ID)
		}
	}
	assert.Equal(t, 100, signals)
}

// The caller always looks at the queues in one order, and the first could take every slot.
func TestQueuesGetSlotsInTurn(t *testing.T) {
	slots := sendq.NewSlots(3)
	queues, sent, last := make([]*sendq.Queue, 50), make([]int, 50), make([]uint64, 50)
	for i := range queues {
		queues[i] = sendq.New(slots, 16, 0, slotSize)
	}
	for range 1000 {
		for i, q := range queues {
			q.Complete(last[i])
			for _, r := range q.Send(1<<20, make([]sendq.Request, 16)) {
				sent[i], last[i] = sent[i]+1, r.ID
			}
		}
	}
	assert.Positive(t, slices.Min(sent))
	assert.LessOrEqual(t, slices.Max(sent)-slices.Min(sent), 3, "%v", sent)
}

// A batch is copied, and then posted. So the device has the first while the next ones are copied.
func TestCopyingOverlapsSending(t *testing.T) {
	const slots, slotSize = 64, 32 << 10
	q, batch := sendq.New(sendq.NewSlots(slots), 64, 0, slotSize), make([]sendq.Request, 64)
	var ends []uint64
	for posted := q.Send(64<<20, batch); len(posted) > 0; posted = q.Send(64<<20, batch) {
		last := posted[len(posted)-1]
		require.True(t, last.Signal)
		ends = append(ends, last.ID)
	}
	require.Len(t, ends, 4)
	q.Complete(ends[0])
	require.NotEmpty(t, q.Send(64<<20, batch), "slots are filled again while three batches are still on their way")
}
