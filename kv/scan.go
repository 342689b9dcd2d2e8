package kv

import (
	"context"
	"iter"

	"github.com/pinion-ps/pinion/kv/internal/client"
)

// Now is a cursor from which a scan gives no rows, and only a cursor for what is written later.
const Now = client.Now

// A RowBatch is a page of a scan. A copy of the table keeps up by taking each one's fields in order.
type RowBatch struct {
	// Reset says that the whole table follows, so a copy drops what it has. That is so at the start, and whenever the
	// servers cannot say what has changed: too many rows have gone, or the table, its history or the number of servers is another.
	Reset bool

	Gone []uint64 // ids whose rows were deleted, were evicted or have expired
	IDs  []uint64
	Rows []float32

	// Cursor is where to go on, in any process and after any time. Once a scan is Done, it leads to the changes since that began.
	Cursor string
	Done   bool
}

// NextRows returns the batch that follows a cursor. From the empty one, a scan has the whole table.
//
// Writes go on meanwhile. A scan has an id at most once after its last Reset, and has every write that was
// acknowledged before it began, or a later one. Whatever it lacks of those under way is in the next.
func (c *Client) NextRows(ctx context.Context, t Table, cursor string) (RowBatch, error) {
	if err := t.check(0, 0); err != nil {
		return RowBatch{}, err
	}
	b, err := c.client.NextRows(ctx, t.Key, t.Width, t.init(), cursor)
	return RowBatch(b), err
}

// ScanRows calls [Client.NextRows] until that is Done, or has failed.
func (c *Client) ScanRows(ctx context.Context, t Table, cursor string) iter.Seq2[RowBatch, error] {
	return func(yield func(RowBatch, error) bool) {
		for b, err := c.NextRows(ctx, t, cursor); yield(b, err) && err == nil && !b.Done; {
			b, err = c.NextRows(ctx, t, b.Cursor)
		}
	}
}
