//go:build verbs && !race

package apitest

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/kv"
)

// counts is the struct of that name in tools/guest/card.c, and this process's calls into C.
type counts struct{ Sends, InlineSends, Writes, WritesWithImm, Reads, Doorbells, EmptyPolls, Sleeps, Calls int64 }

// counting runs the test again behind a card that counts, and is true in that run.
func counting(t *testing.T) bool {
	file := filepath.Join(t.TempDir(), "counts")
	require.NoError(t, os.WriteFile(file, make([]byte, binary.Size(counts{})), 0o600))
	return onCard(t, "CARD_COUNTS="+file)
}

func countsOf(t *testing.T, work func()) (c counts) {
	file, err := os.OpenFile(os.Getenv("CARD_COUNTS"), os.O_RDWR, 0)
	require.NoError(t, err)
	defer file.Close()
	_, err = file.WriteAt(make([]byte, binary.Size(c)), 0)
	require.NoError(t, err)
	before := runtime.NumCgoCall()
	work()
	require.NoError(t, binary.Read(file, binary.LittleEndian, &c))
	c.Calls = runtime.NumCgoCall() - before
	return c
}

// The counts are those of the server and all workers together.
func TestVerbsAsRootWorkForEachPieceOfARound(t *testing.T) {
	if !counting(t) {
		return
	}
	for _, c := range []struct{ workers, size, piece int }{{2, 8 << 20, 512 << 10}, {32, 2 << 20, 128 << 10}} {
		t.Run(fmt.Sprint(c.workers, " workers"), func(t *testing.T) {
			j := start(t, kv.Config{}, 1, slices.Repeat([]string{"ibverbs"}, c.workers)...)
			var in, out [][]kv.Tensor
			for rank := range c.workers {
				in, out = append(in, j.ramp(rank, true, c.size/4, 1)), append(out, j.ramp(rank, true, c.size/4, 0))
			}
			j.round(in, out)
			got, pieces := countsOf(t, func() { j.round(in, out) }), int64(c.workers*c.size/c.piece)
			j.requireRamp(out[0], c.workers)
			// How often a poll finds nothing, and how often the loop sleeps, depend on the machine's speed.
			calls := got.Calls - got.EmptyPolls - got.Sleeps
			t.Logf("%d pieces each way: %+v, and %.2f calls for each piece", pieces, got, float64(calls)/float64(2*pieces))
			assert.Equal(t, [2]int64{pieces, pieces}, [2]int64{got.Reads, got.Writes + got.WritesWithImm})
			assert.LessOrEqual(t, got.Sends+got.InlineSends, int64(8*c.workers), "messages do not grow with the pieces")
			if c.workers > 2 {
				assert.Less(t, calls, 2*pieces, "the pieces of a step are posted together")
			}
		})
	}
}
