package slots_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/pinion-ps/pinion/providers/ibverbs/internal/slots"
)

func takeAll(h *slots.Holder) (taken []uint8) {
	for slot, ok := h.Take(); ok; slot, ok = h.Take() {
		taken = append(taken, slot)
	}
	return taken
}

func TestStalledHoldersLeaveSlotsToOthers(t *testing.T) {
	p := slots.NewPool(36)
	standing := p.Join(4, nil)
	for _, want := range []int{16, 8, 4, 2, 1, 1, 0} {
		assert.Len(t, takeAll(p.Join(0, func() {})), want)
	}
	assert.Len(t, takeAll(standing), 4)
	for _, stalled := range []bool{false, true} {
		p.Tick()
		assert.Equal(t, stalled, p.Stalled())
	}
}

// The caller always looks at the holders in one order, and the first could take every slot.
func TestHoldersGetSlotsInTurn(t *testing.T) {
	p := slots.NewPool(3)
	holders, counts, held := make([]*slots.Holder, 50), make([]int, 50), make([][]uint8, 50)
	for i := range holders {
		holders[i] = p.Join(0, func() {})
	}
	for range 1000 {
		for i, h := range holders {
			for _, slot := range held[i] {
				h.Put(slot)
			}
			held[i] = takeAll(h)
			counts[i] += len(held[i])
		}
	}
	assert.Positive(t, slices.Min(counts))
	assert.LessOrEqual(t, slices.Max(counts)-slices.Min(counts), 3, "%v", counts)
}
