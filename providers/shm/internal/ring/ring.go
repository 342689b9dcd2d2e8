// Package ring is a byte stream from one producer to one consumer, in memory that
// both can see.
//
// The stream is a sequence of records, and each has a cell of one cache line. A
// short record lies in its cell, so that it costs the consumer one cache miss.
// A long one lies in the data area. Neither side trusts what the other wrote.
package ring

import (
	"errors"
	"sync/atomic"
	"unsafe"
)

const (
	lineSize   = 64
	inlineSize = lineSize - 8
	cellCount  = 256

	// dataSize fits a core's second-level cache beside the bytes being copied.
	dataSize = 256 << 10

	// maxRecord lets the consumer copy one record while the producer fills the next.
	maxRecord = 32 << 10
)

// ErrCorrupt means that the other side broke the ring's rules.
var ErrCorrupt = errors.New("the shared ring is corrupt")

type cell struct {
	head   atomic.Uint64 // the record's number, from 1, and above it the length
	inline [inlineSize]byte
}

// A Flag has two cache lines to itself, because processors fetch them in pairs.
type Flag struct {
	atomic.Uint64
	_ [2*lineSize - 8]byte
}

// A Ring is the shared memory. All zeros is an empty ring.
type Ring struct {
	data  [dataSize]byte
	cells [cellCount]cell

	consumed Flag // a position

	// Asleep is set by a consumer that wants to be woken, and cleared by the waker.
	Asleep Flag

	// Starved is set by the producer while it has found the ring full.
	Starved Flag
}

// Size is the length of a ring's memory.
const Size = int(unsafe.Sizeof(Ring{}))

// At returns the ring in mem, which is page-aligned and Size long.
func At(mem []byte) *Ring { return (*Ring)(unsafe.Pointer(&mem[:Size][0])) }

// A position counts records, and bytes of the data area. Both wrap.
type position struct{ cells, data uint32 }

func (p position) pack() uint64 { return uint64(p.cells) | uint64(p.data)<<32 }

func unpack(word uint64) position { return position{uint32(word), uint32(word >> 32)} }

// after returns the position that follows a record of n bytes.
func (p position) after(n int) position {
	if n > inlineSize {
		p.data += uint32(n+lineSize-1) &^ (lineSize - 1)
	}
	p.cells++
	return p
}

// A Producer is the writing side.
type Producer struct {
	Ring    *Ring
	at      position
	seen    position // the consumer's, when last read
	starved bool
}

// room is the longest record that fits now.
func (p *Producer) room() int {
	if p.at.cells-p.seen.cells >= cellCount {
		return 0
	}
	free := dataSize - int(p.at.data-p.seen.data)
	return max(inlineSize, min(free, dataSize-int(p.at.data%dataSize), maxRecord))
}

// Write takes as much as fits.
func (p *Producer) Write(parts [][]byte) (int, error) {
	left := 0
	for _, part := range parts {
		left += len(part)
	}
	var part []byte
	written := 0
	for left > 0 {
		n := min(left, p.room())
		if n < min(left, maxRecord) {
			// The consumer's line is read only here, so that it stays in its cache.
			if err := p.look(); err != nil {
				return written, err
			}
			n = min(left, p.room())
		}
		if n < left && n <= inlineSize {
			if p.starved {
				return written, nil
			}
			// Pairs with the consumer's store of consumed: it sees the flag, or the next look sees room.
			p.starved = true
			p.Ring.Starved.Store(1)
			continue
		}
		c := &p.Ring.cells[p.at.cells%cellCount]
		record := c.inline[:]
		if n > inlineSize {
			record = p.Ring.data[p.at.data%dataSize:]
		}
		for record = record[:n]; len(record) > 0; {
			for len(part) == 0 {
				part, parts = parts[0], parts[1:]
			}
			copied := copy(record, part)
			record, part = record[copied:], part[copied:]
		}
		p.at = p.at.after(n)
		// Pairs with the load in Read, and publishes the record.
		c.head.Store(uint64(p.at.cells) | uint64(n)<<32)
		written, left = written+n, left-n
	}
	if p.starved {
		p.starved = false
		p.Ring.Starved.Store(0)
	}
	return written, nil
}

func (p *Producer) look() error {
	seen := unpack(p.Ring.consumed.Load())
	if p.at.cells-seen.cells > cellCount || p.at.data-seen.data > dataSize || seen.data%lineSize != 0 {
		return ErrCorrupt
	}
	p.seen = seen
	return nil
}

// A Consumer is the reading side.
type Consumer struct {
	Ring *Ring
	at   position
	rest []byte // of the record before at
}

// Unread is what is left of the present record, or else the length of the next.
func (c *Consumer) Unread() int {
	if len(c.rest) > 0 {
		return len(c.rest)
	}
	if head := c.Ring.cells[c.at.cells%cellCount].head.Load(); uint32(head) == c.at.cells+1 {
		return int(head >> 32) // Read checks it.
	}
	return 0
}

// Read copies out as much as has arrived and fits.
func (c *Consumer) Read(p []byte) (int, error) {
	read := 0
	for read < len(p) {
		if len(c.rest) == 0 {
			cell := &c.Ring.cells[c.at.cells%cellCount]
			// Pairs with the store in Write. The length is read once, and then checked.
			head := cell.head.Load()
			if uint32(head) != c.at.cells+1 {
				break
			}
			n, start := int(head>>32), int(c.at.data%dataSize)
			switch {
			case n == 0 || n > maxRecord || n > inlineSize && n > dataSize-start:
				return read, ErrCorrupt
			case n <= inlineSize:
				c.rest = cell.inline[:n]
			default:
				c.rest = c.Ring.data[start : start+n]
			}
			c.at = c.at.after(n)
		}
		n := copy(p[read:], c.rest)
		read += n
		if c.rest = c.rest[n:]; len(c.rest) == 0 {
			c.Ring.consumed.Store(c.at.pack())
		}
	}
	return read, nil
}
