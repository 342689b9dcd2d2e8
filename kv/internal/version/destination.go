package version

import (
	"bytes"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/bulk"
	"github.com/pinion-ps/pinion/kv/internal/tensor"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// An Access reads or writes some bytes of a destination's nth tensor. It does not keep p.
type Access func(n int, p []byte, offset int64) error

// A destination is where a fetch puts its bytes.
type destination struct {
	// read gives what it held before, from which a delta may lead to the version. It may be nil.
	read, write Access

	// memory and gpus are nil unless it is the caller's tensors.
	memory [][]byte
	gpus   []core.GPU
}

func inMemory(wanted []slice, gpus []core.GPU) *destination {
	d := &destination{gpus: gpus}
	for i := range wanted {
		d.memory = append(d.memory, wanted[i].Data)
	}
	d.read = func(n int, p []byte, offset int64) error {
		return tensor.Copy(gpus[n], p, d.memory[n][offset:][:len(p)])
	}
	d.write = func(n int, p []byte, offset int64) error {
		to := d.memory[n][offset:][:len(p)]
		if gpus[n] != nil || len(p) < wire.MinPart {
			return tensor.Copy(gpus[n], to, p)
		}
		bulk.Piece(to, p, true)
		return nil
	}
	return d
}

// comparing returns a destination that is only checked to hold what is written to it.
func (d *destination) comparing(wanted []slice) *destination {
	room := make([]byte, wire.MaxPart)
	return &destination{write: func(n int, p []byte, offset int64) error {
		if err := d.read(n, room[:len(p)], offset); err != nil || bytes.Equal(room[:len(p)], p) {
			return err
		}
		return core.Errorf(wire.ErrMismatch, "key %s is tied to another in the destination, and their values differ in the version", wire.Quote(wanted[n].Key)).
			Fix("give each its own memory")
	}}
}

// place returns the memory of an item's first target if that is contiguous, and otherwise nil.
func (d *destination) place(it *item) (memory []byte, onGPU bool) {
	t := it.targets[0]
	if d.memory == nil || !t.Contiguous(it.at, it.length) {
		return nil, false
	}
	return d.memory[t.index][t.Offset(it.at):][:it.length], d.gpus[t.index] != nil
}

// each calls access for every run of an item in some targets.
func each(access Access, it *item, targets []target, p []byte) error {
	for _, t := range targets {
		for offset, run := range t.Runs(it.at, p) {
			if err := access(t.index, run, offset); err != nil {
				return err
			}
		}
	}
	return nil
}
