package client

import (
	"context"
	"encoding/binary"
	"math"

	"github.com/pinion-ps/pinion/kv/internal/async"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/tensor"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// Bags are runs of ids. Package kv documents them, and has checked them.
type Bags struct {
	IDs     []uint64
	Offsets []int64
	Weights []float32
}

// A term adds a multiple of a staged row to a bag.
type term struct {
	bag, place uint32
	weight     float32
}

// A sack is one request for sums.
type sack struct {
	server, rows int
	payload      []byte
}

// StartBags starts a PullRows that leaves the sum of each bag in out. The servers sum where that moves fewer bytes.
func (c *Client) StartBags(ctx context.Context, scope Scope, header wire.Request, key string, width int, bags Bags, out []float32) (async.Handle, error) {
	if _, err := c.checkHost(key, tensor.Bytes(bags.IDs), tensor.Bytes(bags.Offsets), tensor.Bytes(bags.Weights), tensor.Bytes(out)); err != nil {
		return async.Handle{}, err
	}
	each := rowsPerRequest(width)
	return c.startListed(ctx, scope, wire.PullRows, len(bags.IDs)/each+1, []string{key}, func(k *call) error {
		b := &k.batch
		c.mu.Unlock()
		b.width = width
		sacks, count := b.plan(bags, len(c.servers), each)
		mem, err := b.alloc(c, count)
		c.mu.Lock()
		if err != nil {
			return err
		}
		if b.out, b.sums = out, true; sacks == nil {
			k.describeRows(header, key, mem, each)
		}
		if header.Flags |= wire.FlagBags; len(bags.Weights) > 0 {
			header.Flags |= wire.FlagWeighted
		}
		for _, s := range sacks {
			k.requestRows(header, key, s.server, s.payload, s.rows, mem)
			mem = mem[4*width*s.rows:]
		}
		return nil
	})
}

// plan sets the terms, and returns how many rows are staged. Without sacks, those are one for each id that differs.
func (b *batch) plan(bags Bags, servers, each int) (_ []sack, count int) {
	b.merge(bags.IDs, servers)
	b.terms = b.terms[:0]
	sums, lastBag := 0, container.Zeroed(b.hashed, servers)
	for i, bag := 0, 0; i < len(bags.IDs); i++ {
		for bag < len(bags.Offsets) && bags.Offsets[bag] <= int64(i) {
			bag++
		}
		t := term{uint32(bag - 1), b.places[i], 1}
		if len(bags.Weights) > 0 {
			t.weight = bags.Weights[i]
		}
		if last := &lastBag[wire.RowHome(bags.IDs[i], servers)]; *last != uint32(bag) {
			*last, sums = uint32(bag), sums+1
		}
		b.terms = append(b.terms, t)
	}
	if row := 4 * b.width; sums*(row+2)+8*len(bags.IDs)+4*len(bags.Weights) >= len(b.ids)*(row+8) {
		return nil, len(b.ids)
	}
	return b.pack(len(bags.Weights) > 0, servers, each), len(b.terms)
}

// pack turns the terms into requests, and leaves a term for each sum that those give.
func (b *batch) pack(weighted bool, servers, each int) (sacks []sack) {
	le, shares := binary.LittleEndian, make([][]term, servers)
	for _, t := range b.terms {
		home := wire.RowHome(b.ids[t.place], servers)
		shares[home] = append(shares[home], t)
	}
	b.terms = b.terms[:0]
	for server, rest := range shares {
		for len(rest) > 0 {
			s, n := sack{server: server, payload: make([]byte, 0, 14*min(len(rest), wire.MaxBagIDs))}, 0
			for most := min(len(rest), wire.MaxBagIDs); n < most && s.rows < each; s.rows++ {
				bag := rest[n].bag
				for n < most && rest[n].bag == bag {
					n++
				}
				s.payload, b.terms = le.AppendUint16(s.payload, uint16(n)), append(b.terms, term{bag, uint32(len(b.terms)), 1})
			}
			for _, t := range rest[:n] {
				s.payload = le.AppendUint64(s.payload, b.ids[t.place])
			}
			for i := 0; weighted && i < n; i++ {
				s.payload = le.AppendUint32(s.payload, math.Float32bits(rest[i].weight))
			}
			sacks, rest = append(sacks, s), rest[n:]
		}
	}
	return sacks
}
