package verbs

// #cgo noescape pn_poll_cqs
// #cgo nocallback pn_poll_cqs
// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"syscall"
	"unsafe"
)

// A Status is how a request ended.
type Status uint32

// The statuses that have a usual cause.
const (
	Success         Status = C.PN_IBV_WC_SUCCESS
	LocalLength     Status = C.PN_IBV_WC_LOC_LEN_ERR
	LocalProtection Status = C.PN_IBV_WC_LOC_PROT_ERR
	Flushed         Status = C.PN_IBV_WC_WR_FLUSH_ERR
	RemoteInvalid   Status = C.PN_IBV_WC_REM_INV_REQ_ERR
	RemoteAccess    Status = C.PN_IBV_WC_REM_ACCESS_ERR
	RemoteOperation Status = C.PN_IBV_WC_REM_OP_ERR
	RetriesExceeded Status = C.PN_IBV_WC_RETRY_EXC_ERR
)

// String is the library's name for the status.
func (s Status) String() string { return C.GoString(C.pn_wc_status_str(C.uint32_t(s))) }

// A Completion is the end of one request.
type Completion struct{ wc C.struct_pn_ibv_wc }

// ID is the request's.
func (c *Completion) ID() uint64 { return uint64(c.wc.wr_id) }

// Status is how the request ended.
func (c *Completion) Status() Status { return Status(c.wc.status) }

// QP is the number of the queue pair.
func (c *Completion) QP() uint32 { return uint32(c.wc.qp_num) }

// Len is the length of a message that was received.
func (c *Completion) Len() int { return int(c.wc.byte_len) }

// VendorError is the device's own code for a failure.
func (c *Completion) VendorError() uint32 { return uint32(c.wc.vendor_err) }

// Immediate is what came with a message, as the sender gave it.
func (c *Completion) Immediate() uint32 { return uint32(c.wc.imm_data) }

// CQs are the completion queues of a device, on one completion channel. Room is made by adding
// a queue, because a driver that fails to enlarge one may leave it unusable.
type CQs struct {
	device  *Device
	queues  []*C.struct_pn_ibv_cq
	channel *C.struct_pn_ibv_comp_channel
}

// NewCQs makes the channel, with no queue yet.
func (d *Device) NewCQs() (*CQs, error) {
	channel, errno := C.pn_create_comp_channel(d.context)
	if channel == nil {
		return nil, refused(errno)
	}
	q := &CQs{device: d, channel: channel}
	if err := syscall.SetNonblock(q.Fd(), true); err != nil {
		return nil, errors.Join(err, q.Close())
	}
	return q, nil
}

// Add makes a queue with room for at least so many completions. The seed chooses the interrupt that it raises.
func (q *CQs) Add(entries, seed int) error {
	vector := seed % max(int(q.device.context.num_comp_vectors), 1)
	cq, errno := C.pn_create_cq(q.device.context, C.int(entries), nil, q.channel, C.int(vector))
	if cq != nil {
		q.queues = append(q.queues, cq)
		return nil
	}
	if errors.Is(errno, syscall.EIO) { // erdma says so of every refusal.
		return fmt.Errorf("%w, perhaps for %w", errno, syscall.ENOMEM)
	}
	return refused(errno)
}

// RemoveLast destroys the queue that was added last, after its queue pairs.
func (q *CQs) RemoveLast() error {
	last := q.queues[len(q.queues)-1]
	q.queues = q.queues[:len(q.queues)-1]
	return released(C.pn_destroy_cq(last))
}

// Fd becomes readable at the first completion after [CQs.Arm].
func (q *CQs) Fd() int { return int(q.channel.fd) }

// Poll fills the start of into, and returns how many completions it put there.
func (q *CQs) Poll(into []Completion) (int, error) {
	n := C.pn_poll_cqs((*C.uintptr_t)(unsafe.Pointer(unsafe.SliceData(q.queues))), C.int(len(q.queues)), C.int(len(into)), &unsafe.SliceData(into).wc)
	if n < 0 {
		return 0, syscall.EIO
	}
	return int(n), nil
}

// Arm asks for a signal on Fd.
func (q *CQs) Arm() error {
	return check(C.pn_req_notify_cqs(unsafe.SliceData(q.queues), C.int(len(q.queues))))
}

// Clear consumes the signals on Fd.
func (q *CQs) Clear() { C.pn_clear_cq_events(q.channel) }

// Close frees the channel, after its queues.
func (q *CQs) Close() error { return released(C.pn_destroy_comp_channel(q.channel)) }
