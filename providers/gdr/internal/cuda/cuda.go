package cuda

// #cgo CFLAGS: -O2 -Wall
// #cgo LDFLAGS: -ldl
// #include <stdlib.h>
// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"unsafe"
)

// A Result is an error of the driver's.
type Result int

// Results that callers tell apart.
const (
	ErrOutOfMemory Result = C.PN_CUDA_ERROR_OUT_OF_MEMORY
	errNotReady    Result = C.PN_CUDA_ERROR_NOT_READY
)

func (r Result) Error() string {
	if name := C.pn_cu_error_name(C.int(r)); name != nil {
		return C.GoString(name)
	}
	return fmt.Sprint("CUDA error ", int(r))
}

func check(result C.int) error {
	if result == 0 {
		return nil
	}
	return Result(result)
}

func value(v C.struct_pn_cu_value) (uintptr, error) { return uintptr(v.value), check(v.result) }

// Load opens the library. It must succeed before anything but [Present] and [OnDevice] is used.
var Load = sync.OnceValue(func() error {
	var why [512]C.char
	if C.pn_cu_load(&why[0], C.size_t(len(why))) != 0 {
		return errors.New(C.GoString(&why[0]))
	}
	return nil
})

// Address is where mem starts.
func Address(mem []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(mem))) }

func address(mem []byte) C.uint64_t { return C.uint64_t(Address(mem)) }

// at makes a slice of memory that is not Go's.
func at(start uintptr, size int) []byte {
	return unsafe.Slice(*(**byte)(unsafe.Pointer(&start)), size)
}

// Present is true after Load if there is a driver, even one that is too old.
func Present() bool { return C.pn_cu_present() != 0 }

// OnDevice works with any driver that is present.
func OnDevice(mem []byte) bool { return C.pn_cu_on_device(address(mem)) != 0 }

// An Allocation is what the driver knows of an address.
type Allocation struct {
	Device int
	Memory []byte
	ID     uint64

	// Plain is false for managed memory, stream-ordered pools and mapped address ranges.
	Plain bool
}

// Find looks up the first byte of mem, which is on a device.
func Find(mem []byte) (Allocation, error) {
	p := C.pn_cu_find(address(mem))
	if p.result != 0 {
		return Allocation{}, check(p.result)
	}
	return Allocation{int(p.device), at(uintptr(p.start), int(p.size)), uint64(p.id), p.plain != 0}, nil
}

// Version is that of CUDA, such as "12.4".
func Version() string {
	v := int(C.pn_cu_version())
	return fmt.Sprintf("%d.%d", v/1000, v%1000/10)
}

// A Device is one GPU.
type Device struct {
	handle    C.int
	Name, Bus string

	DMABuf    bool // it can export its memory as dma-bufs
	Ordered   bool // its kernels see what a card has written, with no flush
	Flushable bool
}

// Devices starts the driver, and lists what CUDA_VISIBLE_DEVICES allows. It makes no context.
func Devices() (devices []Device, err error) {
	count, err := value(C.pn_cu_init())
	for i := 0; i < int(count) && err == nil; i++ {
		d := C.pn_cu_describe(C.int(i))
		err = check(d.result)
		devices = append(devices, Device{d.device, C.GoString(&d.name[0]), C.GoString(&d.bus[0]), d.dma_buf != 0, d.ordered != 0, d.flushable != 0})
	}
	return devices, err
}

// A Context is a device's primary one, which the runtime API and PyTorch use too.
// It has a stream of its own, which waits for no other.
type Context struct{ handle, stream C.pn_cu_handle }

// Open returns a context that lasts as long as the process.
func (d Device) Open() (Context, error) {
	handle, err := value(C.pn_cu_context(d.handle))
	if err != nil {
		return Context{}, err
	}
	stream, err := value(C.pn_cu_stream(C.pn_cu_handle(handle)))
	return Context{C.pn_cu_handle(handle), C.pn_cu_handle(stream)}, err
}

// Alloc returns device memory.
func (c Context) Alloc(n int) ([]byte, error) {
	start, err := value(C.pn_cu_alloc(c.handle, C.size_t(n)))
	if err != nil {
		return nil, err
	}
	return at(start, n), nil
}

// AllocNow is Alloc that waits for no kernel. Its memory is not Plain.
func (c Context) AllocNow(n int) ([]byte, error) {
	start, err := value(C.pn_cu_alloc_in_stream(c.handle, c.stream, C.size_t(n)))
	if err != nil {
		return nil, err
	}
	return at(start, n), nil
}

// Free undoes Alloc or AllocNow.
func (c Context) Free(mem []byte) error { return check(C.pn_cu_free(c.handle, address(mem))) }

// Copy returns when src is in dst. Neither may lie on a goroutine's stack, which can move.
func (c Context) Copy(dst, src []byte) error {
	err := check(C.pn_cu_copy(c.handle, c.stream, address(dst), address(src), C.size_t(min(len(dst), len(src)))))
	runtime.KeepAlive(dst)
	runtime.KeepAlive(src)
	return err
}

// Lock page-locks host memory that is not Go's.
func (c Context) Lock(host []byte) error {
	return check(C.pn_cu_lock(c.handle, address(host), C.size_t(len(host))))
}

// Unlock undoes Lock.
func (c Context) Unlock(host []byte) error { return check(C.pn_cu_unlock(c.handle, address(host))) }

// MapHost gives the address by which kernels reach page-locked host memory.
func (c Context) MapHost(host uintptr) (uintptr, error) {
	return value(C.pn_cu_map_host(c.handle, C.uint64_t(host)))
}

// DMABuf exports whole pages. The caller closes the descriptor.
func (c Context) DMABuf(start uintptr, size int) (int, error) {
	fd, err := value(C.pn_cu_dma_buf(c.handle, C.uint64_t(start), C.size_t(size)))
	return int(fd), err
}

// SyncMemops has the driver finish its copies to an allocation before it reports them done.
func (c Context) SyncMemops(mem []byte) error {
	return check(C.pn_cu_sync_memops(c.handle, address(mem)))
}

// Flush is for a Flushable device.
func (c Context) Flush() error { return check(C.pn_cu_flush(c.handle)) }

// An IPCHandle leads another process to an allocation.
type IPCHandle [C.PN_CU_IPC_HANDLE_SIZE]byte

// Export takes a whole allocation.
func (c Context) Export(whole []byte) (IPCHandle, error) {
	e := C.pn_cu_export(c.handle, address(whole))
	return *(*IPCHandle)(unsafe.Pointer(&e.handle)), check(e.result)
}

// Import maps another process's allocation. Its length is the driver's word.
func (c Context) Import(h IPCHandle) ([]byte, error) {
	p := C.pn_cu_import(c.handle, *(*C.pn_cu_ipc_handle)(unsafe.Pointer(&h)))
	if p.result != 0 {
		return nil, check(p.result)
	}
	return at(uintptr(p.start), int(p.size)), nil
}

// Unimport undoes Import.
func (c Context) Unimport(whole []byte) error {
	return check(C.pn_cu_unimport(c.handle, address(whole)))
}

func finished(result C.int) (bool, error) {
	if Result(result) == errNotReady {
		return false, nil
	}
	return result == 0, check(result)
}

// NewEvent returns an event that lasts as long as the context.
func (c Context) NewEvent() (uintptr, error) { return value(C.pn_cu_event(c.handle)) }

// Record puts an event at the end of a stream.
func (c Context) Record(event, stream uintptr) error {
	return check(C.pn_cu_record(c.handle, C.pn_cu_handle(event), C.pn_cu_handle(stream)))
}

// Capturing reports whether asking a stream for its work would spoil the capture of a graph.
func (c Context) Capturing(stream uintptr) (bool, error) {
	status, err := value(C.pn_cu_capture_status(c.handle, C.pn_cu_handle(stream)))
	if errors.Is(err, Result(C.PN_CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)) {
		return true, nil
	}
	return status != 0, err
}

// Idle reports whether a stream has finished all its work.
func (c Context) Idle(stream uintptr) (bool, error) {
	return finished(C.pn_cu_query_stream(c.handle, C.pn_cu_handle(stream)))
}

// Passed reports whether the work before an event has finished.
func (c Context) Passed(event uintptr) (bool, error) {
	return finished(C.pn_cu_query_event(c.handle, C.pn_cu_handle(event)))
}

// Compile loads PTX, and returns the named kernels.
func (c Context) Compile(source string, names ...string) (kernels []uintptr, err error) {
	withText := func(text string, call func(*C.char) C.struct_pn_cu_value) (uintptr, error) {
		copied := C.CString(text)
		defer C.free(unsafe.Pointer(copied))
		return value(call(copied))
	}
	module, err := withText(source, func(s *C.char) C.struct_pn_cu_value { return C.pn_cu_module(c.handle, s) })
	kernels = make([]uintptr, len(names))
	for i := 0; i < len(names) && err == nil; i++ {
		kernels[i], err = withText(names[i], func(s *C.char) C.struct_pn_cu_value { return C.pn_cu_function(c.handle, C.pn_cu_handle(module), s) })
	}
	return kernels, err
}

// Launch queues one thread of a kernel that takes two addresses.
func (c Context) Launch(kernel, stream, a, b uintptr) error {
	return check(C.pn_cu_launch(c.handle, C.pn_cu_handle(kernel), C.pn_cu_handle(stream), C.uint64_t(a), C.uint64_t(b)))
}
