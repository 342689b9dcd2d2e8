package rows

import "github.com/pinion-ps/pinion/kv/internal/optimize"

// Read copies a row for each element of found to out, and sets found as LookUp does. An id that has no row reads as its first values.
// It changes nothing in the table, so several calls may run at once.
func (t *Table) Read(out []byte, found []uint32, ids []byte) {
	t.LookUp(found, ids)
	size := 4 * t.Width
	for i := -ahead; i < len(found); i++ {
		t.Values.warm(found, i)
		switch {
		case i < 0:
		case found[i] == Absent:
			t.Init.Fill(optimize.Floats(out[i*size:][:size]), le.Uint64(ids[8*i:]))
		default:
			copy(out[i*size:], t.Values.Cell(found[i]))
		}
	}
}
