package verbs

// #cgo noescape pn_post_receives
// #cgo nocallback pn_post_receives
// #include "shim.h"
import "C"

const (
	// MaxReceives is the most slots that one call posts.
	MaxReceives = C.PN_MAX_RECEIVES

	// ReceiveID plus its slot's index is the ID of a receive. The ID of a send must be less.
	ReceiveID = 1 << 63
)

// An SRQ is a shared receive queue over a row of equal slots.
type SRQ struct {
	srq       *C.struct_pn_ibv_srq
	addr      C.uint64_t
	size, key C.uint32_t
}

// NewSRQ makes an empty queue with room for every slot of mem, which is pinned under key.
func (d *Device) NewSRQ(mem []byte, slotSize int, key uint32) (*SRQ, error) {
	var init C.struct_pn_ibv_srq_init_attr
	init.attr.max_wr, init.attr.max_sge = C.uint32_t(len(mem)/slotSize), 1
	srq, errno := C.pn_create_srq(d.pd, &init)
	if srq == nil {
		return nil, refused(errno)
	}
	return &SRQ{srq: srq, addr: address(mem), size: C.uint32_t(slotSize), key: C.uint32_t(key)}, nil
}

// Post gives the device from 1 to [MaxReceives] slots. It is safe for concurrent use.
func (q *SRQ) Post(slots []int32) error {
	return check(C.pn_post_receives(q.srq, ReceiveID, q.addr, q.size, q.key, (*C.int32_t)(&slots[0]), C.int(len(slots))))
}

// Close frees the queue, after its queue pairs.
func (q *SRQ) Close() error { return released(C.pn_destroy_srq(q.srq)) }
