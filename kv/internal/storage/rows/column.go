package rows

import (
	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/mempool"
)

const (
	// blockSize is the most that a table takes from the pool at a time. It is a huge page: on small
	// ones, finding each row's page takes several times as long as reading the row.
	blockSize = 2 << 20

	firstBlock = 4 << 10
)

// A Column is an array of equal cells, in blocks of pool memory. Only its first block ever moves.
type Column struct {
	// Before, if set, is called before the bytes at an offset change.
	Before func(offset int64, n int)

	width, perBlock uint32
	blocks          [][]byte
	buffers         []core.Buffer
	room            int
}

func newColumn(width int) Column {
	return Column{width: uint32(width), perBlock: blockSize / uint32(width)}
}

// reserve makes room for so many cells, whose bytes are undefined.
func (c *Column) reserve(pool *mempool.Pool, cells int) error {
	for c.room < cells {
		count, size := int(c.perBlock), blockSize
		if doubled := max(2*c.room, firstBlock/int(c.width), 1); doubled < count {
			count, size = doubled, doubled*int(c.width)
		}
		buffer, err := pool.AllocScattered(size)
		if err != nil {
			return err
		}
		if c.room > 0 && c.room < int(c.perBlock) {
			copy(buffer.Bytes(), c.blocks[0])
			c.free()
		}
		c.blocks, c.buffers, c.room = append(c.blocks, buffer.Bytes()[:count*int(c.width)]), append(c.buffers, buffer), c.room+count
	}
	return nil
}

func (c *Column) free() {
	for _, b := range c.buffers {
		_ = b.Free() // They are freed here alone.
	}
	c.blocks, c.buffers, c.room = nil, nil, 0
}

func (c *Column) bytes() int64 { return int64(c.room) * int64(c.width) }

func (c *Column) cell(row uint32) []byte {
	return c.blocks[row/c.perBlock][row%c.perBlock*c.width:][:c.width]
}

// change is cell for a caller that writes it.
func (c *Column) change(row uint32) []byte {
	if c.Before != nil {
		c.Before(int64(row)*int64(c.width), int(c.width))
	}
	return c.cell(row)
}

// Read fills p from an offset in the cells laid end to end.
func (c *Column) Read(p []byte, offset int64) {
	for block := int64(c.perBlock) * int64(c.width); len(p) > 0; {
		n := copy(p, c.blocks[offset/block][offset%block:])
		p, offset = p[n:], offset+int64(n)
	}
}
