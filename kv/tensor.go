package kv

import (
	"context"
	"fmt"
	"slices"
	"unsafe"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/internal/tensor"
	"github.com/pinion-ps/pinion/kv/internal/wire"
	"github.com/pinion-ps/pinion/mempool"
)

// Info describes a tensor: its Key, its DType and its Shape. An empty shape is a scalar.
// Its method Size gives the length in bytes.
type Info = tensor.Info

// A Tensor is an [Info], and the Data that holds its elements, little-endian and in C order.
//
// Data may lie on a GPU, which the library finds out. Go code must then not touch its bytes, and the field
// Ready says when they may be used: by default, after what has been queued on the default stream.
//
// Its method Range(offset) says that Data holds only the bytes from offset on, so that a tensor larger than memory
// can be moved a range at a time. Slice(whole, start) makes it a part of a larger tensor, for [Client.Publish] and
// [Client.Fetch]. Free gives back the memory of a tensor from Alloc, AllocGPU or Keep, or ends the
// registration of one from Register. GPU says where a tensor from AllocGPU or from a [Request] lies.
type Tensor = tensor.Tensor

// RangeAlign is what the edges of a tensor's range must be multiples of, except at the tensor's end.
const RangeAlign = wire.RangeAlign

// Element is the Go types that can be summed as they are.
type Element interface {
	float32 | float64 | int32 | int64 | uint64
}

func typeOf[E Element]() dtype.Type {
	switch any(E(0)).(type) {
	case float32:
		return dtype.Float32
	case float64:
		return dtype.Float64
	case int32:
		return dtype.Int32
	case uint64:
		return dtype.Uint64
	}
	return dtype.Int64
}

// Wrap returns a tensor that shares the memory of values. With no shape, it is a vector.
func Wrap[E Element](key string, values []E, shape ...int64) Tensor {
	if len(shape) == 0 {
		shape = []int64{int64(len(values))}
	}
	return Tensor{Info: Info{Key: key, DType: typeOf[E](), Shape: shape}, Data: tensor.Bytes(values)}
}

// WrapPointer returns a tensor for memory that is not Go's, such as that of cudaMalloc.
func WrapPointer(key string, data unsafe.Pointer, t dtype.Type, shape ...int64) (Tensor, error) {
	info := Info{Key: key, DType: t, Shape: shape}
	size, err := info.Size()
	if err == nil && size > 0 && (data == nil || uintptr(size) > -uintptr(data)) {
		err = core.Errorf(core.ErrInvalid, "key %s is %v, and %p cannot be the address of that", wire.Quote(key), wire.Spec{DType: t, Shape: slices.Clone(shape)}, data)
	}
	if err != nil {
		return Tensor{}, err
	}
	return Tensor{Info: info, Data: unsafe.Slice((*byte)(data), size)}, nil
}

// Values returns a tensor's memory as elements. It is nil if they are of another type,
// or known to be on a GPU.
func Values[E Element](t Tensor) []E {
	width, start := unsafe.Sizeof(E(0)), unsafe.Pointer(unsafe.SliceData(t.Data))
	if t.DType != typeOf[E]() || tensor.Device(&t) != nil || uintptr(start)%width != 0 {
		return nil
	}
	return unsafe.Slice((*E)(start), len(t.Data)/int(width))
}

// memory gives every role the methods of its pool.
type memory struct{ pool *mempool.Pool }

// Alloc returns a tensor in pool memory, with undefined contents. The caller frees
// it, and may do so after Close.
func (m memory) Alloc(key string, t dtype.Type, shape ...int64) (Tensor, error) {
	return allocate(m.pool.Alloc, nil, key, t, shape)
}

// AllocGPU is Alloc on the nth GPU.
func (m memory) AllocGPU(n int, key string, t dtype.Type, shape ...int64) (Tensor, error) {
	gpu, err := m.pool.GPU(n)
	if err != nil {
		return Tensor{}, err
	}
	return allocate(func(size int) (core.Buffer, error) { return m.pool.AllocGPU(gpu, size) }, gpu, key, t, shape)
}

// AllocWait is Alloc that waits its turn for room when the pool is at its limit.
func (m memory) AllocWait(ctx context.Context, key string, t dtype.Type, shape ...int64) (Tensor, error) {
	return allocate(func(size int) (core.Buffer, error) { return m.pool.AllocWait(ctx, size) }, nil, key, t, shape)
}

// Copy copies one tensor's bytes into another of the same size. Each may lie on the host or on
// a GPU. It waits for no stream.
func (m memory) Copy(dst, src Tensor) error { return m.pool.Copy(dst.Data, src.Data) }

// Register lets RDMA use the caller's own memory where it lies, as it does the pool's.
// Any tensor whose data lies within t's benefits. Call Free on the result before the
// memory is unmapped; see [mempool.Pool.Register].
func (m memory) Register(t Tensor) (Tensor, error) { return tensor.Register(m.pool, t) }

func allocate(alloc func(int) (core.Buffer, error), gpu core.GPU, key string, t dtype.Type, shape []int64) (Tensor, error) {
	info := Info{Key: key, DType: t, Shape: slices.Clone(shape)}
	size, err := info.Size()
	if err != nil {
		return Tensor{}, err
	}
	buffer, err := alloc(int(size))
	if err != nil {
		return Tensor{}, fmt.Errorf("key %s: %w", wire.Quote(key), err)
	}
	return tensor.New(info, buffer.Bytes(), gpu, buffer), nil
}
