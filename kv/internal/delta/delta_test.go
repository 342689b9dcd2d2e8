package delta

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

// pair gives random bytes, and the same with one bit changed in a share of the units.
func pair(random *rand.Rand, size int, share float64) (old, now []byte) {
	old = make([]byte, size)
	for i := range old {
		old[i] = byte(random.Uint32())
	}
	now = bytes.Clone(old)
	for at := 0; at+1 < size; at += 2 {
		if random.Float64() < share {
			now[at+random.IntN(2)] ^= 1 << random.IntN(8)
		}
	}
	return old, now
}

func TestADeltaGivesTheNewBytes(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	for range 500 {
		size, share := 2*(300+random.IntN(20_000)), []float64{0, 0.0005, 0.02, 0.08}[random.IntN(4)]
		old, now := pair(random, size, share)
		masks, plain := make([]uint64, (size+group-1)/group), make([]uint64, (size+group-1)/group)
		compare(masks, old, now)
		compareUnits(plain, old, now)
		require.Equal(t, plain, masks)

		delta := make([]byte, size)
		n, ok := Encode(delta, old, now)
		require.True(t, ok)
		require.Less(t, float64(n), float64(size)*(2*share+0.003)+64)
		spoilt := bytes.Clone(old)
		require.True(t, Apply(old, delta[:n], Sum(now)))
		require.Equal(t, now, old)
		spoilt[random.IntN(size)]++
		require.Equal(t, Apply(spoilt, delta[:n], Sum(now)), bytes.Equal(spoilt, now))
	}
}

func TestNoDeltaIsMadeThatSavesLittle(t *testing.T) {
	for size, share := range map[int]float64{2: 1, 3: 0, 100: 0.5, 1 << 19: 0.2} {
		old, now := pair(rand.New(rand.NewPCG(1, 0)), size, share)
		_, ok := Encode(make([]byte, size), old, now)
		require.False(t, ok, size)
	}
}

func FuzzApply(f *testing.F) {
	f.Add([]byte{255, 3, 1, 2})
	f.Fuzz(func(t *testing.T, delta []byte) {
		p, want := make([]byte, 1001), make([]byte, 1001)
		if Apply(p, delta, Sum(want)) {
			require.Equal(t, want, p)
		}
	})
}
