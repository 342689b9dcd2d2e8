package measure

import (
	"bytes"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestWarmUpCountsOnlyForItsBytes(t *testing.T) {
	for _, wrongAt := range []int{0, 1, 9} {
		batch := 0
		results, err := Run(time.Second, 5000, func(count int, _ *Clock) (Batch, error) {
			batch++
			b := Batch{Elapsed: time.Duration(count) * time.Millisecond, Ops: int64(count), Allocs: 2 * int64(count), Verified: batch != wrongAt}
			if batch == 1 {
				b.Registrations = 1000
			}
			return b, nil
		})
		require.NoError(t, err)
		r := results[0]
		require.InDelta(t, 1000, r.Ops, 130)
		require.Equal(t, Result{Ops: r.Ops, GBPerSecond: 0.005, AllocsPerOp: 2, Verified: wrongAt == 0}, r)

		var out bytes.Buffer
		require.Equal(t, wrongAt != 0, (&Printer{Out: &out}).Print(r) != nil)
	}
}

func TestRepeatsFindsOneWrongByte(t *testing.T) {
	block, memory := []byte("abc"), make([]byte, 10)
	Fill(memory, block)
	require.True(t, Repeats(memory, block))
	for i := range memory {
		memory[i]++
		require.False(t, Repeats(memory, block))
		memory[i]--
	}
}
