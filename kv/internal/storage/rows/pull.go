package rows

import "github.com/pinion-ps/pinion/kv/internal/optimize"

// Read looks up an id for each element of found, and copies the rows that exist to out.
// It changes nothing in the table, so several calls may run at once.
func (t *Table) Read(out []byte, found []uint32, ids []byte) {
	t.lookUpAll(found, ids)
	for i := -ahead; i < len(found); i++ {
		t.Values.warm(found, i)
		if i >= 0 && found[i] != Absent {
			copy(out[i*4*t.Width:], t.Values.cell(found[i]))
		}
	}
}

// ReadAbsent completes Read: it makes the rows that were absent, and copies them to out.
// If there is no room for one, it gives that row's first values all the same.
func (t *Table) ReadAbsent(out []byte, found []uint32, ids []byte) {
	size := 4 * t.Width
	_ = t.addAbsent(found, ids, func(i int) {
		if row := found[i]; row == Absent {
			t.Init.Fill(optimize.Floats(out[i*size:][:size]), le.Uint64(ids[8*i:]))
		} else {
			copy(out[i*size:], t.Values.cell(row))
		}
	})
}
