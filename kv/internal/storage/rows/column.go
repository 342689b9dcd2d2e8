package rows

import (
	"unsafe"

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
		buffer, err := pool.Alloc(size)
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

// trim gives back the blocks, after the first, that so many cells do not need.
func (c *Column) trim(cells int) {
	for last := len(c.blocks) - 1; last > 0 && c.room-int(c.perBlock) >= cells; last-- {
		_ = c.buffers[last].Free() // They are freed here alone.
		c.blocks, c.buffers, c.room = c.blocks[:last], c.buffers[:last], c.room-int(c.perBlock)
	}
}

func (c *Column) bytes() int64 { return int64(c.room) * int64(c.width) }

// Cell returns a row's bytes where they lie.
func (c *Column) Cell(row uint32) []byte {
	return c.blocks[row/c.perBlock][row%c.perBlock*c.width:][:c.width]
}

// warm asks for the row that comes some way after the ith.
func (c *Column) warm(rows []uint32, i int) {
	if i += ahead; i < len(rows) && rows[i] != Absent {
		prefetch(unsafe.Pointer(&c.Cell(rows[i])[0]), min(uintptr(c.width), 8*cacheLine))
	}
}

// Set replaces the cells of rows.
func (c *Column) Set(rows []uint32, cells []byte) {
	for i, row := range rows {
		c.warm(rows, i)
		copy(c.Cell(row), cells[i*int(c.width):])
	}
}
