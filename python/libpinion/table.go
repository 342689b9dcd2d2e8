package main

// #include "guard.h"
import "C"

import (
	"context"
	"errors"
	"math"
	"time"
	"unsafe"

	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
)

//export goTables
func goTables(from *C.pinion_context, n C.pinion_node, out **C.char) *C.pinion_error {
	type stored struct {
		Key         string        `json:"key"`
		Width       int           `json:"width"`
		Init        kv.Init       `json:"init"`
		Scale       float32       `json:"scale"`
		Seed        uint64        `json:"seed"`
		DType       int           `json:"dtype"`
		MaxRows     int64         `json:"max_rows"`
		ExpireAfter time.Duration `json:"expire_after_ns"`
		AdmitAfter  int           `json:"admit_after"`
		Rows        int64         `json:"rows"`
	}
	list := []stored{}
	err := ask(from, n, func(ctx context.Context, client *kv.Client) error {
		tables, err := client.Tables(ctx)
		for _, t := range tables {
			list = append(list, stored{t.Key, t.Width, t.Init, t.Scale, t.Seed, int(t.DType), t.MaxRows, t.ExpireAfter, t.AdmitAfter, t.Rows})
		}
		return err
	})
	return giveJSON(out, list, err)
}

// asTable reuses a key that is the same.
func asTable(t *C.pinion_table, lastKey string) (kv.Table, error) {
	if t == nil {
		return kv.Table{}, errNull
	}
	if t.width < 0 || t.width > math.MaxInt32 || t.init > math.MaxUint8 || t.dtype > math.MaxUint8 {
		return kv.Table{}, invalid("a table cannot have rows of %d of the type %d from the distribution %d", t.width, t.dtype, t.init)
	}
	return kv.Table{
		Key: key(t.key, t.key_size, lastKey), Width: int(t.width), Init: kv.Init(t.init), Scale: float32(t.scale), Seed: uint64(t.seed),
		DType: dtype.Type(t.dtype), MaxRows: int64(t.max_rows), ExpireAfter: time.Duration(t.expire_after_ns), AdmitAfter: int(t.admit_after),
	}, nil
}

// list is for so many runs of a width. Beyond the limits it is empty, and the call says which it is over.
func list[T any](first unsafe.Pointer, count C.size_t, width int) ([]T, error) {
	switch {
	case count > 0 && first == nil:
		return nil, errNull
	case count > math.MaxInt32:
		return nil, invalid("a call cannot have %d rows", count)
	case width > kv.MaxWidth || width > 1 && count > kv.MaxIDs:
		return nil, nil
	}
	return unsafe.Slice((*T)(first), int(count)*width), nil
}

// rows converts the arguments of a call on a table.
func (c *call) rows(t *C.pinion_table, first *C.uint64_t, count C.size_t, values *C.float, rowCount C.size_t) (ids []uint64, rows []float32, err error) {
	if c.table, err = asTable(t, c.table.Key); err == nil {
		ids, err = list[uint64](unsafe.Pointer(first), count, 1)
	}
	if err == nil {
		rows, err = list[float32](unsafe.Pointer(values), rowCount, c.table.Width)
	}
	return ids, rows, err
}

//export goPullRows
func goPullRows(from *C.pinion_context, n C.pinion_node, t *C.pinion_table, first *C.uint64_t, count C.size_t, values *C.float, later *C.pinion_call) *C.pinion_error {
	c := newCall(from)
	client, closed := asClient(n)
	ids, rows, err := c.rows(t, first, count, values, count)
	return c.run(errors.Join(closed, err), later, func(ctx context.Context) (kv.Handle, error) { return client.StartPullRows(ctx, c.table, ids, rows) })
}

//export goPullBags
func goPullBags(from *C.pinion_context, n C.pinion_node, t *C.pinion_table, given *C.pinion_bags, values *C.float, later *C.pinion_call) *C.pinion_error {
	c := newCall(from)
	client, closed := asClient(n)
	var bags kv.Bags
	var sums []float32
	err := nullIf(given == nil)
	if err == nil {
		bags.IDs, sums, err = c.rows(t, given.ids, given.id_count, values, given.count)
	}
	if err == nil {
		bags.Offsets, err = list[int64](unsafe.Pointer(given.offsets), given.count, 1)
	}
	if err == nil && given.weights != nil {
		bags.Weights, err = list[float32](unsafe.Pointer(given.weights), given.id_count, 1)
	}
	return c.run(errors.Join(closed, err), later, func(ctx context.Context) (kv.Handle, error) { return client.StartPullBags(ctx, c.table, bags, sums) })
}

//export goPushRows
func goPushRows(from *C.pinion_context, n C.pinion_node, t *C.pinion_table, set C.int, given *C.pinion_optimizer, first *C.uint64_t, count C.size_t,
	values *C.float, later *C.pinion_call,
) *C.pinion_error {
	c := newCall(from)
	client, closed := c.writer(n)
	ids, rows, err := c.rows(t, first, count, values, count)
	return c.run(errors.Join(closed, err), later, func(ctx context.Context) (kv.Handle, error) {
		if given == nil && set == C.PINION_RESET {
			return client.StartPushRows(ctx, c.table, kv.Reset, ids, rows)
		} else if given == nil {
			return client.StartPushRows(ctx, c.table, pushMode(set), ids, rows)
		}
		o, err := optimizer(given)
		if err == nil && set != 0 {
			err = invalid("rows are either set or given to an optimizer")
		}
		if err != nil {
			return kv.Handle{}, err
		}
		return client.StartStepRows(ctx, c.table, o, ids, rows)
	})
}

//export goDeleteRows
func goDeleteRows(from *C.pinion_context, n C.pinion_node, t *C.pinion_table, first *C.uint64_t, count C.size_t, later *C.pinion_call) *C.pinion_error {
	c := newCall(from)
	client, closed := c.writer(n)
	ids, _, err := c.rows(t, first, count, nil, 0)
	return c.run(errors.Join(closed, err), later, func(ctx context.Context) (kv.Handle, error) { return client.StartDeleteRows(ctx, c.table, ids) })
}

//export goNextRows
func goNextRows(from *C.pinion_context, n C.pinion_node, given *C.pinion_table, cursor *C.char, out **C.pinion_row_batch) *C.pinion_error {
	t, err := asTable(given, "")
	var b kv.RowBatch
	if err = errors.Join(err, nullIf(out == nil)); err == nil {
		err = ask(from, n, func(ctx context.Context, client *kv.Client) (err error) {
			b, err = client.NextRows(ctx, t, C.GoString(cursor))
			return err
		})
	}
	if err != nil {
		return fail(err)
	}
	size := C.sizeof_pinion_row_batch + 8*(len(b.Gone)+len(b.IDs)) + 4*len(b.Rows) + len(b.Cursor) + 1
	memory := C.malloc(C.size_t(size))
	rest := unsafe.Slice((*byte)(memory), size)[C.sizeof_pinion_row_batch:]
	put := func(data []byte) unsafe.Pointer {
		at := unsafe.Pointer(&rest[0])
		rest = rest[copy(rest, data):]
		return at
	}
	*out = (*C.pinion_row_batch)(memory)
	clear(unsafe.Slice((*byte)(memory), C.sizeof_pinion_row_batch)) // Go's collector may look at the pointers that are overwritten.
	**out = C.pinion_row_batch{
		reset: cBool(b.Reset), done: cBool(b.Done), gone_count: C.size_t(len(b.Gone)), count: C.size_t(len(b.IDs)),
		gone: (*C.uint64_t)(put(kv.Wrap("", b.Gone).Data)), ids: (*C.uint64_t)(put(kv.Wrap("", b.IDs).Data)),
		rows: (*C.float)(put(kv.Wrap("", b.Rows).Data)), cursor: (*C.char)(put([]byte(b.Cursor + "\x00"))),
	}
	return nil
}
