package verbs

// #cgo noescape pn_post
// #cgo nocallback pn_post
// #include "shim.h"
import "C"

import (
	"syscall"
	"unsafe"
)

// An Opcode is what a request does.
type Opcode uint32

// The opcodes. A message always has immediate data.
const (
	Send         Opcode = C.PN_IBV_WR_SEND_WITH_IMM
	Write        Opcode = C.PN_IBV_WR_RDMA_WRITE
	WriteWithImm Opcode = C.PN_IBV_WR_RDMA_WRITE_WITH_IMM
	Read         Opcode = C.PN_IBV_WR_RDMA_READ
	Receive      Opcode = C.PN_RECEIVE
)

// A Request is one entry of a queue. Its memory is pinned under Key until it completes.
type Request struct {
	ID, Addr, RemoteAddr uint64
	Len                  int
	Key, RemoteKey       uint32
	Immediate            uint32
	Opcode               Opcode
	Signal               bool
}

// A Chain is requests for any queue pairs of a device, which one call into C posts.
type Chain struct {
	// Posts counts those calls, and Sends the requests that were not receives.
	Posts, Sends int

	count, inlined int
	requests       [C.PN_MAX_CHAIN]C.struct_pn_request
	inline         [32 * maxInline]byte
}

// Len is the number of requests that have been added, and the index of the next.
func (c *Chain) Len() int { return c.count }

// Fits reports whether so many more can be added, of which one may be inline.
func (c *Chain) Fits(n int) bool {
	return c.count+n <= len(c.requests) && c.inlined+maxInline <= len(c.inline)
}

// Add adds a request.
func (c *Chain) Add(q *QP, r *Request) {
	made := &c.requests[c.count]
	made.qp, made.qp_num = C.uintptr_t(uintptr(unsafe.Pointer(q.qp))), C.uint32_t(q.Number)
	made.id, made.addr, made.remote_addr = C.uint64_t(r.ID), C.uint64_t(r.Addr), C.uint64_t(r.RemoteAddr)
	made.length, made.lkey, made.rkey, made.imm = C.uint32_t(r.Len), C.uint32_t(r.Key), C.uint32_t(r.RemoteKey), C.uint32_t(r.Immediate)
	made.opcode, made.flags, made.refusal = C.uint32_t(r.Opcode), 0, 0
	if r.Signal {
		c.Signal(c.count)
	}
	if c.count++; r.Opcode != Receive {
		c.Sends++
	}
}

// AddInline is Add for a request whose bytes go with it. It returns those for the caller to fill.
func (c *Chain) AddInline(q *QP, r *Request) []byte {
	r.Addr = uint64(c.inlined)
	c.Add(q, r)
	if r.Len > 0 {
		c.requests[c.count-1].flags |= C.PN_IBV_SEND_INLINE
	}
	c.inlined += r.Len
	return c.inline[r.Addr:c.inlined]
}

// Signal has the ith request make a completion.
func (c *Chain) Signal(i int) { c.requests[i].flags |= C.PN_IBV_SEND_SIGNALED }

// Post hands the device all requests, and calls refused for each queue pair that did not take its own.
func (c *Chain) Post(refused func(qp uint32, err error)) {
	n := c.count
	c.count, c.inlined, c.Posts = 0, 0, c.Posts+1
	if C.pn_post(&c.requests[0], C.int(n), (*C.uint8_t)(&c.inline[0])) == 0 {
		return
	}
	for _, r := range c.requests[:n] {
		if r.refusal != 0 {
			refused(uint32(r.qp_num), syscall.Errno(r.refusal))
		}
	}
}
