package verbs

// #include "shim.h"
import "C"

import (
	"errors"
	"syscall"
	"unsafe"
)

// A Fault is a failure that the device reports outside the completion queue.
type Fault struct {
	Text string // the library's name for it

	// If neither of these is set, the whole device has stopped.
	QP   uint32 // the queue pair that broke
	Port int    // the port that went down
}

// EventFd is readable while [Device.Faults] has something to read.
func (d *Device) EventFd() int { return int(d.context.async_fd) }

// Faults reads the waiting events, and reports those that are faults. A queue
// pair's Close waits while its fault is reported, so its number is not reused
// meanwhile. An error means that the device is gone.
func (d *Device) Faults(report func(Fault)) error {
	for {
		var event C.struct_pn_ibv_async_event
		switch err := check(C.pn_get_async_event(d.context, &event)); {
		case errors.Is(err, syscall.EAGAIN):
			return nil
		case errors.Is(err, syscall.EINTR):
			continue
		case err != nil:
			return err
		}
		text := C.GoString(C.pn_event_type_str(event.event_type))
		element := unsafe.Pointer(&event.element) // a union, which Go must not take for a pointer
		switch event.event_type {
		case C.PN_IBV_EVENT_DEVICE_FATAL, C.PN_IBV_EVENT_CQ_ERR:
			report(Fault{Text: text})
		case C.PN_IBV_EVENT_QP_FATAL, C.PN_IBV_EVENT_QP_REQ_ERR, C.PN_IBV_EVENT_QP_ACCESS_ERR:
			report(Fault{Text: text, QP: uint32((*(**C.struct_pn_ibv_qp)(element)).qp_num)})
		case C.PN_IBV_EVENT_PORT_ERR:
			report(Fault{Text: text, Port: int(*(*C.int)(element))})
		}
		C.pn_ack_async_event(&event)
	}
}
