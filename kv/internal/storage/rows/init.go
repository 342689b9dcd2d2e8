package rows

import (
	"cmp"
	"fmt"
	"math"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/dtype"
)

// An InitKind is a distribution.
type InitKind uint8

// The kinds. Package kv documents them.
const (
	Zeros InitKind = iota
	Uniform
	Normal
)

// An Init gives each id its first row, from nothing but the id. Stored tables rely on these values.
type Init struct {
	Kind  InitKind `json:"kind"`
	Scale float32  `json:"scale"`
	Seed  uint64   `json:"seed"`

	// Type is that of the stored values if they have 16 bits, and 0 for float32.
	Type dtype.Type `json:"type,omitempty"`
}

// Bytes is the size of a stored value.
func (i Init) Bytes() int { return i.DType().Bits() / 8 }

// DType is Type, with float32 in place of 0.
func (i Init) DType() dtype.Type { return cmp.Or(i.Type, dtype.Float32) }

// Check says what is wrong with i.
func (i Init) Check() error {
	if i.Type != 0 && i.Type != dtype.Float16 && i.Type != dtype.BFloat16 {
		return core.Errorf(core.ErrInvalid, "a table cannot have rows of %v", i.Type).Fix("give float32, bfloat16 or float16")
	}
	if i.Kind > Normal || !(i.Scale >= 0 && i.Scale <= math.MaxFloat32/8) || i.Type == dtype.Float16 && i.Scale > 65504/8 {
		return core.Errorf(core.ErrInvalid, "a table cannot start from the distribution %d with the scale %v", i.Kind, i.Scale)
	}
	return nil
}

func (i Init) String() string {
	if i.Kind == Zeros {
		return "zeros"
	}
	return fmt.Sprintf("%s(%v) with seed %d", [...]string{Uniform: "uniform", Normal: "normal"}[i.Kind], i.Scale, i.Seed)
}

const golden = 0x9E3779B97F4A7C15

// mix is the finaliser of SplitMix64.
func mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xBF58476D1CE4E5B9
	x = (x ^ x>>27) * 0x94D049BB133111EB
	return x ^ x>>31
}

// Fill writes an id's first row. Each random word gives two elements.
func (i Init) Fill(row []float32, id uint64) {
	if i.Kind == Zeros {
		clear(row)
		return
	}
	state, scale := mix(mix(i.Seed+golden)^id), float64(i.Scale)
	for at := 0; at < len(row); at += 2 {
		state += golden
		word := mix(state)
		u, v := (float64(word>>32)+0.5)/(1<<32), (float64(uint32(word))+0.5)/(1<<32)
		a, b := 2*u-1, 2*v-1
		if i.Kind == Normal {
			radius := math.Sqrt(-2 * math.Log(u))
			sin, cos := math.Sincos(2 * math.Pi * v)
			a, b = radius*cos, radius*sin
		}
		if row[at] = float32(scale * a); at+1 < len(row) {
			row[at+1] = float32(scale * b)
		}
	}
	if i.Type != 0 {
		round(i.Type, row)
	}
}
