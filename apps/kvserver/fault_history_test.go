package main

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/kv/tensorfile"
)

// readCheckpoint gives each key's bytes from all shards, as docs/checkpoints.md describes the files. It is nil if that is not whole.
func readCheckpoint(t testing.TB, data string, version uint64) map[string][]byte {
	folder, stored := filepath.Join(data, fmt.Sprintf("checkpoint-%08d", version)), map[string][]byte{}
	read := func(name string, content any) bool {
		text, err := os.ReadFile(filepath.Join(folder, name))
		return err == nil && assert.NoError(t, json.Unmarshal(text, &struct{ Content any }{content}))
	}
	var manifest struct{ Shards []struct{ Name string } }
	if !read("manifest.json", &manifest) {
		return nil
	}
	for _, shard := range manifest.Shards {
		var index struct {
			Files []struct{ Name string }
			Items []struct {
				Key     string
				File    int
				Tensors map[string]string
			}
		}
		require.True(t, read(shard.Name, &index))
		for _, item := range index.Items {
			file, err := tensorfile.Open(filepath.Join(folder, index.Files[item.File].Name))
			require.NoError(t, err)
			i := slices.IndexFunc(file.Entries(), func(e tensorfile.Entry) bool { return e.Key == item.Tensors["values"] })
			values := make([]byte, file.Entries()[i].Size)
			require.NoError(t, file.ReadAt(i, values, 0))
			require.NoError(t, file.Close())
			stored[item.Key] = append(stored[item.Key], values...)
		}
	}
	return stored
}

// A history is every call of the fault test. One that never ended has no End.
type history struct {
	t      testing.TB
	events []event
	saved  map[uint64]map[string]int64 // each checkpoint's registers
	torn   map[string][]int64          // the highest count in each wide key that a checkpoint holds unevenly
}

// take reads a checkpoint, if it is whole.
func (h *history) take(data string, version uint64) {
	stored := readCheckpoint(h.t, data, version)
	if stored == nil {
		return
	}
	h.saved[version] = map[string]int64{}
	for key, bytes := range stored {
		if !strings.HasPrefix(key, "wide") {
			h.saved[version][key] = int64(binary.LittleEndian.Uint64(bytes))
			continue
		}
		counts := make([]int32, wideLength) // What is missing counts as 0.
		_, _ = binary.Decode(bytes, binary.LittleEndian, counts[:len(bytes)/4])
		if slices.Min(counts) != slices.Max(counts) {
			h.torn[key] = append(h.torn[key], int64(slices.Max(counts)))
		}
	}
}

// checkWhole allows a checkpoint half a push only if that push was cut short in the store itself, by its client's death or with an error.
func (h *history) checkWhole() {
	for _, e := range h.events {
		if e.Op == "wide" && (e.End == 0 || e.Err != "") {
			h.torn[e.Key] = slices.DeleteFunc(h.torn[e.Key], func(count int64) bool { return count == e.Value || e.Value == 1 })
		}
	}
	for key, counts := range h.torn {
		assert.Empty(h.t, counts, "a checkpoint holds half a push of %s", key)
	}
}

// checkLinear checks each register, from each time that the servers went back to the next. A checkpoint is a read.
func (h *history) checkLinear() (operations int) {
	type span struct {
		key     string
		origin  int64
		version uint64
	}
	spans := map[span][]porcupine.Operation{}
	add := func(e event) {
		if e.End == 0 || e.Err != "" {
			e.End = math.MaxInt64 // It may take effect at any time, or never.
		}
		if at := (span{e.Key, e.Origin, e.Version}); e.Op != "pull" || e.End != math.MaxInt64 {
			spans[at], operations = append(spans[at], porcupine.Operation{Input: e, Call: e.Begin, Return: e.End}), operations+1
		}
	}
	for _, e := range h.events {
		if strings.HasPrefix(e.Key, "register") {
			add(e)
		}
		if e.Op == "checkpoint" {
			assert.NotNil(h.t, h.saved[uint64(e.Value)], "checkpoint %d was acknowledged, and is not whole", e.Value)
		}
		for i := 0; e.Op == "checkpoint" && i < registers; i++ {
			read := e
			read.Op, read.Key = "pull", fmt.Sprint("register ", i)
			read.Value = h.saved[uint64(e.Value)][read.Key]
			add(read)
		}
	}
	for at, operations := range spans {
		require.True(h.t, at.version == 0 || h.saved[at.version] != nil, "the servers went back to %d, which is not whole", at.version)
		model := porcupine.Model{
			Init: func() any { return h.saved[at.version][at.key] },
			Step: func(state, input, _ any) (bool, any) {
				switch e := input.(event); e.Op {
				case "set":
					return true, e.Value
				case "add":
					return true, state.(int64) + e.Value
				default:
					return state == e.Value, state
				}
			},
		}
		assert.Equal(h.t, porcupine.Ok, porcupine.CheckOperationsTimeout(model, prune(operations), time.Minute), "%+v", at)
	}
	return operations
}

// prune drops the writes that began after the last answer, which nothing has seen.
func prune(operations []porcupine.Operation) []porcupine.Operation {
	var last int64
	for _, op := range operations {
		if op.Return != math.MaxInt64 {
			last = max(last, op.Return)
		}
	}
	return slices.DeleteFunc(operations, func(op porcupine.Operation) bool { return op.Call > last })
}

func TestTheHistoryChecksCanFail(t *testing.T) {
	call := func(op string, value, at int64) event {
		return event{Op: op, Key: "register 0", Value: value, Begin: at, End: at + 1}
	}
	for want, events := range map[bool][]event{
		false: {call("add", 2, 1), call("pull", 2, 3), {Op: "wide", Key: "wide", Value: 7}},
		true:  {call("add", 2, 1), call("pull", 4, 3), {Op: "wide", Key: "wide", Value: 7, End: 1}},
	} {
		for _, check := range []func(*history){(*history).checkWhole, func(h *history) { h.checkLinear() }} {
			inner := &failures{TB: t}
			check(&history{t: inner, events: events, torn: map[string][]int64{"wide": {7}}})
			assert.Equal(t, want, inner.any)
		}
	}
}

type failures struct {
	testing.TB
	any bool
}

func (f *failures) Errorf(string, ...any) { f.any = true }
