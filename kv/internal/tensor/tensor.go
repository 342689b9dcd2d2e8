// Package tensor describes the caller's memory: what it holds, where it lies, and when a GPU has finished with it.
package tensor

import (
	"fmt"
	"slices"
	"unsafe"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/internal/wire"
	"github.com/pinion-ps/pinion/mempool"
)

// Info describes a tensor. An empty shape is a scalar.
type Info struct {
	Key   string
	DType dtype.Type
	Shape []int64
}

// Size is the tensor's length in bytes. It fails for a key, type or shape that is not valid.
func (i Info) Size() (int64, error) {
	if len(i.Key) > wire.MaxKeyLength {
		return 0, core.Errorf(core.ErrLimit, "key %s has %d bytes, and the limit is %d", wire.Quote(i.Key), len(i.Key), wire.MaxKeyLength)
	}
	size, err := i.DType.Size(i.Shape)
	if err != nil {
		return 0, core.Errorf(core.ErrInvalid, "key %s: %w", wire.Quote(i.Key), err)
	}
	if size > wire.MaxTensorSize {
		return 0, core.Errorf(core.ErrLimit, "key %s has a tensor of %d bytes, and the limit is %d", wire.Quote(i.Key), size, int64(wire.MaxTensorSize)).Fix("split it")
	}
	return size, nil
}

// A Tensor is a key and memory that holds its elements, little-endian and in C order.
type Tensor struct {
	Info

	// Data may lie on a GPU, which the library finds out. Go code must then not touch its bytes.
	Data []byte

	// Ready says when memory on a GPU may be used: by default, after what has been
	// queued on the default stream. A call does not block for it. Host memory is ready at once.
	Ready core.Ready

	gpu    core.GPU // if Data is known to lie on one
	ranged bool
	offset int64
	buffer core.Buffer
	place  *place // if it is a slice
}

type place struct{ whole, start []int64 }

// Slice returns a tensor that stands for a part of a larger one, which has the shape whole.
// The part has t's own shape, and begins at the indexes start. Only versions take slices.
func (t Tensor) Slice(whole, start []int64) Tensor {
	t.place = &place{slices.Clone(whole), slices.Clone(start)}
	return t
}

// Range returns a tensor whose Data holds only the bytes from offset on, as many
// as it is long. With it, a tensor larger than memory is moved a range at a time.
// A range starts at a multiple of kv.RangeAlign, and ends at one or at the tensor's
// end. In a round, all workers must give the same range.
func (t Tensor) Range(offset int64) Tensor {
	t.ranged, t.offset = true, offset
	return t
}

// GPU says where a tensor from AllocGPU or from a responder's request lies. For others, ok is false.
func (t Tensor) GPU() (n int, ok bool) {
	if t.gpu == nil {
		return 0, false
	}
	return t.gpu.Info().Index, true
}

// Free gives back the memory of a tensor from Alloc, AllocGPU or Keep, or ends the
// registration of one from Register. It does nothing to other tensors.
func (t Tensor) Free() error { return t.buffer.Free() }

// What follows are functions, because a Tensor's methods are part of package kv's interface.

// New returns a tensor that lies on gpu, or on the host if that is nil. Its Free frees buffer.
func New(info Info, data []byte, gpu core.GPU, buffer core.Buffer) Tensor {
	return Tensor{Info: info, Data: data, gpu: gpu, buffer: buffer}
}

// Spec is a tensor's type and shape.
func Spec(i Info) wire.Spec { return wire.Spec{DType: i.DType, Shape: i.Shape} }

// Device is the GPU on which a tensor is known to lie, or nil.
func Device(t *Tensor) core.GPU { return t.gpu }

// Offset is where Data starts in the whole tensor, and ranged is true if Range was called.
func Offset(t *Tensor) (offset int64, ranged bool) { return t.offset, t.ranged }

// Unslice returns the arguments of Slice, and the tensor as it was before. One that is no slice is all of itself.
func Unslice(t Tensor) (plain Tensor, whole, start []int64) {
	if t.place == nil {
		return t, t.Shape, make([]int64, len(t.Shape))
	}
	whole, start, t.place = t.place.whole, t.place.start, nil
	return t, whole, start
}

// Check says what is wrong with a tensor that a caller has given.
func Check(t *Tensor) error {
	size, err := t.Size()
	length := int64(len(t.Data))
	switch {
	case err != nil:
		return err
	case t.buffer.Len() > 0 && t.buffer.Bytes() == nil:
		return fmt.Errorf("key %s: %w", wire.Quote(t.Key), core.ErrFreed)
	case t.place != nil:
		return core.Errorf(core.ErrInvalid, "key %s is a slice, which can only be published or fetched", wire.Quote(t.Key))
	case !t.ranged && length != size:
		return core.Errorf(core.ErrInvalid, "key %s is %v, which is %d bytes, but its data has %d", wire.Quote(t.Key), Spec(t.Info), size, length)
	case !wire.ValidRange(size, t.offset, length):
		return core.Errorf(core.ErrInvalid, "key %s has %d bytes, and %d from %d on are not a range of it", wire.Quote(t.Key), size, length, t.offset).
			Fix("start at a multiple of kv.RangeAlign, and end at one or at the tensor's end")
	}
	return nil
}

// Clone copies tensors' descriptions, for work that outlasts the call that gave them. The data is shared.
func Clone(tensors []Tensor) []Tensor {
	tensors = slices.Clone(tensors)
	for i := range tensors {
		tensors[i].Shape = slices.Clone(tensors[i].Shape)
	}
	return tensors
}

// Bytes views elements as bytes.
func Bytes[E any](values []E) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), len(values)*int(unsafe.Sizeof(*new(E))))
}

// Register returns the tensor with its memory registered, until its Free.
func Register(pool *mempool.Pool, t Tensor) (_ Tensor, err error) {
	if t.buffer.Len() > 0 {
		return Tensor{}, core.Errorf(core.ErrInvalid, "key %s is from Alloc or Register, and needs no registering", wire.Quote(t.Key))
	}
	if t.buffer, err = pool.Register(t.Data); err != nil {
		return Tensor{}, fmt.Errorf("key %s: %w", wire.Quote(t.Key), err)
	}
	return t, nil
}

// Find says where a key's memory lies: on which GPU, or nil for the host, and whether in the pool.
func Find(pool *mempool.Pool, key string, mem []byte) (gpu core.GPU, pooled bool, err error) {
	hold, err := pool.Hold(mem)
	if err != nil {
		return nil, false, fmt.Errorf("key %s: %w", wire.Quote(key), err)
	}
	if hold == nil {
		return nil, false, nil
	}
	defer hold.Release()
	return core.GPUOf(hold), hold.Pooled(), nil
}

// Notice tells the pool of the memory that one call will move. A tensor that is summed in place counts once.
func Notice(pool *mempool.Pool, in, out []Tensor) {
	for i := range in {
		pool.Notice(in[i].Data)
	}
	for i := range out {
		if i >= len(in) || !Same(in[i].Data, out[i].Data) {
			pool.Notice(out[i].Data)
		}
	}
}

// Alloc takes pool memory on a GPU, or on the host if that is nil.
func Alloc(pool *mempool.Pool, gpu core.GPU, size int) (core.Buffer, error) {
	if gpu == nil {
		return pool.Alloc(size)
	}
	return pool.AllocGPU(gpu, size)
}
