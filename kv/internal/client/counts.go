package client

import (
	"context"
	"encoding/binary"

	"github.com/pinion-ps/pinion/kv/internal/tensor"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// counts has how many rounds of each key the worker has started. It keeps those of the last keys,
// and leaves older ones with their home servers; package round says how they are dropped there.
type counts struct {
	recent, older map[string]*uint64
	forgetful     bool // a key that is in neither may have had rounds
	users         int  // calls that rely on the keys that they have recalled
}

// find returns nil for a key that it does not have, and makes any other a recent one.
func (n *counts) find(key string) *uint64 {
	count := n.recent[key]
	if count == nil {
		if count = n.older[key]; count != nil {
			delete(n.older, key)
			n.recent[key] = count
		}
	}
	return count
}

func (n *counts) next(key string) uint64 {
	count := n.find(key)
	if count == nil {
		count = new(uint64)
		n.recent[key] = count
	}
	*count++
	return *count - 1
}

// recallCounts makes sure that the worker has those of some tensors, until the caller lowers the result's users. It may drop the mutex.
func (c *Client) recallCounts(ctx context.Context, tensors []tensor.Tensor) (*counts, error) {
	n := c.generation.counts
	if len(n.recent) >= wire.RoundKeys && n.users == 0 && !c.fenced.Busy() {
		c.forgetCounts(n)
	}
	n.users++
	var questions []question
	for i := 0; n.forgetful && i < len(tensors); i++ {
		if key := tensors[i].Key; n.find(key) == nil {
			questions = append(questions, question{server: c.home(key), key: key})
		}
	}
	if questions == nil {
		return n, nil
	}
	k, _ := c.newCall(wire.Recall, 0) // The round itself counts towards what is in flight.
	answers, err := k.ask(ctx, questions...)
	for i, answer := range answers {
		if len(answer) != 8 {
			return n, wire.Malformed("reply")
		}
		if key := questions[i].key; n.find(key) == nil {
			n.recent[key] = new(binary.LittleEndian.Uint64(answer))
		}
	}
	return n, err
}

func (c *Client) forgetCounts(n *counts) {
	for _, s := range c.servers {
		// The count of a round that is under way, or may be announced again, must not start again.
		for _, r := range append(s.session.Pending(), s.suspended...) {
			if r != nil {
				n.find(r.key)
			}
		}
		s.finished.each(func(header *wire.Request, _ []byte) { n.find(string(header.Key)) })
	}
	for key, count := range n.older {
		c.home(key).queue(wire.Request{Op: wire.Forget, Seq: *count}, key, nil)
		n.forgetful = true
	}
	n.older, n.recent = n.recent, map[string]*uint64{}
}
