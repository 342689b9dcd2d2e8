package service

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/process"
	"github.com/pinion-ps/pinion/kv/internal/storage"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A transaction that finds no memory to stage in may hold some here and on other servers, so waiting could deadlock.
// The rule is wait-die: it waits for younger transactions, and gives way to older ones that are still staging.
// Its client then tries again with the same age, so in the end it is the oldest.
type room struct {
	open    container.Queue[Transaction]
	waiting container.Queue[Transaction]
	alarm   process.Alarm
	stalled time.Time // when those that wait give up, unless memory has come free
}

func compareAge(a, b *Transaction) int {
	return cmp.Or(cmp.Compare(a.age, b.age), cmp.Compare(a.ID.Client, b.ID.Client), cmp.Compare(a.ID.Slot, b.ID.Slot))
}

// admit stages a change, unless an older transaction waits for room.
func (h *Host) admit(t *Transaction, c *storage.Change) error {
	if h.waiting.First() != nil && c.Op != wire.Delete {
		for other := range h.waiting.All() {
			if compareAge(other, t) < 0 {
				return wire.Again(core.Errorf(core.ErrPoolLimit, "server %d has no room for key %s: %w", h.Rank, wire.Quote(c.Name), errBehind).Fix("try again, or raise --pool-limit"))
			}
		}
	}
	return t.Stage(c)
}

var errBehind = errors.New("earlier calls are waiting for it")

// wait queues a transaction whose change was refused, if it may wait, and reports whether it has.
func (h *Host) wait(t *Transaction, c *storage.Change, refusal error) bool {
	if !errors.Is(refusal, wire.ErrAgain) || !errors.Is(refusal, core.ErrPoolLimit) || !c.Flags.Has(wire.FlagWait) || !h.mayWait(t, c, refusal) {
		return false
	}
	if h.waiting.First() == nil {
		h.watchRoom()
	}
	t.refusal = refusal
	h.waiting.Push(&t.needsRoom, t)
	h.Storage.Store.WantsRoom, h.Storage.Store.OnRoom = true, h.roomFreed
	return true
}

func (h *Host) mayWait(t *Transaction, c *storage.Change, refusal error) bool {
	if t.Solo && c.IsFirst() { // It holds nothing anywhere.
		return true
	}
	var held int64
	for other := range h.open.All() {
		if other.Abortable() && compareAge(other, t) < 0 {
			held += other.Cost()
		}
	}
	return !errors.Is(refusal, errBehind) && t.FitsBeside(held)
}

func (h *Host) watchRoom() {
	if h.alarm.Ring == nil {
		h.alarm.Ring = func() { h.Run(h.roomStalled) }
	}
	h.stalled = time.Now().Add(h.PeerTimeout)
	h.alarm.Set(h.stalled)
}

// roomFreed lets those that wait try again, oldest first.
func (h *Host) roomFreed() {
	waiting, stalled := slices.SortedFunc(h.waiting.All(), compareAge), h.stalled
	for _, t := range waiting {
		t.needsRoom.Remove()
	}
	h.Storage.Store.WantsRoom = false
	for i, t := range waiting {
		first := t.unplaced.First()
		for s := first; s != nil && t.place(s, s.request.Payload); {
			s = t.unplaced.First()
		}
		if i == 0 && t.unplaced.First() != first {
			stalled = time.Now().Add(h.PeerTimeout)
		}
	}
	h.stalled = stalled
	h.alarm.Set(stalled)
}

// roomStalled ends the wait for memory that a live client keeps, in a transaction that it neither commits nor aborts.
func (h *Host) roomStalled() {
	for t := h.waiting.First(); t != nil && !time.Now().Before(h.stalled); t = h.waiting.First() {
		t.Abort(core.Errorf(core.ErrPoolLimit, "after %v: %s", h.PeerTimeout, t.refusal.Error()))
	}
}

// Close stops the host's timer. The first loop has ended.
func (h *Host) Close() { h.alarm.Set(time.Time{}) }
