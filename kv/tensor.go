package kv

import (
	"context"
	"fmt"
	"slices"
	"unsafe"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// Info describes a tensor. An empty shape is a scalar.
type Info struct {
	Key   string
	DType dtype.Type
	Shape []int64
}

func (i Info) spec() wire.Spec { return wire.Spec{DType: i.DType, Shape: i.Shape} }

// Size is the tensor's length in bytes. It fails for a key, type or shape that is not valid.
func (i Info) Size() (int64, error) {
	if len(i.Key) > MaxKeyLength {
		return 0, core.Errorf(core.ErrLimit, "key %s has %d bytes, and the limit is %d", wire.Quote(i.Key), len(i.Key), MaxKeyLength)
	}
	size, err := i.DType.Size(i.Shape)
	if err != nil {
		return 0, core.Errorf(core.ErrInvalid, "key %s: %w", wire.Quote(i.Key), err)
	}
	return size, nil
}

// RangeAlign is what the edges of a range must be multiples of; see [Tensor.Range].
const RangeAlign = wire.RangeAlign

// A Tensor is a key and memory that holds its elements, little-endian and in C order.
type Tensor struct {
	Info
	Data []byte

	ranged bool
	offset int64
	buffer core.Buffer
}

// Range returns a tensor whose Data holds only the bytes from offset on, as many
// as it is long. With it, a tensor larger than memory is moved a range at a time.
// A range starts at a multiple of [RangeAlign], and ends at one or at the tensor's
// end. In a round, all workers must give the same range.
func (t Tensor) Range(offset int64) Tensor {
	t.ranged, t.offset = true, offset
	return t
}

// Free gives back the memory of a tensor from [Client.Alloc], or ends the registration
// of one from [Client.Register]. It does nothing to other tensors.
func (t Tensor) Free() error { return t.buffer.Free() }

// check returns the size of the whole tensor.
func (t *Tensor) check() (int64, error) {
	size, err := t.Size()
	length := int64(len(t.Data))
	switch {
	case err != nil:
		return 0, err
	case t.buffer.Len() > 0 && t.buffer.Bytes() == nil:
		return 0, fmt.Errorf("key %s: %w", wire.Quote(t.Key), core.ErrFreed)
	case !t.ranged && length != size:
		return 0, core.Errorf(core.ErrInvalid, "key %s is %v, which is %d bytes, but its data has %d", wire.Quote(t.Key), t.spec(), size, length)
	case !wire.ValidRange(size, t.offset, length):
		return 0, core.Errorf(core.ErrInvalid, "key %s has %d bytes, and %d from %d on are not a range of it", wire.Quote(t.Key), size, length, t.offset).
			Fix("start at a multiple of kv.RangeAlign, and end at one or at the tensor's end")
	}
	return size, nil
}

// Element is the Go types that can be summed as they are.
type Element interface {
	float32 | float64 | int32 | int64
}

func typeOf[E Element]() dtype.Type {
	switch any(E(0)).(type) {
	case float32:
		return dtype.Float32
	case float64:
		return dtype.Float64
	case int32:
		return dtype.Int32
	}
	return dtype.Int64
}

// Wrap returns a tensor that shares the memory of values. With no shape, it is a vector.
func Wrap[E Element](key string, values []E, shape ...int64) Tensor {
	if len(shape) == 0 {
		shape = []int64{int64(len(values))}
	}
	data := unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), len(values)*int(unsafe.Sizeof(E(0))))
	return Tensor{Info: Info{key, typeOf[E](), shape}, Data: data}
}

// Values returns a tensor's memory as elements. It is nil if they are of another type.
func Values[E Element](t Tensor) []E {
	width, start := unsafe.Sizeof(E(0)), unsafe.Pointer(unsafe.SliceData(t.Data))
	if t.DType != typeOf[E]() || uintptr(start)%width != 0 {
		return nil
	}
	return unsafe.Slice((*E)(start), len(t.Data)/int(width))
}

// Alloc returns a tensor in pool memory, with undefined contents. The caller frees
// it, and may do so after the client is closed.
func (c *Client) Alloc(key string, t dtype.Type, shape ...int64) (Tensor, error) {
	return allocate(c.pool.Alloc, key, t, shape)
}

// AllocWait is Alloc that waits its turn for room when the pool is at its limit.
func (c *Client) AllocWait(ctx context.Context, key string, t dtype.Type, shape ...int64) (Tensor, error) {
	return allocate(func(n int) (core.Buffer, error) { return c.pool.AllocWait(ctx, n) }, key, t, shape)
}

// Register lets RDMA use the caller's own memory where it lies, as it does the pool's.
// Any tensor whose data lies within t's benefits. Call Free on the result before the
// memory is unmapped; see [mempool.Pool.Register].
func (c *Client) Register(t Tensor) (_ Tensor, err error) {
	if t.buffer.Len() > 0 {
		return Tensor{}, core.Errorf(core.ErrInvalid, "key %s is from Alloc or Register, and needs no registering", wire.Quote(t.Key))
	}
	if t.buffer, err = c.pool.Register(t.Data); err != nil {
		return Tensor{}, fmt.Errorf("key %s: %w", wire.Quote(t.Key), err)
	}
	return t, nil
}

func allocate(alloc func(int) (core.Buffer, error), key string, t dtype.Type, shape []int64) (Tensor, error) {
	info := Info{key, t, slices.Clone(shape)}
	size, err := info.Size()
	if err != nil {
		return Tensor{}, err
	}
	buffer, err := alloc(int(size))
	if err != nil {
		return Tensor{}, fmt.Errorf("key %s: %w", wire.Quote(key), err)
	}
	return Tensor{Info: info, Data: buffer.Bytes(), buffer: buffer}, nil
}
