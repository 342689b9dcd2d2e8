package main

// #include <string.h>
// #include "guard.h"
import "C"

import (
	"errors"
	"math"
	"time"
	"unsafe"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/providers/gdr"
)

// info shares the caller's shape.
func info(t *C.pinion_tensor, known string) (kv.Info, error) {
	if t.dims < 0 || t.dims > dtype.MaxDims || t.dims > 0 && t.shape == nil || t.dtype > math.MaxUint8 || t.key_size > math.MaxInt32 {
		return kv.Info{}, invalid("a tensor has %d dimensions at %p, the type %d and a key of %d bytes, which cannot be", t.dims, t.shape, t.dtype, t.key_size)
	}
	return kv.Info{Key: key(t.key, t.key_size, known), DType: dtype.Type(t.dtype), Shape: unsafe.Slice((*int64)(unsafe.Pointer(t.shape)), t.dims)}, nil
}

// key keeps one that is already known, which spares allocating it. One that is too long stays so, and is refused later.
func key(text *C.char, size C.size_t, known string) string {
	if text == nil {
		return ""
	}
	if size == 0 {
		size = C.strlen(text)
	}
	if given := unsafe.Slice((*byte)(unsafe.Pointer(text)), min(size, 1<<20)); known != string(given) {
		return string(given)
	}
	return known
}

func ready(t *C.pinion_tensor) core.Ready {
	switch t.ready {
	case C.PINION_NOW:
		return core.Ready{Now: true}
	case C.PINION_AFTER_EVENT:
		return core.Ready{Event: uintptr(t.after)}
	}
	return core.Ready{Stream: uintptr(t.after)}
}

func tensor(t *C.pinion_tensor, known string) (kv.Tensor, error) {
	if t == nil {
		return kv.Tensor{}, errNull
	}
	i, err := info(t, known)
	if err != nil {
		return kv.Tensor{}, err
	}
	wrapped, err := kv.WrapPointer(i.Key, t.data, i.DType, i.Shape...)
	wrapped.Ready = ready(t)
	return wrapped, err
}

// tensors converts a list into the storage of an earlier one.
func tensors(into []kv.Tensor, first *C.pinion_tensor, count C.size_t) (_ []kv.Tensor, err error) {
	if into = into[:0]; count > kv.MaxInFlight*kv.MaxServers || count > 0 && first == nil {
		return into, invalid("%d tensors cannot lie at %p", count, first)
	}
	given := unsafe.Slice(first, count)
	for i := 0; i < len(given) && err == nil; i++ {
		if i < cap(into) {
			into = into[:i+1]
		} else {
			into = append(into, kv.Tensor{})
		}
		into[i], err = tensor(&given[i], into[i].Key)
	}
	return into, err
}

// A buffer is pool memory that the caller owns.
type buffer struct {
	owner interface{ Free() error }
	gpu   int
	forks uint64 // how often the process had forked when it was made
}

var buffers = table[buffer]{what: "buffer"}

// own gives a tensor its buffer, or frees that.
func own(t *C.pinion_tensor, b buffer) error {
	b.forks = forks()
	number, err := buffers.add(b)
	if t.buffer = C.pinion_buffer(number); err != nil {
		err = errors.Join(err, b.owner.Free())
	}
	return err
}

func nthGPU(n C.int) (core.GPU, error) {
	pool, err := lastPool()
	if err != nil {
		return nil, err
	}
	return pool.GPU(int(n))
}

//export goAlloc
func goAlloc(t *C.pinion_tensor, gpu C.int) *C.pinion_error {
	if t == nil {
		return fail(errNull)
	}
	b, err := alloc(t, gpu)
	if err != nil {
		return fail(err)
	}
	t.data, t.gpu = unsafe.Pointer(unsafe.SliceData(b.Bytes())), gpu
	return fail(own(t, buffer{owner: b, gpu: int(gpu)}))
}

func alloc(t *C.pinion_tensor, gpu C.int) (b core.Buffer, err error) {
	i, err := info(t, "")
	if err != nil {
		return b, err
	}
	size, err := i.Size()
	if err != nil {
		return b, err
	}
	pool, err := lastPool()
	if err != nil {
		return b, err
	}
	if gpu == C.PINION_HOST {
		leftToChildren.sweep()
		return pool.Alloc(int(size))
	}
	on, err := pool.GPU(int(gpu))
	if err != nil {
		return b, err
	}
	return pool.AllocGPU(on, int(size))
}

//export goFree
func goFree(t *C.pinion_tensor, streams *uintptr, count C.size_t) *C.pinion_error {
	if streams == nil && count > 0 {
		return fail(errNull)
	}
	if t == nil || t.buffer == 0 {
		return nil
	}
	b, err := buffers.remove(uint64(t.buffer))
	if err != nil {
		return fail(err)
	}
	if t.buffer, t.data = 0, nil; b.gpu == C.PINION_HOST {
		return fail(leftToChildren.free(b))
	}
	uses := []core.Ready{ready(t)}
	for _, stream := range unsafe.Slice(streams, count) {
		uses = append(uses, core.Ready{Stream: stream})
	}
	gpu, err := nthGPU(C.int(b.gpu))
	var fences []core.Fence
	for i := 0; i < len(uses) && err == nil; i++ {
		if uses[i].Stream == perThreadStream {
			uses[i].Stream = 0
		}
		var fence core.Fence
		if fence, err = gpu.Fence(uses[i]); fence != nil {
			fences = append(fences, fence)
		}
	}
	// Memory whose work cannot be waited for is kept.
	free := func() error {
		for _, fence := range fences {
			// It ends with the stream's work, or with the GPU.
			for passed, err := fence.Passed(); !passed && err == nil; passed, err = fence.Passed() {
				time.Sleep(time.Millisecond)
			}
			fence.Release()
		}
		if err != nil {
			return nil
		}
		return b.owner.Free()
	}
	if len(fences) > 0 {
		go func() { _ = free() }() // The table gave it out once.
	} else if failure := free(); failure != nil {
		return fail(failure)
	}
	if errors.Is(err, core.ErrInvalid) { // A graph is being captured.
		return nil
	}
	return fail(err)
}

// perThreadStream is another stream on each thread, and a tensor may be freed on any. The default stream waits for all of them.
const perThreadStream = 2

//export goCopy
func goCopy(dst, src *C.pinion_tensor) *C.pinion_error {
	to, badDst := tensor(dst, "")
	from, badSrc := tensor(src, "")
	pool, err := lastPool()
	if err = errors.Join(badDst, badSrc, err); err != nil {
		return fail(err)
	}
	return fail(pool.Copy(to.Data, from.Data))
}

//export goMapFlag
func goMapFlag(n C.int, host uintptr, mapped *uintptr) *C.pinion_error {
	gpu, err := nthGPU(n)
	if err = errors.Join(err, nullIf(mapped == nil)); err == nil {
		*mapped, err = gdr.MapFlag(gpu, host)
	}
	return fail(err)
}

//export goQueueFlag
func goQueueFlag(n C.int, stream uintptr, op C.pinion_flag_op, flag, count uintptr) *C.pinion_error {
	gpu, err := nthGPU(n)
	if err = errors.Join(err, nullIf(count == 0 || flag == 0 && op != C.PINION_ADVANCE_COUNT)); err == nil {
		err = gdr.QueueFlag(gpu, stream, gdr.FlagOp(op), flag, count)
	}
	return fail(err)
}
