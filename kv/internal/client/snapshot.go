package client

import (
	"slices"
	"sync"

	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A checkpoint must hold each push wholly or not at all, on every server. To get that, the servers
// ask each client to mark a point between two of its calls. The client sends the mark to all servers
// at once, and they save the writes that came before it. Package storage has the servers' side.
type snapshot struct {
	asked, marked wire.Epoch // the latest of each
	together      int        // calls that are being posted, and callers of Together: no mark is sent meanwhile
}

// askedToMark marks a snapshot now, or tells the servers that the mark will come when it can.
func (c *Client) askedToMark(epoch wire.Epoch) {
	c.snapshot.asked = max(c.snapshot.asked, epoch)
	c.mark()
	for _, s := range c.servers {
		if c.snapshot.marked != c.snapshot.asked {
			s.notify(wire.Request{Op: wire.Mark, Flags: wire.FlagGivenUp, Seq: uint64(c.snapshot.asked)}, nil)
		}
	}
}

// mark sends the mark that is due, unless the client is within a call, or has requests waiting for a server to come back.
func (c *Client) mark() {
	waits := func(s *connection) bool { return s.attempt == nil && s.session.Err() == nil }
	if c.snapshot.marked == c.snapshot.asked || c.snapshot.together > 0 || slices.ContainsFunc(c.servers, waits) {
		return
	}
	c.snapshot.marked = c.snapshot.asked
	for _, s := range c.servers {
		s.markUpTo(c.snapshot.marked)
	}
}

func (s *connection) markUpTo(epoch wire.Epoch) {
	if epoch > s.marked && s.attempt != nil {
		s.marked = epoch
		s.notify(wire.Request{Op: wire.Mark, Seq: uint64(epoch)}, nil)
	}
}

// Together sends no mark until end is called, so that a checkpoint has all writes from now until then, or none.
func (c *Client) Together() (end func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.snapshot.together++
	return sync.OnceFunc(func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.snapshot.together--
		c.mark()
	})
}
