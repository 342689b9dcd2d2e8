package ring

import (
	"bytes"
	"math"
	"math/rand/v2"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestStreamSurvivesAnyCutsAndWrapping(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	size := func() int { return random.IntN(1 << random.IntN(19)) }
	stream := make([]byte, 16<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(stream)

	// Both counters overflow on the way.
	start := position{cells: math.MaxUint32 - 1000, data: math.MaxUint32 - 1<<20 + 1}
	r := new(Ring)
	r.consumed.Store(start.pack())
	p, c := Producer{Ring: r, at: start, seen: start}, Consumer{Ring: r, at: start}
	got := make([]byte, len(stream))
	for written, read := 0, 0; read < len(stream); {
		rest := stream[written:]
		first := min(size(), len(rest))
		both := min(first+size(), len(rest))
		n, err := p.Write([][]byte{rest[:first], nil, rest[first:both]})
		require.NoError(t, err)
		require.Equal(t, n < both, r.Starved.Load() == 1, "the flag says whether the write was short")
		written += n

		n, err = c.Read(got[read:min(read+2*size(), len(got))])
		require.NoError(t, err)
		read += n
	}
	require.True(t, bytes.Equal(stream, got))
}

func TestConcurrentSides(t *testing.T) {
	r := new(Ring)
	const records = 20_000
	go func() {
		p := Producer{Ring: r}
		for i := range records {
			for record := bytes.Repeat([]byte{byte(i)}, 1+i%200); len(record) > 0; runtime.Gosched() {
				n, _ := p.Write([][]byte{record})
				record = record[n:]
			}
		}
	}()
	c := Consumer{Ring: r}
	for i := range records {
		record := make([]byte, 1+i%200)
		for read := 0; read < len(record); runtime.Gosched() {
			n, err := c.Read(record[read:])
			require.NoError(t, err)
			read += n
		}
		require.Equal(t, len(record), bytes.Count(record, []byte{byte(i)}))
	}
}

// FuzzOtherSide gives each side the words that the other may have scribbled.
func FuzzOtherSide(f *testing.F) {
	f.Add(uint32(8), uint32(100), uint64(0))
	f.Add(uint32(dataSize), uint32(dataSize), uint64(1<<40))
	f.Add(uint32(0), uint32(math.MaxUint32), uint64(math.MaxUint64))
	buffer := make([]byte, 2*dataSize)
	f.Fuzz(func(t *testing.T, first, second uint32, consumed uint64) {
		r := new(Ring)
		r.cells[0].head.Store(1 | uint64(first)<<32)
		r.cells[1].head.Store(2 | uint64(second)<<32)
		n, err := (&Consumer{Ring: r}).Read(buffer)
		if err == nil {
			require.Equal(t, int(first)+int(second), n)
		}
		require.LessOrEqual(t, n, 2*maxRecord)

		r.consumed.Store(consumed)
		n, _ = (&Producer{Ring: r}).Write([][]byte{buffer})
		require.LessOrEqual(t, n, len(buffer))
	})
}
