package main

// #include "guard.h"
import "C"

import (
	"context"
	"errors"
	"unsafe"

	"github.com/pinion-ps/pinion/kv"
)

// ask is for a call on a client that is never short.
func ask(from *C.pinion_context, n C.pinion_node, f func(context.Context, *kv.Client) error) error {
	client, err := asClient(n)
	if err != nil {
		return err
	}
	return block(from, func(ctx context.Context) error { return f(ctx, client) })
}

type stored struct {
	Key   string  `json:"key"`
	DType int     `json:"dtype"`
	Shape []int64 `json:"shape"`
}

func storedAs(i kv.Info) stored { return stored{i.Key, int(i.DType), append([]int64{}, i.Shape...)} }

//export goList
func goList(from *C.pinion_context, n C.pinion_node, out **C.char) *C.pinion_error {
	list := []stored{}
	err := ask(from, n, func(ctx context.Context, client *kv.Client) error {
		infos, err := client.List(ctx)
		for _, i := range infos {
			list = append(list, storedAs(i))
		}
		return err
	})
	return giveJSON(out, list, err)
}

//export goDelete
func goDelete(from *C.pinion_context, n C.pinion_node, first *C.pinion_tensor, count C.size_t) *C.pinion_error {
	client, transaction, err := asWriter(n)
	if count > kv.MaxKeys || count > 0 && first == nil {
		err = invalid("%d keys cannot lie at %p", count, first)
	}
	if err != nil {
		transaction.note(err)
		return fail(err)
	}
	var keys []string
	for _, t := range unsafe.Slice(first, count) {
		keys = append(keys, key(t.key, t.key_size, ""))
	}
	return fail(block(from, func(ctx context.Context) error { return client.Delete(ctx, keys...) }))
}

//export goCheckpoint
func goCheckpoint(from *C.pinion_context, n C.pinion_node, version *C.uint64_t) *C.pinion_error {
	return fail(ask(from, n, func(ctx context.Context, client *kv.Client) error {
		saved, err := client.Checkpoint(ctx)
		if version != nil {
			*version = C.uint64_t(saved.Version)
		}
		return err
	}))
}

func optimizer(given *C.pinion_optimizer) (o kv.Optimizer, err error) {
	kinds := [...]func(float64) kv.Optimizer{
		C.PINION_SGD: kv.SGD, C.PINION_ADAGRAD: kv.Adagrad, C.PINION_ADAM: kv.Adam,
		C.PINION_ADAMW: kv.AdamW, C.PINION_ROWWISE_ADAGRAD: kv.RowWiseAdagrad, C.PINION_FTRL: kv.FTRL,
	}
	if given == nil || int(given.kind) >= len(kinds) {
		return o, invalid("the optimizer is NULL, or of no known kind")
	}
	o = kinds[given.kind](float64(given.learning_rate))
	o.WeightDecay, o.Momentum, o.Beta1, o.Beta2, o.Epsilon = float64(given.weight_decay), float64(given.momentum), float64(given.beta1), float64(given.beta2), float64(given.epsilon)
	o.L1, o.L2, o.Beta = float64(given.l1), float64(given.l2), float64(given.beta)
	return o, nil
}

//export goStep
func goStep(from *C.pinion_context, n C.pinion_node, given *C.pinion_optimizer, first *C.pinion_tensor, count C.size_t, later *C.pinion_call) *C.pinion_error {
	c := newCall(from)
	client, err := c.writer(n)
	o, bad := optimizer(given)
	if err = errors.Join(err, bad); err == nil {
		c.in, err = tensors(c.in, first, count)
	}
	return c.run(err, later, func(ctx context.Context) (kv.Handle, error) { return client.StartStep(ctx, o, c.in...) })
}
