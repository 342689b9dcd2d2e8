// Package box finds the bytes of a slice within its tensor.
package box

import (
	"encoding/binary"
	"iter"
	"slices"
)

// A Box is runs of one length at regular distances. Its bytes, put end to end, are the slice in C order.
type Box struct {
	origin, run int64
	dims        []dim // innermost first
}

type dim struct{ count, stride int64 }

// New returns the box of a slice, which is not empty and lies within its tensor. It reports false if the slice does not consist of whole bytes.
func New(elementBits int, whole, start, shape []int64) (b Box, ok bool) {
	stride := int64(elementBits)
	b.run = stride
	for i, length := range slices.Backward(shape) {
		switch last := len(b.dims) - 1; {
		case length == 1:
		case last < 0 && b.run == stride:
			b.run *= length
		case last >= 0 && b.dims[last].count*b.dims[last].stride == stride:
			b.dims[last].count *= length
		default:
			b.dims = append(b.dims, dim{length, stride})
		}
		b.origin, stride = b.origin+start[i]*stride, stride*whole[i]
	}
	odd := b.origin | b.run
	for i := range b.dims {
		odd |= b.dims[i].stride
		b.dims[i].stride /= 8
	}
	b.origin, b.run = b.origin/8, b.run/8
	return b, odd%8 == 0
}

// Before is how many of the box's bytes lie before an offset in the tensor.
func (b Box) Before(offset int64) int64 {
	runs, rest := int64(0), max(offset-b.origin, 0)
	for _, d := range slices.Backward(b.dims) {
		i := min(rest/d.stride, d.count-1)
		runs, rest = runs*d.count+i, rest-i*d.stride
	}
	return runs*b.run + min(rest, b.run)
}

// Offset is where in the tensor the box's nth byte lies.
func (b Box) Offset(n int64) int64 {
	offset, runs := b.origin+n%b.run, n/b.run
	for _, d := range b.dims {
		offset, runs = offset+runs%d.count*d.stride, runs/d.count
	}
	return offset
}

// Contiguous reports whether n bytes of the box, from the one at from, are neighbours in the tensor.
func (b Box) Contiguous(from int64, n int) bool { return from%b.run+int64(n) <= b.run }

// Runs cuts p, which stands for the box's bytes from the one at from, into pieces that are contiguous in the tensor. It gives each with its offset there.
func (b Box) Runs(from int64, p []byte) iter.Seq2[int64, []byte] {
	return func(yield func(int64, []byte) bool) {
		for len(p) > 0 {
			row := dim{count: 1}
			if len(b.dims) > 0 {
				row = b.dims[0]
			}
			skip := from % b.run
			offset := b.Offset(from) - skip
			for left := row.count - from/b.run%row.count; left > 0 && len(p) > 0; left-- {
				n := min(b.run-skip, int64(len(p)))
				if !yield(offset+skip, p[:n]) {
					return
				}
				p, from, offset, skip = p[n:], from+n, offset+row.stride, 0
			}
		}
	}
}

// Append encodes the box.
func (b Box) Append(to []byte) []byte {
	to = binary.AppendUvarint(binary.AppendUvarint(to, uint64(b.origin)), uint64(b.run))
	for _, d := range b.dims {
		to = binary.AppendUvarint(binary.AppendUvarint(to, uint64(d.count)), uint64(d.stride))
	}
	return to
}

// Parse decodes a box. It reports false unless the runs are in order, do not overlap, and end within limit bytes.
func Parse(text []byte, limit int64) (b Box, ok bool) {
	next := func() int64 {
		value, n := binary.Uvarint(text)
		if n <= 0 || value > uint64(limit) {
			text = nil
			return -1
		}
		text = text[n:]
		return int64(value)
	}
	b.origin, b.run = next(), next()
	span := b.run
	for ok = b.origin >= 0 && b.run > 0; ok && len(text) > 0; {
		d := dim{next(), next()}
		ok = d.count > 1 && d.stride >= span && d.count-1 <= limit/d.stride
		span, b.dims = span+(d.count-1)*d.stride, append(b.dims, d)
	}
	return b, ok && b.origin+span <= limit
}
