package rows

import (
	"math/bits"
	"unsafe"
)

// A scan goes through the hashes, so it meets an id once however the rows move and the index grows. It cuts them into buckets, and takes
// those in the order of their reversed bits. In plain order, the ids would pile up at one end of an index that they were written back to.

const (
	rowsPerBucket = 32

	// A page ends when it has looked at so many buckets, or at so many rows.
	pageBuckets = 16 << 10
	pageRows    = 32 << 10
)

// A Place is how far a scan has come. It begins at the zero Place.
type Place struct {
	Bits   uint8  `json:"bits,omitempty"` // of a bucket's number
	Bucket uint32 `json:"bucket,omitempty"`
	Offset uint32 `json:"offset,omitempty"` // among its hashes
}

// Valid reports whether a scan can have come there.
func (p Place) Valid() bool {
	return p.Bits < 32 && p.Bucket < 1<<p.Bits && uint64(p.Offset) < 1<<(32-p.Bits)
}

// Scan returns up to most ids of rows that were written after a time, and moves the place on. It reports whether that was the end.
// It goes beyond most only for ids that share a hash.
func (t *Table) Scan(p *Place, after Time, most int) (ids []uint64, done bool) {
	if *p == (Place{}) {
		p.Bits = uint8(bits.Len(uint(t.rows / rowsPerBucket)))
	}
	var rows []uint32
	size := uint64(1) << (32 - p.Bits)
	for buckets, seen, span := 0, 0, size; buckets < pageBuckets && seen < pageRows && p.Bucket < 1<<p.Bits; buckets++ {
		from, had := uint64(bits.Reverse32(p.Bucket))+uint64(p.Offset), len(ids)
		span = min(span, size-uint64(p.Offset))
		rows = t.index.between(rows[:0], from, from+span, after)
		for _, row := range rows {
			prefetch(unsafe.Pointer(t.label(row)), labelSize)
		}
		for _, row := range rows {
			if l := t.label(row); l.Written > after {
				ids = append(ids, l.ID)
			}
		}
		switch {
		case len(ids) > most && had > 0:
			return ids[:had], false
		case len(ids) > most && span > 1:
			ids, span = ids[:0], span/2
		case uint64(p.Offset)+span < size:
			p.Offset, seen = p.Offset+uint32(span), seen+len(rows)
		default:
			p.Bucket, p.Offset, span, seen = p.Bucket+1, 0, size, seen+len(rows)
		}
	}
	return ids, p.Bucket == 1<<p.Bits
}
