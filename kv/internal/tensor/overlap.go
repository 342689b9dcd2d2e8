package tensor

import (
	"bytes"
	"cmp"
	"context"
	"slices"
	"sync"
	"unsafe"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/wire"
	"github.com/pinion-ps/pinion/mempool"
)

// A call acts as if it read all its inputs before it wrote any output. Servers keep no such order, so where an output
// shares memory with another tensor of the call, all but one of those work on copies, which are written back at the end.

// Address is where memory starts.
func Address(memory []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(memory))) }

// Same reports whether two slices of one length are the same memory, and not empty.
func Same(a, b []byte) bool { return len(a) > 0 && Address(a) == Address(b) }

// Copy copies on the host if gpu is nil. The slices have one length.
func Copy(gpu core.GPU, dst, src []byte) error {
	if gpu != nil {
		return gpu.Copy(dst, src)
	}
	copy(dst, src)
	return nil
}

// Apart reports whether two slices that are not empty share no byte.
func Apart(a, b []byte) bool {
	return Address(a)+uintptr(len(a)) <= Address(b) || Address(b)+uintptr(len(b)) <= Address(a)
}

// An extent is the memory of an input or an output. That of a round in place is an output's.
type extent struct {
	from, to uintptr
	index    int
	out      bool
}

// Overlaps finds the tensors of a call that share memory. It is safe for concurrent use.
type Overlaps struct {
	mu          sync.Mutex
	last, apart []extent // as given; apart is those of the last call that had no overlap
	sorted      []extent
}

// clusters returns the runs of extents that overlap, and of which one is an output. With paired, in and out belong together by index.
func (o *Overlaps) clusters(in, out []Tensor, paired bool) (found [][]extent) {
	if len(out) == 0 || len(out) == 1 && (len(in) == 0 || len(in) == 1 && (paired && Same(in[0].Data, out[0].Data) || Apart(in[0].Data, out[0].Data))) {
		return nil
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.last = container.Emptied(o.last)
	add := func(memory []byte, index int, out bool) {
		if len(memory) > 0 {
			o.last = append(o.last, extent{Address(memory), Address(memory) + uintptr(len(memory)), index, out})
		}
	}
	for i := range in {
		if !paired || !Same(in[i].Data, out[i].Data) {
			add(in[i].Data, i, false)
		}
	}
	for i := range out {
		add(out[i].Data, i, true)
	}
	if slices.Equal(o.last, o.apart) { // A training loop makes the same call again and again.
		return nil
	}
	o.sorted = append(container.Emptied(o.sorted), o.last...)
	slices.SortFunc(o.sorted, func(a, b extent) int { return cmp.Compare(a.from, b.from) })
	for rest := o.sorted; len(rest) > 0; {
		n, end := 1, rest[0].to
		for ; n < len(rest) && rest[n].from < end; n++ {
			end = max(end, rest[n].to)
		}
		if n > 1 && slices.ContainsFunc(rest[:n], func(e extent) bool { return e.out }) {
			found = append(found, slices.Clone(rest[:n]))
		}
		rest = rest[n:]
	}
	if found == nil {
		o.last, o.apart = o.apart, o.last
	}
	return found
}

// Copies stand in for the tensors of a call that share memory. The methods do nothing to nil.
type Copies struct {
	In, Out []Tensor // for the call to use

	outputs []Tensor    // the caller's, each of which knows its GPU
	copied  []bool      // by index
	pairs   [][2]extent // outputs that overlap, and whose results must agree there
	has     map[uintptr]bool
}

// Separate returns nil if the tensors of a round, a pull or an exchange can be used where they lie. Otherwise it waits for those that it copies.
// Where the outputs of a pull overlap, the later one counts. Those of a round must have the same values, and those of an exchange are refused.
func (o *Overlaps) Separate(ctx context.Context, pool *mempool.Pool, op wire.Op, in, out []Tensor) (*Copies, error) {
	clusters := o.clusters(in, out, op == wire.Round)
	if clusters == nil {
		return nil, nil
	}
	c := &Copies{In: Clone(in), Out: Clone(out), outputs: Clone(out), copied: make([]bool, max(len(in), len(out))), has: map[uintptr]bool{}}
	for _, cluster := range clusters {
		if err := c.plan(pool, op, cluster); err != nil {
			return nil, err
		}
	}
	for i, copied := range c.copied {
		if !copied {
			continue
		}
		if err := c.copy(ctx, pool, op, i); err != nil {
			return nil, err
		}
	}
	if op != wire.Round {
		c.pairs = nil
	}
	if op == wire.Send {
		c.copied = nil
	}
	return c, c.compare(c.In, "their inputs differ there")
}

// plan chooses which of a cluster's tensors are copied.
func (c *Copies) plan(pool *mempool.Pool, op wire.Op, cluster []extent) error {
	keep, reach := len(c.copied), extent{}
	for _, e := range cluster {
		if !e.out {
			continue
		}
		if keep = min(keep, e.index); e.from < reach.to {
			a, b := &c.Out[reach.index], &c.Out[e.index]
			if op == wire.Send || op == wire.Round && (a.DType != b.DType || (e.from-reach.from)*8%uintptr(a.DType.Bits()) != 0) {
				return c.refusal(reach, e, "no one result fits both")
			}
			c.pairs = append(c.pairs, [2]extent{reach, e})
		}
		if e.to > reach.to {
			reach = e
		}
	}
	gpu, _, err := Find(pool, c.Out[keep].Key, c.Out[keep].Data)
	// Only the host's memory can be compared. And a round that fails marks what it has overwritten only if that is its own input.
	if gpu != nil || op == wire.Round && !Same(c.In[keep].Data, c.Out[keep].Data) {
		keep = -1
	}
	for _, e := range cluster {
		if !e.out || op != wire.Send && e.index != keep {
			c.copied[e.index] = true
		}
	}
	return err
}

func (c *Copies) copy(ctx context.Context, pool *mempool.Pool, op wire.Op, i int) (err error) {
	standIn := func(t *Tensor, memory []byte) { t.Data, t.gpu, t.buffer = memory, nil, core.Buffer{} }
	var memory []byte
	if op.Gives() {
		var gpu core.GPU
		if gpu, err = Await(ctx, pool, &c.In[i]); err == nil {
			memory = make([]byte, len(c.In[i].Data))
			err = Copy(gpu, memory, c.In[i].Data)
		}
		standIn(&c.In[i], memory)
	} else {
		memory = make([]byte, len(c.Out[i].Data))
	}
	if op.Takes() && err == nil {
		c.outputs[i].gpu, err = Await(ctx, pool, &c.Out[i])
		standIn(&c.Out[i], memory)
	}
	c.has[Address(memory)] = true
	return err
}

// compare fails unless some tensors, which lie on the host, agree wherever the outputs at their indexes overlap.
func (c *Copies) compare(tensors []Tensor, otherwise string) error {
	for _, pair := range c.pairs {
		a, b := pair[0], pair[1]
		n := min(a.to, b.to) - b.from
		if !bytes.Equal(tensors[a.index].Data[b.from-a.from:][:n], tensors[b.index].Data[:n]) {
			return c.refusal(a, b, otherwise)
		}
	}
	return nil
}

func (c *Copies) refusal(a, b extent, why string) error {
	return core.Errorf(core.ErrInvalid, "the outputs of keys %s and %s share memory, and %s", wire.Quote(c.Out[a.index].Key), wire.Quote(c.Out[b.index].Key), why).
		Fix("give each its own memory")
}

// Has reports whether some memory is one of the copies.
func (c *Copies) Has(memory []byte) bool { return c != nil && c.has[Address(memory)] }

// Finish writes the results of a call that has succeeded to its outputs.
func (c *Copies) Finish() (err error) {
	if c == nil {
		return nil
	}
	err = c.compare(c.Out, "another worker's values differ there")
	for i := 0; i < len(c.copied) && err == nil; i++ {
		if c.copied[i] {
			err = Copy(c.outputs[i].gpu, c.outputs[i].Data, c.Out[i].Data)
		}
	}
	return err
}
