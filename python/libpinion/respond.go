package main

// #include "guard.h"
import "C"

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"unsafe"

	"github.com/pinion-ps/pinion/kv"
)

// A request is reused, with the C memory that describes its tensors.
type request struct {
	kv.Request
	arena *arena
}

type arena struct{ mem []byte }

var (
	requests      = table[*request]{what: "request"}
	spareRequests = sync.Pool{New: func() any {
		q := &request{arena: new(arena)}
		runtime.AddCleanup(q, (*arena).free, q.arena)
		return q
	}}
	spareBatches = sync.Pool{New: func() any { return new([]kv.Request) }}
)

func (a *arena) free() { C.free(unsafe.Pointer(unsafe.SliceData(a.mem))) }

const tensorSize = int(unsafe.Sizeof(C.pinion_tensor{}))

// room is what an info takes in an arena, beside its tensor.
func room(i *kv.Info) int { return 8*len(i.Shape) + len(i.Key)&^7 + 8 }

// describe lays the tensors out in C memory: those sent, then those wanted.
func (q *request) describe() []C.pinion_tensor {
	count := len(q.Tensors) + len(q.Wanted)
	at := func(i int) *kv.Info {
		if i < len(q.Tensors) {
			return &q.Tensors[i].Info
		}
		return &q.Wanted[i-len(q.Tensors)]
	}
	size := count * tensorSize
	for i := range count {
		size += room(at(i))
	}
	if size > len(q.arena.mem) {
		q.arena.free()
		q.arena.mem = unsafe.Slice((*byte)(C.malloc(C.size_t(size))), size)
	}
	clear(q.arena.mem[:size]) // Go must not find stray bits where it writes a pointer.
	described, rest := unsafe.Slice((*C.pinion_tensor)(unsafe.Pointer(&q.arena.mem[0])), count), q.arena.mem[count*tensorSize:]
	for i := range described {
		info, shape := at(i), unsafe.Pointer(&rest[0])
		key := rest[8*copy(unsafe.Slice((*int64)(shape), len(info.Shape)), info.Shape):]
		described[i] = C.pinion_tensor{
			key: (*C.char)(unsafe.Pointer(&key[0])), key_size: C.size_t(copy(key, info.Key)), shape: (*C.int64_t)(shape),
			dims: C.int32_t(len(info.Shape)), dtype: C.pinion_dtype(info.DType), gpu: C.PINION_HOST,
		}
		rest = rest[room(info):]
	}
	return described
}

// give fills a request in for the caller.
func give(out *C.pinion_request, from kv.Request, keep bool) error {
	if from.Err != nil {
		return from.Err
	}
	q := spareRequests.Get().(*request)
	q.Request = from
	described := q.describe()
	id, err := requests.add(q)
	for i := 0; i < len(from.Tensors) && err == nil; i++ {
		t, gpu := &described[i], C.PINION_HOST
		if n, ok := from.Tensors[i].GPU(); ok {
			gpu = n
		}
		if t.data, t.gpu = unsafe.Pointer(unsafe.SliceData(from.Tensors[i].Data)), C.int32_t(gpu); keep {
			var kept kv.Tensor
			if kept, err = from.Keep(i); err == nil {
				err = own(t, buffer{owner: kept, gpu: gpu})
			}
		}
	}
	if err != nil {
		for i := range from.Tensors {
			C.pinion_free_error(goFree(&described[i], nil, 0))
		}
		_, _ = requests.remove(id) // It may never have been added.
		return errors.Join(err, from.Refuse(err))
	}
	out.id, out.count, out.wanted_count = C.uint64_t(id), C.size_t(len(from.Tensors)), C.size_t(len(from.Wanted))
	out.tensors, out.wanted = unsafe.SliceData(described), unsafe.SliceData(described[len(from.Tensors):])
	return nil
}

//export goNextBatch
func goNextBatch(from *C.pinion_context, n C.pinion_node, keep C.int, first *C.pinion_request, room C.size_t) *C.pinion_error {
	r, err := asResponder(n)
	if err != nil {
		return fail(err)
	}
	if first == nil || room < C.size_t(r.Workers()) {
		return fail(invalid("a batch has %d requests, and there is room for %d at %p", r.Workers(), room, first))
	}
	c, batch := newCall(from), spareBatches.Get().(*[]kv.Request)
	defer c.recycle()
	defer spareBatches.Put(batch)
	if *batch, err = r.NextBatch(&c.waiter, (*batch)[:0]); c.waiter.unfinished(err) {
		err = c.waiter.long(func(ctx context.Context) (err error) {
			*batch, err = r.NextBatch(ctx, *batch)
			return err
		})
	}
	clear(unsafe.Slice((*byte)(unsafe.Pointer(first)), len(*batch)*int(unsafe.Sizeof(*first))))
	for i, q := range *batch {
		out := &unsafe.Slice(first, len(*batch))[i]
		out.worker, out.error = C.int32_t(q.Worker), fail(give(out, q, keep != 0))
	}
	return fail(err)
}

//export goRespond
func goRespond(from *C.pinion_context, id C.uint64_t, first *C.pinion_tensor, count C.size_t, later *C.pinion_call) *C.pinion_error {
	q, err := requests.borrow(uint64(id))
	if err != nil {
		return fail(err)
	}
	c := newCall(from)
	if c.in, err = tensors(c.in, first, count); err == nil {
		c.handle, err = q.StartRespond(c.in...)
	}
	if requests.giveBack(uint64(id), err == nil); err == nil {
		c.request = q
	}
	return c.run(err, later, func(context.Context) (kv.Handle, error) { return c.handle, nil })
}

//export goRefuse
func goRefuse(id C.uint64_t, why *C.char) *C.pinion_error {
	q, err := requests.remove(uint64(id))
	if err == nil {
		err = q.Refuse(errors.New(C.GoString(why)))
		spareRequests.Put(q)
	}
	return fail(err)
}

//export goFixAddresses
func goFixAddresses(n C.pinion_node) *C.pinion_error {
	r, err := asResponder(n)
	if err == nil {
		r.FixAddresses()
	}
	return fail(err)
}

//export goReceiveInto
func goReceiveInto(n C.pinion_node, worker C.int, given *C.pinion_tensor) *C.pinion_error {
	r, err := asResponder(n)
	var t kv.Tensor
	switch {
	case err != nil:
	case given != nil && given.data == nil:
		t.Info, err = info(given, "")
	default:
		t, err = tensor(given, "")
	}
	if err == nil {
		err = r.ReceiveInto(int(worker), t.Key, t.Data)
	}
	return fail(err)
}
