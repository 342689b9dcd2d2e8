package verbs

// #cgo noescape pn_poll_cq
// #cgo nocallback pn_poll_cq
// #include "shim.h"
import "C"

import (
	"errors"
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

// A CQ is a completion queue with its own completion channel.
type CQ struct {
	cq      *C.struct_pn_ibv_cq
	channel *C.struct_pn_ibv_comp_channel
}

// NewCQ makes a queue with room for at least the given number of completions.
func (d *Device) NewCQ(entries int) (*CQ, error) {
	channel, errno := C.pn_create_comp_channel(d.context)
	if channel == nil {
		return nil, refused(errno)
	}
	cq, errno := C.pn_create_cq(d.context, C.int(entries), nil, channel, 0)
	if cq == nil {
		C.pn_destroy_comp_channel(channel)
		return nil, refused(errno)
	}
	q := &CQ{cq: cq, channel: channel}
	if err := syscall.SetNonblock(q.Fd(), true); err != nil {
		return nil, errors.Join(err, q.Close())
	}
	return q, nil
}

// Fd becomes readable at the first completion after [CQ.Arm].
func (q *CQ) Fd() int { return int(q.channel.fd) }

// Resize changes the queue's room and keeps its contents.
func (q *CQ) Resize(entries int) error { return check(C.pn_resize_cq(q.cq, C.int(entries))) }

// Poll fills the start of into, and returns how many completions it put there.
func (q *CQ) Poll(into []Completion) (int, error) {
	n := C.pn_poll_cq(q.cq, C.int(len(into)), (*C.struct_pn_ibv_wc)(unsafe.Pointer(unsafe.SliceData(into))))
	if n < 0 {
		return 0, syscall.EIO
	}
	return int(n), nil
}

// Arm asks for one signal on Fd.
func (q *CQ) Arm() error { return check(C.pn_req_notify_cq(q.cq)) }

// Clear consumes the signals on Fd.
func (q *CQ) Clear() { C.pn_clear_cq_events(q.channel) }

// Close frees the queue, after its queue pairs.
func (q *CQ) Close() error {
	return errors.Join(released(C.pn_destroy_cq(q.cq)), released(C.pn_destroy_comp_channel(q.channel)))
}
