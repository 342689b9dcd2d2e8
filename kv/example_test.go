package kv_test

import (
	"context"
	"fmt"
	"log"
	"sync"

	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// serve stands in for "kvserver serve". A real job also sets Config.Providers to
// all.Providers(), so that tensors go over shared memory or RDMA.
func serve(workers int) (cfg kv.Config, stop func()) {
	cfg = kv.Config{Token: "a secret"}
	service, err := kv.Serve(context.Background(), cfg, workers)
	check(err)
	cfg.Scheduler = service.Addr()
	return cfg, func() { check(service.Close()) }
}

// Two workers average their gradients. Each would usually be a process of its own.
func ExampleWorker_PushPull() {
	ctx := context.Background()
	cfg, stop := serve(2)
	defer stop()

	var workers sync.WaitGroup
	for range 2 {
		workers.Go(func() {
			w, err := kv.Join(ctx, cfg)
			check(err)
			gradient := []float32{1, float32(w.Rank())}
			tensors := []kv.Tensor{kv.Wrap("gradient", gradient)}
			check(w.PushPull(ctx, kv.Mean, tensors, tensors))
			fmt.Println(gradient)
			check(w.Close())
		})
	}
	workers.Wait()
	// Output:
	// [1 0.5]
	// [1 0.5]
}

func ExampleClient_Push() {
	ctx := context.Background()
	cfg, stop := serve(1)
	defer stop()

	c, err := kv.Visit(ctx, cfg)
	check(err)
	check(c.Push(ctx, kv.Set, kv.Wrap("counts", []int64{10, 20})))
	check(c.Push(ctx, kv.Add, kv.Wrap("counts", []int64{1, 2})))
	counts := make([]int64, 2)
	check(c.Pull(ctx, kv.Wrap("counts", counts)))
	fmt.Println(counts)
	fmt.Println(c.Push(ctx, kv.Add, kv.Wrap("counts", []float32{1})))
	check(c.Close())
	// Output:
	// [11 22]
	// key "counts" is stored as int64[2], but this tensor is float32[1]
	// use the stored type and shape, or another key
	// nothing was applied
}

// Each layer's round starts as soon as its gradient is ready, from pool memory.
func ExampleWorker_StartPushPull() {
	ctx := context.Background()
	cfg, stop := serve(1)
	defer stop()

	w, err := kv.Join(ctx, cfg)
	check(err)
	var gradients []kv.Tensor
	var handles []kv.Handle
	for layer := range 3 {
		gradient, err := w.Alloc(fmt.Sprint("layer ", layer), dtype.Float32, 512, 512)
		check(err)
		values := kv.Values[float32](gradient)
		for i := range values {
			values[i] = float32(layer)
		}
		h, err := w.StartPushPull(ctx, kv.Sum, []kv.Tensor{gradient}, []kv.Tensor{gradient})
		check(err)
		gradients, handles = append(gradients, gradient), append(handles, h)
	}
	for layer, h := range handles {
		check(h.Wait(ctx))
		fmt.Println(gradients[layer].Key, "sums to", kv.Values[float32](gradients[layer])[0])
		check(gradients[layer].Free())
	}
	check(w.Barrier(ctx))
	check(w.Close())
	// Output:
	// layer 0 sums to 0
	// layer 1 sums to 1
	// layer 2 sums to 2
}
