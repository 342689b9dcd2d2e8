package checkpoint

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync/atomic"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/wire"
	"github.com/pinion-ps/pinion/kv/tensorfile"
	"github.com/pinion-ps/pinion/mempool"
)

const (
	// maxHeader is about where a file's header ends and the next file begins.
	maxHeader = 16 << 20

	// sliceSize is how much the server copies out between its other work.
	sliceSize = 2 * wire.MaxPart
)

// An Array is one tensor of an item, as it was when the snapshot began. The server goes on
// changing it, and first calls Preserve, which sets aside what has not been saved yet.
type Array struct {
	Role string
	wire.Spec
	Unit int64 // how much is set aside at a time; at most wire.MaxPart
	Read func(p []byte, offset int64)

	snapshot    *Snapshot
	size, saved int64
	copies      map[int64]core.Buffer // by offset; empty for a unit that went straight to the file
	file, entry int
}

// Preserve does nothing to a nil array.
func (a *Array) Preserve(offset int64, n int) {
	if a == nil {
		return
	}
	for at := max(offset-offset%a.Unit, a.saved); at < min(offset+int64(n), a.size); at += a.Unit {
		if _, done := a.copies[at]; done {
			continue
		}
		s, size := a.snapshot, int(min(a.Unit, a.size-at))
		kept, err := s.pool.Alloc(size)
		if err == nil {
			a.Read(kept.Bytes(), at)
		} else {
			// A full server waits for the disk. The writer remembers a failure.
			s.spill = append(s.spill[:0], make([]byte, size)...)
			a.Read(s.spill, at)
			_ = s.writers[a.file].WriteAt(a.entry, s.spill, at)
		}
		if a.copies == nil {
			a.copies = map[int64]core.Buffer{}
		}
		a.copies[at] = kept
	}
}

// A Snapshot is one server's store at one moment. Add, Preserve and Release belong to the
// server's first loop, and Create and Write to one other goroutine.
type Snapshot struct {
	dir      *Dir
	pool     *mempool.Pool
	index    index
	arrays   [][]*Array // by item
	writers  []*tensorfile.Writer
	spill    []byte
	released atomic.Bool
}

// NewSnapshot returns an empty one.
func (d *Dir) NewSnapshot(c wire.CheckpointID, pool *mempool.Pool) *Snapshot {
	return &Snapshot{dir: d, pool: pool, index: index{CheckpointID: c, Rank: d.rank, Servers: d.servers, Items: []Item{}}}
}

// Add takes an item, whose first array is its values. None may change until Create has returned.
func (s *Snapshot) Add(item Item, arrays []*Array) {
	for _, a := range arrays {
		a.snapshot = s
		a.size, _ = a.DType.Size(a.Shape)
	}
	s.index.Items, s.arrays = append(s.index.Items, item), append(s.arrays, arrays)
}

// Release frees what was set aside, and stops Write.
func (s *Snapshot) Release() {
	s.released.Store(true)
	for _, arrays := range s.arrays {
		for _, a := range arrays {
			for _, kept := range a.copies {
				_ = kept.Free() // They are freed here or in take alone.
			}
			a.copies, a.saved = nil, a.size
		}
	}
}

// Create starts the files. A tensor is named as its key, if that can be.
func (s *Snapshot) Create() error {
	folder := s.dir.folder(s.index.Version)
	if m, err := s.dir.manifest(s.index.Version); m != nil || err != nil {
		return fmt.Errorf("%q already holds a checkpoint that this job did not write", folder)
	}
	s.dir.Drop(s.index.Version)
	if err := errors.Join(os.MkdirAll(folder, 0o777), syncFolder(s.dir.path)); err != nil {
		return err
	}
	var entries []tensorfile.Entry
	taken, header := map[string]bool{"__metadata__": true}, 0
	for i := range s.index.Items {
		item := &s.index.Items[i]
		item.setKey(item.Key)
		item.File, item.Tensors = len(s.writers), map[string]string{}
		for _, a := range s.arrays[i] {
			name := item.Key
			if a.Role != Values {
				name += "/" + a.Role
			}
			for n := len(entries); taken[name] || name == ""; n++ {
				name = fmt.Sprint("#", n)
			}
			taken[name], item.Tensors[a.Role], a.file, a.entry = true, name, item.File, len(entries)
			entries, header = append(entries, tensorfile.Entry{Key: name, DType: a.DType, Shape: a.Shape}), header+2*len(name)+20*len(a.Shape)+80
		}
		if header < maxHeader && i < len(s.index.Items)-1 {
			continue
		}
		name := fmt.Sprint(shardName(s.index.Rank, s.index.Servers), ".", len(s.writers), ".safetensors")
		w, err := tensorfile.Create(filepath.Join(folder, name), tensorfile.Safetensors, entries, nil)
		if err != nil {
			s.abort()
			return err
		}
		s.writers, s.index.Files = append(s.writers, w), append(s.index.Files, file{Name: name})
		entries, header = nil, 0
	}
	return nil
}

func (s *Snapshot) abort() {
	for _, w := range s.writers {
		w.Abort()
	}
}

type piece struct {
	array  *Array
	offset int64
	bytes  []byte
}

// take copies an array's next units into room, for as long as they fit.
func (a *Array) take(pieces []piece, room []byte) ([]piece, []byte) {
	for a.saved < a.size && min(a.Unit, a.size-a.saved) <= int64(len(room)) {
		p := piece{a, a.saved, room[:min(a.Unit, a.size-a.saved)]}
		kept, aside := a.copies[a.saved]
		a.saved += int64(len(p.bytes))
		if delete(a.copies, p.offset); !aside {
			a.Read(p.bytes, p.offset)
		} else if copy(p.bytes, kept.Bytes()) == 0 {
			continue
		}
		_ = kept.Free()
		if last := len(pieces) - 1; last >= 0 && pieces[last].array == a && pieces[last].offset+int64(len(pieces[last].bytes)) == p.offset {
			pieces[last].bytes = pieces[last].bytes[:len(pieces[last].bytes)+len(p.bytes)]
		} else {
			pieces = append(pieces, p)
		}
		room = room[len(p.bytes):]
	}
	return pieces, room
}

var errReleased = errors.New("it was given up")

// Write fills the files and then writes the index, whose checksum it returns. It reads
// the store through call, which reports whether it has called its argument there.
func (s *Snapshot) Write(call func(func()) bool) (sum []byte, bytes int64, err error) {
	defer s.abort()
	var arrays []*Array
	for _, each := range s.arrays {
		arrays = append(arrays, each...)
	}
	var pieces []piece
	for slice := make([]byte, sliceSize); len(arrays) > 0; {
		ran := call(func() {
			pieces = pieces[:0]
			for room := slice; len(arrays) > 0 && len(pieces) < 1<<10; arrays = arrays[1:] {
				if pieces, room = arrays[0].take(pieces, room); arrays[0].saved < arrays[0].size {
					return
				}
			}
		})
		if !ran || s.released.Load() {
			return nil, 0, errReleased
		}
		for _, p := range pieces {
			if err = s.writers[p.array.file].WriteAt(p.array.entry, p.bytes, p.offset); err != nil {
				return nil, 0, err
			}
		}
	}
	folder := s.dir.folder(s.index.Version)
	for i, w := range s.writers {
		var size int64
		if err = w.Commit(); err == nil {
			s.index.Files[i].SHA256, size, err = digestFile(filepath.Join(folder, s.index.Files[i].Name))
		}
		if bytes += size; err != nil {
			return nil, 0, err
		}
	}
	text := seal(s.index)
	total := sha256.Sum256(text)
	return total[:], bytes + int64(len(text)), writeWhole(filepath.Join(folder, shardName(s.index.Rank, s.index.Servers)+".json"), text)
}
