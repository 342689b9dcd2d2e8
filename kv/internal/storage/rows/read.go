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
	t := v.Table
	if t == nil || t.rows == 0 {
		for i := range found {
			found[i] = Absent
		}
		return
	}
	if t.LookUp(found, ids); t.label(t.oldest).Written >= v.Floor {
		return
	}
	for i, row := range found {
		if row != Absent && t.label(row).Written < v.Floor {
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

// Sum is Read that writes one row for each bag. The first begins at the ith id, and ends has a uint16 for each.
// weights is empty, or has a float32 for each id.
func (v *View) Sum(out, room []float32, found []uint32, i int, ids, ends, weights []byte) {
	found = found[:le.Uint16(ends[len(ends)-2:])]
	if i < len(found) {
		v.begin(found[i:], ids[8*i:])
	}
	for ; len(ends) > 0; ends, out = ends[2:], out[v.Width:] {
		clear(out[:v.Width])
		for ; i < int(le.Uint16(ends)); i++ {
			weight := float32(1)
			if len(weights) > 0 {
				weight = math.Float32frombits(le.Uint32(weights[4*i:]))
			}
			optimize.AddScaled(out, v.row(room, found, ids, i), weight)
		}
	}
}
