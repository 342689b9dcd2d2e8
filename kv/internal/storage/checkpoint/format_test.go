package checkpoint

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/kv/internal/commit"
	"github.com/pinion-ps/pinion/kv/internal/optimize"
	"github.com/pinion-ps/pinion/kv/internal/storage/rows"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// FuzzFiles also seals the text, since a fuzzer does not guess checksums.
func FuzzFiles(f *testing.F) {
	f.Add(wire.JSON(manifest{Shards: []file{{Name: "a", SHA256: "b"}}}))
	f.Add(wire.JSON(Shard{Servers: 2, Files: []file{{Name: "a"}}, Items: []Item{
		{Key: "w", DType: "float32", Shape: []int64{70_000}, Part: wire.MinPart, Parts: "vvv", Optimizer: optimize.Adam, Steps: []uint64{1, 1, 1}},
		{KeyBytes: []byte{255}, DType: "float32", Shape: []int64{3, 4}, Init: &rows.Init{}, Steps: []uint64{0}},
	}}))
	f.Add(wire.JSON(Shard{Servers: 1, Stamp: 2, Files: []file{{Name: "a", Size: 1, CRC: 2}}, Sessions: []commit.Session{{Receipts: []commit.Receipt{{Slot: 1}}}}}))
	f.Fuzz(func(t *testing.T, text []byte) {
		for _, text := range [][]byte{text, seal(json.RawMessage(text))} {
			if m, err := parseManifest(text); err == nil {
				require.NotEmpty(t, m.Shards)
			}
			x, err := parseIndex(text)
			for i := 0; err == nil && i < len(x.Items); i++ {
				item := &x.Items[i]
				require.Less(t, item.File, len(x.Files))
				if item.Init == nil {
					require.GreaterOrEqual(t, int64(len(item.Parts))*item.Part, item.Layout(x.Servers).Share(x.Rank))
				}
			}
		}
	})
}
