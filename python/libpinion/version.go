package main

// #include "guard.h"
import "C"

import (
	"context"
	"encoding/json"
	"errors"
	"time"
	"unsafe"

	"github.com/pinion-ps/pinion/kv"
)

// described is a version as JSON.
type described struct {
	Name     string            `json:"name"`
	Version  uint64            `json:"version"`
	Time     time.Time         `json:"time"`
	Bytes    int64             `json:"bytes"`
	Moved    int64             `json:"moved_bytes"`
	Metadata map[string]string `json:"metadata,omitempty"`
	Tensors  []describedTensor `json:"tensors,omitempty"`
}

type describedTensor struct {
	stored
	Tie int `json:"tie"`
}

func describe(v kv.Version, tensors bool) described {
	d := described{v.Name, v.Number, v.Time, v.Bytes, v.Moved, v.Metadata, nil}
	for i := 0; tensors && i < len(v.Tensors); i++ {
		d.Tensors = append(d.Tensors, describedTensor{storedAs(v.Tensors[i]), v.Ties[i]})
	}
	return d
}

// giveVersion sets whichever results the caller has asked for.
func giveVersion(v kv.Version, tensors bool, number *C.uint64_t, text **C.char, err error) *C.pinion_error {
	if err == nil && number != nil {
		*number = C.uint64_t(v.Number)
	}
	if text == nil {
		return fail(err)
	}
	return giveJSON(text, describe(v, tensors), err)
}

// sliced converts tensors, and makes slices of those that have a place.
func sliced(first *C.pinion_tensor, places *C.pinion_slice, count C.size_t) ([]kv.Tensor, error) {
	all, err := tensors(nil, first, count)
	if err != nil || places == nil {
		return all, err
	}
	for i, place := range unsafe.Slice(places, count) {
		list := func(first *C.int64_t) []int64 {
			return unsafe.Slice((*int64)(unsafe.Pointer(first)), len(all[i].Shape))
		}
		if (place.whole == nil) != (place.start == nil) {
			return nil, errNull
		} else if place.whole != nil {
			all[i] = all[i].Slice(list(place.whole), list(place.start))
		}
	}
	return all, nil
}

//export goPublish
func goPublish(from *C.pinion_context, n C.pinion_node, given *C.pinion_publication, first *C.pinion_tensor, places *C.pinion_slice, count C.size_t,
	number *C.uint64_t, text **C.char,
) *C.pinion_error {
	client, transaction, err := asWriter(n)
	all, bad := sliced(first, places, count)
	if err = errors.Join(err, bad, nullIf(given == nil)); err != nil {
		transaction.note(err)
		return fail(err)
	}
	how := kv.Publication{Keep: int(given.keep), Rank: int(given.rank), Ranks: int(given.ranks), Tag: C.GoString(given.tag), JoinTimeout: time.Duration(given.join_timeout_ns)}
	if given.metadata != nil && json.Unmarshal([]byte(C.GoString(given.metadata)), &how.Metadata) != nil {
		return fail(invalid("the metadata is not a JSON object whose values are strings"))
	}
	var v kv.Version
	err = block(from, func(ctx context.Context) (err error) {
		v, err = client.Publish(ctx, C.GoString(given.name), how, all...)
		return err
	})
	return giveVersion(v, false, number, text, err)
}

func wanted(given *C.pinion_want) kv.Want {
	want := kv.Want{Version: uint64(given.version), Subset: given.subset != 0}
	if given.wait != 0 {
		want.After = new(uint64(given.after))
	}
	return want
}

//export goFetch
func goFetch(from *C.pinion_context, number C.pinion_node, want *C.pinion_want, first *C.pinion_tensor, places *C.pinion_slice, count C.size_t,
	version *C.uint64_t, text **C.char,
) *C.pinion_error {
	n, err := asNode(number)
	all, bad := sliced(first, places, count)
	var v kv.Version
	switch err = errors.Join(err, bad); {
	case err != nil:
	case n.version != nil:
		err = block(from, func(ctx context.Context) error { return n.version.Read(ctx, all...) })
		v = n.version.Version()
	case want == nil:
		err = errNull
	default:
		err = ask(from, number, func(ctx context.Context, client *kv.Client) (err error) {
			v, err = client.Fetch(ctx, C.GoString(want.name), wanted(want), all...)
			return err
		})
	}
	return giveVersion(v, false, version, text, err)
}

//export goOpenVersion
func goOpenVersion(from *C.pinion_context, n C.pinion_node, want *C.pinion_want, out *C.pinion_node, text **C.char) *C.pinion_error {
	if want == nil || out == nil {
		return fail(errNull)
	}
	var r *kv.VersionReader
	err := ask(from, n, func(ctx context.Context, client *kv.Client) (err error) {
		r, err = client.OpenVersion(ctx, C.GoString(want.name), wanted(want))
		return err
	})
	if err != nil {
		return fail(err)
	}
	return giveVersion(r.Version(), true, nil, text, (&node{version: r}).give(out))
}

//export goVersions
func goVersions(from *C.pinion_context, n C.pinion_node, out **C.char) *C.pinion_error {
	list := []described{}
	err := ask(from, n, func(ctx context.Context, client *kv.Client) error {
		versions, err := client.Versions(ctx)
		for _, v := range versions {
			list = append(list, describe(v, false))
		}
		return err
	})
	return giveJSON(out, list, err)
}

//export goUnpublish
func goUnpublish(from *C.pinion_context, n C.pinion_node, name *C.char) *C.pinion_error {
	return fail(ask(from, n, func(ctx context.Context, client *kv.Client) error { return client.Unpublish(ctx, C.GoString(name)) }))
}
