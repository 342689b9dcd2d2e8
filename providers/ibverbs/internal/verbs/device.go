package verbs

// #cgo CFLAGS: -O2 -Wall
// #cgo LDFLAGS: -ldl
// #include "shim.h"
import "C"

import (
	"errors"
	"math"
	"sync"
	"syscall"
	"unsafe"
)

// Load opens the library. It must succeed before anything else here is used.
var Load = sync.OnceValue(func() error {
	var why [512]C.char
	if C.pn_load(&why[0], C.size_t(len(why))) != 0 {
		return errors.New(C.GoString(&why[0]))
	}
	return nil
})

func check(code C.int) error {
	if code == 0 {
		return nil
	}
	return syscall.Errno(code)
}

// released is check for the calls that free something. EIO means that the device
// was removed, and the kernel has freed the object already.
func released(code C.int) error {
	if syscall.Errno(code) == syscall.EIO {
		return nil
	}
	return check(code)
}

// refused is the error of a call that gave NULL. Not every driver sets errno.
func refused(errno error) error {
	if errno == nil {
		return syscall.EINVAL
	}
	return errno
}

// Address is how a device refers to mem.
func Address(mem []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(mem)))) }

func eachDevice(visit func(name string, device unsafe.Pointer)) error {
	var count C.int
	list, errno := C.pn_get_device_list(&count)
	if list == nil {
		return refused(errno)
	}
	defer C.pn_free_device_list(list)
	for _, device := range unsafe.Slice(list, count) {
		visit(C.GoString(C.pn_get_device_name(device)), device)
	}
	return nil
}

// Devices names the devices for which the library has a driver.
func Devices() ([]string, error) {
	var names []string
	err := eachDevice(func(name string, _ unsafe.Pointer) { names = append(names, name) })
	return names, err
}

// A Device is an open device with one protection domain.
type Device struct {
	context *C.struct_pn_ibv_context
	pd      unsafe.Pointer

	entry     int // see openEntry
	entryText [16]byte

	// The most entries that each kind of queue can have.
	MaxDepth, MaxCompletions int

	// MaxReads is how many reads a queue pair can have under way, and serve.
	MaxReads int

	MaxRegion  int64 // in bytes
	MaxRegions int   // for all processes together
}

// Open opens the named device.
func Open(name string) (*Device, error) {
	d := &Device{entry: -1}
	errno := error(syscall.ENODEV)
	err := eachDevice(func(found string, device unsafe.Pointer) {
		if found == name {
			d.context, errno = C.pn_open_device(device)
		}
	})
	if err != nil {
		return nil, err
	}
	if d.context == nil {
		return nil, refused(errno)
	}
	if err := d.prepare(); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

func (d *Device) prepare() error {
	var attr C.struct_pn_ibv_device_attr
	if err := check(C.pn_query_device(d.context, &attr)); err != nil {
		return err
	}
	d.MaxDepth, d.MaxCompletions = int(attr.max_qp_wr), int(attr.max_cqe)
	d.MaxReads = int(min(attr.max_qp_rd_atom, attr.max_qp_init_rd_atom, math.MaxUint8))
	d.MaxRegion, d.MaxRegions = int64(min(attr.max_mr_size, math.MaxInt64)), int(attr.max_mr)
	pd, errno := C.pn_alloc_pd(d.context)
	if pd == nil {
		return refused(errno)
	}
	d.pd, d.entry = pd, openEntry(int(d.context.cmd_fd))
	return syscall.SetNonblock(d.EventFd(), true)
}

// Close closes the device, after everything that was made from it.
func (d *Device) Close() error {
	if d.entry >= 0 {
		_ = syscall.Close(d.entry) // It was only read.
		d.entry = -1
	}
	var err error
	if d.pd != nil {
		err = released(C.pn_dealloc_pd(d.pd))
	}
	return errors.Join(err, released(C.pn_close_device(d.context)))
}

// A Port is what the device says of one of its ports.
type Port struct {
	MTU, MaxMessage int  // in bytes
	NeedsGRH        bool // every packet to or from it must have a global route header, as on a virtual function
}

// Port fails with ENETDOWN unless the port is active.
func (d *Device) Port(number int) (Port, error) {
	var attr C.struct_pn_ibv_port_attr
	if err := check(C.pn_query_port(d.context, C.uint8_t(number), &attr)); err != nil {
		return Port{}, err
	}
	if attr.state != C.PN_IBV_PORT_ACTIVE {
		return Port{}, syscall.ENETDOWN
	}
	code := min(max(attr.active_mtu, C.PN_IBV_MTU_256), C.PN_IBV_MTU_4096)
	return Port{256 << (code - C.PN_IBV_MTU_256), int(attr.max_msg_sz), attr.flags&C.PN_IBV_QPF_GRH_REQUIRED != 0}, nil
}

// A Region is registered memory.
type Region struct {
	mr                  *C.struct_pn_ibv_mr
	LocalKey, RemoteKey uint32
}

// Register pins n bytes for local and remote access.
func (d *Device) Register(address uint64, n int) (Region, error) {
	mr, errno := C.pn_reg_mr(d.pd, C.uintptr_t(address), C.size_t(n), access())
	return newRegion(mr, errno)
}

// RegisterDMABuf is Register for memory that lies at offset in a dma-buf.
func (d *Device) RegisterDMABuf(fd int, offset uint64, mem []byte) (Region, error) {
	mr, errno := C.pn_reg_dmabuf_mr(d.pd, C.int(fd), C.uint64_t(offset), C.uint64_t(Address(mem)), C.size_t(len(mem)), access())
	return newRegion(mr, errno)
}

const remoteAccess = C.PN_IBV_ACCESS_REMOTE_WRITE | C.PN_IBV_ACCESS_REMOTE_READ

// access lets the card's writes pass each other on the bus. That is safe because no memory is
// polled: bytes are used only after a completion, which does not pass them.
func access() C.int {
	if C.pn_features()&C.PN_RELAXED_ORDERING == 0 {
		return C.PN_IBV_ACCESS_LOCAL_WRITE | remoteAccess
	}
	return C.PN_IBV_ACCESS_LOCAL_WRITE | remoteAccess | C.PN_IBV_ACCESS_RELAXED_ORDERING
}

// CopiesOnFork is true if the kernel is known to leave a parent its pinned pages. Otherwise a child lacks whatever is registered.
func CopiesOnFork() bool { return C.pn_features()&C.PN_COPY_ON_FORK != 0 }

func newRegion(mr *C.struct_pn_ibv_mr, errno error) (Region, error) {
	if mr == nil {
		return Region{}, refused(errno)
	}
	return Region{mr: mr, LocalKey: uint32(mr.lkey), RemoteKey: uint32(mr.rkey)}, nil
}

// Close unpins the memory. A second call does nothing.
func (r *Region) Close() error {
	mr := r.mr
	if mr == nil {
		return nil
	}
	r.mr = nil
	return released(C.pn_dereg_mr(mr))
}
