package tensorfile

import (
	"iter"
	"slices"
)

// A box is the part of an array that starts at a corner and has an extent along
// each axis. The functions here find a box's bytes and reorder them.

// leafElements is the size of box that transpose copies without cutting it again.
// It trades the cost of a cut for cache misses.
const leafElements = 256

func volume(extent []int64) int64 {
	n := int64(1)
	for _, length := range extent {
		n *= length
	}
	return n
}

func reversed(s []int64) []int64 {
	s = slices.Clone(s)
	slices.Reverse(s)
	return s
}

// strides gives the distance in bytes between neighbours on each axis, in C order.
func strides(dims []int64, width int64) []int64 {
	s := make([]int64, len(dims))
	for i := range s {
		s[i] = volume(dims[i+1:]) * width
	}
	return s
}

// advance steps an index in C order, and reports false when it has wrapped to zero.
func advance(index, step, limit []int64) bool {
	for i := len(index) - 1; i >= 0; i-- {
		if index[i] += step[i]; index[i] < limit[i] {
			return true
		}
		index[i] = 0
	}
	return false
}

// runs yields the contiguous runs of a box within an array in C order: where each
// lies in the array, and its part of packed, which holds them end to end.
func runs(packed []byte, width int64, dims, corner, extent []int64) iter.Seq2[int64, []byte] {
	return func(yield func(int64, []byte) bool) {
		// A run spans the axes that the box covers whole, and the one before them.
		axis := len(dims) - 1
		for axis > 0 && extent[axis] == dims[axis] {
			axis--
		}
		stride, ones := strides(dims, width), slices.Repeat([]int64{1}, axis)
		index, length := make([]int64, len(dims)), extent[axis]*stride[axis]
		for more, rest := true, packed; more; more, rest = advance(index[:axis], ones, extent), rest[length:] {
			var at int64
			for i := range index {
				at += (corner[i] + index[i]) * stride[i]
			}
			if !yield(at, rest[:length]) {
				return
			}
		}
	}
}

// transpose copies an array from Fortran order in src to C order in dst.
func transpose(dst, src []byte, width int64, dims []int64) {
	c := boxCopy{
		width:     width,
		extent:    slices.Clone(dims),
		dstStride: strides(dims, width),
		srcStride: reversed(strides(reversed(dims), width)),
	}
	c.halve(dst, src, volume(dims))
}

// A boxCopy copies a box between two arrays with different strides.
type boxCopy struct {
	width                        int64
	extent, dstStride, srcStride []int64
}

// halve cuts a box of n elements until its parts fit the cache. It cuts the axis
// whose smaller stride spans most, which keeps the runs of both orders long.
func (c *boxCopy) halve(dst, src []byte, n int64) {
	if n <= leafElements {
		c.copyAxis(dst, src, 0)
		return
	}
	var axis int
	var widest int64
	for i, length := range c.extent {
		if span := (length - 1) * min(c.dstStride[i], c.srcStride[i]); span > widest {
			axis, widest = i, span
		}
	}
	whole := c.extent[axis]
	half := whole / 2
	c.extent[axis] = half
	c.halve(dst, src, n/whole*half)
	c.extent[axis] = whole - half
	c.halve(dst[half*c.dstStride[axis]:], src[half*c.srcStride[axis]:], n/whole*(whole-half))
	c.extent[axis] = whole
}

func (c *boxCopy) copyAxis(dst, src []byte, axis int) {
	n, to, from := c.extent[axis], c.dstStride[axis], c.srcStride[axis]
	switch {
	case axis < len(c.extent)-1:
		for i := range n {
			c.copyAxis(dst[i*to:], src[i*from:], axis+1)
		}
	case c.width == 1:
		for i := range n {
			dst[i] = src[i*from]
		}
	case c.width == 2:
		for i := range n {
			*(*[2]byte)(dst[i*2:]) = [2]byte(src[i*from:])
		}
	case c.width == 4:
		for i := range n {
			*(*[4]byte)(dst[i*4:]) = [4]byte(src[i*from:])
		}
	case c.width == 8:
		for i := range n {
			*(*[8]byte)(dst[i*8:]) = [8]byte(src[i*from:])
		}
	default:
		for i := range n {
			*(*[16]byte)(dst[i*16:]) = [16]byte(src[i*from:])
		}
	}
}
