//go:build cgo

package ibverbs

import (
	"encoding/binary"

	"github.com/pinion-ps/pinion/providers/ibverbs/internal/verbs"
)

const endOfChain = -1

// A chain is a queue of receive slots, linked through their receiver.
type chain struct{ head, tail int32 }

var emptyChain = chain{endOfChain, endOfChain}

// A receiver is the receive slots of a device. A slot is either posted or on one
// chain, and its entries here belong to the owner of that chain.
type receiver struct {
	srq      *verbs.SRQ
	mem      []byte
	slotSize int
	next     []int32
	length   []int // of the message in a slot, with its tag
}

func newReceiver(srq *verbs.SRQ, mem []byte, slotSize int) *receiver {
	n := len(mem) / slotSize
	return &receiver{srq: srq, mem: mem, slotSize: slotSize, next: make([]int32, n), length: make([]int, n)}
}

func (r *receiver) slot(i int32) []byte { return r.mem[int(i)*r.slotSize:][:r.slotSize] }

func (r *receiver) tag(i int32) uint64 { return binary.LittleEndian.Uint64(r.slot(i)) }

func (r *receiver) payload(i int32) []byte { return r.slot(i)[tagSize:r.length[i]] }

func (r *receiver) push(c *chain, i int32, length int) {
	r.next[i], r.length[i] = endOfChain, length
	if c.head == endOfChain {
		c.head = i
	} else {
		r.next[c.tail] = i
	}
	c.tail = i
}

func (r *receiver) pop(c *chain) int32 {
	i := c.head
	if c.head = r.next[i]; c.head == endOfChain {
		*c = emptyChain
	}
	return i
}

// post gives the slots of c to the device, without their tags.
func (r *receiver) post(c chain) error {
	var batch [verbs.MaxReceives]int32
	for c != emptyChain {
		n := 0
		for ; n < len(batch) && c != emptyChain; n++ {
			batch[n] = r.pop(&c)
			clear(r.slot(batch[n])[:tagSize])
		}
		if err := r.srq.Post(batch[:n]); err != nil {
			return err
		}
	}
	return nil
}

func (r *receiver) postAll() error {
	all := emptyChain
	for i := range int32(len(r.next)) {
		r.push(&all, i, 0)
	}
	return r.post(all)
}

// stranded finds the slots that a destroyed queue pair took and never completed.
// Soft-RoCE forgets a half-received message, and other drivers discard completions
// along with their queue pair. Unless its tag gave such a slot away, every peer
// that died in mid-message would shrink the queue for good.
func (r *receiver) stranded(tag uint64) chain {
	found := emptyChain
	for i := range int32(len(r.next)) {
		if r.tag(i) == tag {
			r.push(&found, i, 0)
		}
	}
	return found
}
