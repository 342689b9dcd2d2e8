package core

// GPU memory is a slice like any other, but the processor cannot touch its bytes:
// only its address and its length may be used.

// A GPUProvider supplies GPU memory to the allocator, and through it to the other
// providers. It makes no links, so peers never try it. Without one, all memory is
// taken to be the host's.
type GPUProvider interface {
	Provider

	// Find says where mem lies, and gives the zero value for host memory. It starts
	// no driver that the process has not started. A range that runs past the end of
	// its allocation is an error.
	Find(mem []byte) (GPUAllocation, error)

	// GPUs lists those that the process may use, in the order of its runtime.
	// If there is none, the error matches [ErrUnavailable].
	GPUs() ([]GPU, error)
}

// A GPUAllocation is one piece of memory, as the GPU's driver handed it out.
type GPUAllocation struct {
	GPU    GPU
	Memory []byte

	// ID differs from that of any earlier allocation, even at the same address.
	ID uint64

	// Direct is false for memory that can only be copied, and neither pinned nor shared.
	Direct bool
}

// A GPU is one device. Values are comparable, and all methods are safe for concurrent use.
// None waits for a kernel that may itself be waiting for a transfer. Errors that say nothing else match [ErrGPU].
type GPU interface {
	Info() GPUInfo

	// Alloc's error matches [ErrPoolLimit] when the GPU is full.
	Alloc(n int) (GPUAllocation, error)
	Free(a GPUAllocation) error

	// Copy returns when the bytes have moved. One of the two lies on this GPU,
	// and they have the same length. It waits for none of the caller's streams.
	Copy(dst, src []byte) error

	// Lock makes copies to and from host memory faster, until unlock is called. That may wait for any kernel.
	Lock(host []byte) (unlock func() error, err error)

	// Register pins mem for a device, and names the path by which it did.
	Register(r Registrar, mem []byte) (_ Registration, path string, err error)

	// Flush makes what a device has written visible to the kernels that start from now on.
	Flush() error

	// Share copies up to [MaxPin] bytes to where another process of this host can read them, and CopyShared does
	// that. If they never can, the error matches [ErrUnavailable]. Share returns nil and no error if it has no room now.
	Share(mem []byte) (Shared, error)
	CopyShared(dst, handle []byte) error

	// Fence marks the work that r stands for. It returns nil if none is left.
	Fence(r Ready) (Fence, error)
}

// A Shared is the result of [GPU.Share].
type Shared interface {
	// Handle has up to [MaxShare] bytes.
	Handle() []byte

	// Release lets its memory be used again. Call it once, when the other process has copied it or is gone.
	Release()
}

// MaxShare limits a [Shared.Handle].
const MaxShare = 256

// GPUInfo describes a GPU.
type GPUInfo struct {
	Index int
	Name  string
	Node  int // its NUMA node, or [NoNode]

	// Window is how many of its bytes other devices can be given at once, or 0 if that is unknown.
	Window int64

	// NICs names the RDMA devices that are nearest to it.
	NICs []string
}

// Ready says when GPU memory may be read or written. The zero Ready waits for
// what has been queued on the default stream.
type Ready struct {
	// Stream is a cudaStream_t. What is queued on it so far comes first.
	Stream uintptr

	// Event, if not 0, is a cudaEvent_t that has been recorded, and is waited for
	// in place of the stream. Leave it alone until the call has finished.
	Event uintptr

	// Now waits for nothing.
	Now bool
}

// A Fence is a point in a GPU's work.
type Fence interface {
	// Passed does not wait.
	Passed() (bool, error)

	// Release ends the fence. Call it once.
	Release()
}

// A GPUHold is a [Hold] on GPU memory. No peer can map that, so Place is not called.
type GPUHold interface {
	Hold
	GPU() GPU
}

// GPUOf returns the GPU that a hold is on, or nil.
func GPUOf(h Hold) GPU {
	if g, ok := h.(GPUHold); ok {
		return g.GPU()
	}
	return nil
}

// A DMABufRegistrar is a [Registrar] that can pin what another device has exported.
// Without it, GPU memory is given to Register by its address.
type DMABufRegistrar interface {
	// RegisterDMABuf pins mem, which lies at offset in the dma-buf. The caller keeps fd.
	RegisterDMABuf(fd int, offset uint64, mem []byte) (Registration, error)
}
