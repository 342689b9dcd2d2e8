package client

import (
	"context"
	"fmt"
	"math/bits"
	"unsafe"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/internal/async"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/optimize"
	"github.com/pinion-ps/pinion/kv/internal/tensor"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A batch is the ids of one call on a table, each once, sorted by server. It keeps its storage when its call is reused.
type batch struct {
	ids    []uint64
	places []uint32 // in ids, of each id that the caller gave
	ends   []int    // of each server's ids

	staged core.Buffer // a row for each of ids, unless those are the caller's own
	out    []float32   // the caller's rows, to be filled from staged
	width  int
	sums   bool // out has bags, which are made of terms
	terms  []term

	// These are merge's scratch memory.
	hashed []uint32
	firsts []uint64
	moved  []uint32
	shape  [2]int64
}

func (b *batch) row(place uint32) []float32 {
	return unsafe.Slice((*float32)(unsafe.Pointer(&b.staged.Bytes()[4*b.width*int(place)])), b.width)
}

// merge finds the ids that differ, and sorts them by server.
func (b *batch) merge(ids []uint64, servers int) {
	size := bits.Len(uint(2 * len(ids)))
	b.hashed, b.firsts, b.places = container.Zeroed(b.hashed, 1<<size), b.firsts[:0], b.places[:0]
	for _, id := range ids {
		at := ((id ^ id>>29) * 0x9E3779B97F4A7C15) >> (64 - size)
		for b.hashed[at] != 0 && b.firsts[b.hashed[at]-1] != id {
			at = (at + 1) & (1<<size - 1)
		}
		if b.hashed[at] == 0 {
			b.firsts = append(b.firsts, id)
			b.hashed[at] = uint32(len(b.firsts))
		}
		b.places = append(b.places, b.hashed[at]-1)
	}
	b.ends, b.ids, b.moved = container.Zeroed(b.ends, servers), container.Zeroed(b.ids, len(b.firsts)), b.moved[:0]
	for _, id := range b.firsts {
		home := wire.RowHome(id, servers)
		b.moved = append(b.moved, uint32(home))
		b.ends[home]++
	}
	for home, start := 0, 0; home < servers; home++ {
		b.ends[home], start = start, start+b.ends[home]
	}
	for i, home := range b.moved {
		b.ids[b.ends[home]], b.moved[i] = b.firsts[i], uint32(b.ends[home])
		b.ends[home]++
	}
	for i, first := range b.places {
		b.places[i] = b.moved[first]
	}
}

// stage gathers the rows of a push.
func (b *batch) stage(rows []float32, set bool) {
	seen := container.Zeroed(b.hashed, len(b.ids))
	for i, place := range b.places {
		to, from := b.row(place), rows[i*b.width:][:b.width]
		if set || seen[place] == 0 {
			seen[place] = 1
			copy(to, from)
			continue
		}
		for j, value := range from {
			to[j] += value
		}
	}
}

// end gives a pull's rows to the caller if it has succeeded.
func (b *batch) end(succeeded bool) {
	switch {
	case !succeeded || b.out == nil:
	case b.sums:
		clear(b.out)
		for _, t := range b.terms {
			optimize.AddScaled(b.out[int(t.bag)*b.width:], b.row(t.place), t.weight)
		}
	default:
		for i, place := range b.places {
			copy(b.out[i*b.width:], b.row(place))
		}
	}
	_ = b.staged.Free() // It is freed here alone.
	b.staged, b.out, b.sums = core.Buffer{}, nil, false
}

func (b *batch) alloc(c *Client, rows int) (_ []byte, err error) {
	if b.staged, err = c.Pool.Alloc(4 * b.width * rows); err != nil {
		return nil, fmt.Errorf("gather %d rows: %w", rows, err)
	}
	return b.staged.Bytes(), nil
}

// fill returns the memory that the servers read or write.
func (b *batch) fill(c *Client, header *wire.Request, ids []uint64, rows []float32, mapped bool) (_ []byte, err error) {
	// A single server that has the caller's memory mapped copies a repeated row sooner than this side could find the repeats.
	if header.Op == wire.PullRows && len(c.servers) == 1 && mapped {
		b.ids, b.ends = append(b.ids[:0], ids...), append(b.ends[:0], len(ids))
		return tensor.Bytes(rows), nil
	}
	b.merge(ids, len(c.servers))
	if header.Flags.Has(wire.FlagDrop) || header.Op == wire.PullRows && len(c.servers) == 1 && len(b.ids) == len(ids) {
		return tensor.Bytes(rows), nil
	}
	if _, err = b.alloc(c, len(b.ids)); err != nil {
		return nil, err
	}
	b.out = nil
	if header.Op == wire.PullRows {
		b.out = rows
	} else {
		b.stage(rows, header.Flags.Has(wire.FlagSet))
	}
	return b.staged.Bytes(), nil
}

// checkHost refuses memory on a GPU, and reports whether the last is the pool's.
func (c *Client) checkHost(key string, memory ...[]byte) (pooled bool, err error) {
	for _, mem := range memory {
		var gpu core.GPU
		if gpu, pooled, err = tensor.Find(c.Pool, key, mem); err != nil {
			return false, err
		} else if gpu != nil {
			return false, core.Errorf(core.ErrInvalid, "table %s: ids and rows must be in host memory", wire.Quote(key)).Fix("copy them from the GPU first")
		}
	}
	return pooled, nil
}

func rowsPerRequest(width int) int { return min(wire.MaxRows, wire.MaxPart/(4*width)) }

// StartRows starts a PushRows or a PullRows, of which header has the op, the flags, the rule, the initialiser and the policy.
// Every server gets at least one request, so that all know the table and count its steps.
func (c *Client) StartRows(ctx context.Context, scope Scope, header wire.Request, key string, width int, ids []uint64, rows []float32) (async.Handle, error) {
	pooled, err := c.checkHost(key, tensor.Bytes(ids), tensor.Bytes(rows))
	if err != nil {
		return async.Handle{}, err
	}
	each := rowsPerRequest(width)
	return c.startListed(ctx, scope, header.Op, len(ids)/each+1, []string{key}, func(k *call) error {
		b, mapped := &k.batch, pooled && c.servers[0].peer.Provider() == "shm"
		b.width = width
		c.mu.Unlock()
		mem, err := b.fill(c, &header, ids, rows, mapped)
		if err == nil && header.Steps() && !optimize.Finite(mem) {
			b.end(false)
			err = core.Errorf(core.ErrInvalid, "a gradient for table %s is not finite", wire.Quote(key)).Fix("skip this step")
		}
		c.mu.Lock()
		if err == nil {
			k.describeRows(header, key, mem, each)
		}
		return err
	})
}

func (k *call) describeRows(header wire.Request, key string, mem []byte, each int) {
	b, from := &k.batch, 0
	for rank := range k.client.servers {
		for header.Flags |= wire.FlagFirst; from < b.ends[rank] || header.Flags.Has(wire.FlagFirst); header.Flags &^= wire.FlagFirst {
			n := min(each, b.ends[rank]-from)
			k.requestRows(header, key, rank, tensor.Bytes(b.ids[from:][:n]), n, mem[min(4*b.width*from, len(mem)):])
			from += n
		}
	}
}

// requestRows adds a request for so many rows, which lie at the start of mem unless they are dropped.
func (k *call) requestRows(header wire.Request, key string, rank int, payload []byte, n int, mem []byte) *request {
	b, r := &k.batch, k.newRequest(k.client.servers[rank], key, 0)
	size := 4 * b.width * n
	switch r.listed = payload; {
	case n == 0 || header.Flags.Has(wire.FlagDrop):
	case header.Op == wire.PullRows:
		r.to = mem[:size]
	default:
		r.from = mem[:size]
	}
	b.shape = [2]int64{int64(n), int64(b.width)}
	header.DType, header.Shape, header.Length, header.Size = dtype.Float32, b.shape[:], int64(size), int64(size)
	r.describe(header)
	return r
}
