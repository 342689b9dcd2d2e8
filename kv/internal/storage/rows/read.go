package rows

import (
	"math"

	"github.com/pinion-ps/pinion/kv/internal/optimize"
)

// A View reads a table. It changes nothing there, so several calls may run at once. An id that has no row reads as its first values.
type View struct {
	Table *Table // nil if it has not been written
	Width int
	Init  Init
	Floor Time // rows that were written before it have expired
}

// LookUp is [Table.LookUp] without the rows that have expired.
func (v *View) LookUp(found []uint32, ids []byte) {
	if v.Table != nil {
		v.Table.LookUp(found, ids)
	}
	for i := 0; i < len(found) && (v.Table == nil || v.Floor > 0); i++ {
		if v.Table == nil || found[i] != Absent && v.Table.label(found[i]).Written < v.Floor {
			found[i] = Absent
		}
	}
}

// row returns the ith, where it lies or in room.
func (v *View) row(room []float32, found []uint32, ids []byte, i int) []float32 {
	if v.Table != nil {
		v.Table.Values.warm(found, i)
	}
	switch {
	case found[i] == Absent:
		v.Init.Fill(room, le.Uint64(ids[8*i:]))
	case v.Init.Type == 0:
		return optimize.Floats(v.Table.Values.Cell(found[i]))
	default:
		widen(v.Init.Type, room, v.Table.Values.Cell(found[i]))
	}
	return room
}

func (v *View) begin(found []uint32, ids []byte) {
	v.LookUp(found, ids)
	for i := -ahead; i < 0 && v.Table != nil; i++ {
		v.Table.Values.warm(found, i)
	}
}

// Read writes a row for each element of found to out, and sets found as LookUp does.
func (v *View) Read(out []float32, found []uint32, ids []byte) {
	v.begin(found, ids)
	for i := range found {
		to := out[i*v.Width:][:v.Width]
		if from := v.row(to, found, ids, i); &from[0] != &to[0] {
			copy(to, from)
		}
	}
}

// Sum is Read that writes one row for each bag. ends has a uint16 for each, and weights is empty or has a float32 for each id.
func (v *View) Sum(out, room []float32, found []uint32, ids, ends, weights []byte) {
	v.begin(found, ids)
	for i := 0; len(ends) > 0; ends, out = ends[2:], out[v.Width:] {
		clear(out[:v.Width])
		for ; i < min(int(le.Uint16(ends)), len(found)); i++ {
			weight := float32(1)
			if len(weights) > 0 {
				weight = math.Float32frombits(le.Uint32(weights[4*i:]))
			}
			optimize.AddScaled(out, v.row(room, found, ids, i), weight)
		}
	}
}
