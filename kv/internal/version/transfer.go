package version

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/async"
	"github.com/pinion-ps/pinion/kv/internal/client"
	"github.com/pinion-ps/pinion/kv/internal/delta"
	"github.com/pinion-ps/pinion/kv/internal/relay"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

const (
	// A batch is the items of one call. A larger one costs fewer waits, and delays the next reader of a chain for longer.
	batchBytes = 2 << 20
	batchItems = 256

	// batches is how many are under way. Their buffers stay in a processor's last cache.
	batches = 4

	// probes is how many items show which version a destination holds.
	probes = 8

	// A delta that turns out too large has cost a copy at each end. After so many in a row, only one item in retryEvery asks for one.
	maxMisses  = 16
	retryEvery = 8
)

// A transfer moves the items of one plan into a destination.
type transfer struct {
	*Reader
	to    *destination
	items []item
	base  string // the ID of the version that the destination seems to hold, or empty

	upstream *upstream     // or nil
	offer    *relay.Stream // or nil

	queue  []order
	flying []*batch
	room   []byte // for the old bytes of one item
	misses int    // items since the last that came as a delta
}

// An order is an item that has yet to come.
type order struct {
	item   int
	direct bool // the other reader does not have it
	raw    bool // its delta has not given the right bytes
}

type batch struct {
	orders   []order
	extracts []client.Extract
	buffers  []relay.Buffer // empty for what lands in the destination
	handle   async.Handle
	relayed  bool
}

// An upstream is another reader, from which this one gets its items for as long as that keeps up.
type upstream struct {
	client   *client.Client
	hangUp   func()
	plan     string
	patience time.Duration
}

func (t *transfer) extract(it *item, key, base string, to []byte) client.Extract {
	selection := wire.Selection{Part: it.part, Base: base, Box: it.from}
	return client.Extract{Server: it.server, Key: key, Selection: selection.Append(nil), To: to}
}

// old returns what the destination has of an item, or nil. That is either its own memory or a copy.
func (t *transfer) old(it *item) (p []byte, inPlace bool) {
	if memory, onGPU := t.to.place(it); memory != nil && !onGPU {
		return memory, true
	}
	if t.room == nil {
		t.room = make([]byte, wire.MaxPart)
	}
	if p = t.room[:it.length]; each(t.to.read, it, it.targets[:1], p) != nil {
		return nil, false
	}
	return p, false
}

// probe chooses the base: the version with which most of a few items agree. A delta of a version from itself is empty, and has its checksum.
func (t *transfer) probe(ctx context.Context) error {
	count := min(probes, len(t.items))
	if t.to.read == nil || count == 0 || t.bases == nil {
		return nil
	}
	var extracts []client.Extract
	sums, unused := make([]uint64, count), t.client.buffer(wire.MaxPart)
	defer unused.Free()
	for i := range count {
		it := &t.items[(2*i+1)*len(t.items)/(2*count)]
		old, _ := t.old(it)
		sums[i] = delta.Sum(old)
		for _, id := range t.bases {
			extracts = append(extracts, t.extract(it, wire.VersionKey(t.name, id, it.leaf), id, unused.Bytes[:it.length]))
		}
	}
	h, err := t.client.StartExtracts(ctx, t.hold, extracts)
	if err = async.Finish(ctx, h, err); err != nil {
		return err
	}
	agree := make([]int, len(t.bases))
	for i, x := range extracts {
		if encoding, _, sum, _ := x.Reply.Parse(len(x.To)); encoding == wire.Delta && sum == sums[i/len(t.bases)] {
			agree[i%len(t.bases)]++
		}
	}
	// Where a delta does not fit, the item comes again from the servers, and not from another reader.
	if most := slices.Max(agree); 2*most >= count {
		t.base = t.bases[slices.Index(agree, most)]
	}
	return nil
}

func (t *transfer) run(ctx context.Context) (err error) {
	for i := range t.items {
		t.queue = append(t.queue, order{item: i})
	}
	for err == nil && len(t.queue)+len(t.flying) > 0 {
		if len(t.queue) > 0 && len(t.flying) < batches {
			err = t.start(ctx)
		} else {
			err = t.finish(ctx)
		}
	}
	t.cancel(true)
	return err
}

// cancel gives up the batches that were asked of another reader, or all, and puts their items back.
func (t *transfer) cancel(all bool) {
	ended, cancel := context.WithCancel(context.Background())
	cancel()
	var back []order
	t.flying = slices.DeleteFunc(t.flying, func(b *batch) bool {
		if all || b.relayed {
			t.quarantined = errors.Is(b.handle.Wait(ended), core.ErrQuarantined) && b.lands() || t.quarantined
			back = append(back, b.orders...)
			b.free()
		}
		return all || b.relayed
	})
	t.queue = append(back, t.queue...)
}

// lands reports whether a server was lent some of the destination.
func (b *batch) lands() bool {
	return slices.ContainsFunc(b.buffers, func(buffer relay.Buffer) bool { return buffer.Bytes == nil })
}

func (b *batch) free() {
	for _, buffer := range b.buffers {
		buffer.Free()
	}
}

func (t *transfer) start(ctx context.Context) (err error) {
	relayed := func(o order) bool { return t.upstream != nil && !o.direct }
	b, from := &batch{relayed: relayed(t.queue[0])}, t.client.Client
	for bytes := 0; len(t.queue) > 0 && relayed(t.queue[0]) == b.relayed && bytes < batchBytes && len(b.orders) < batchItems; t.queue = t.queue[1:] {
		o, base, buffer := t.queue[0], t.base, relay.Buffer{}
		it := &t.items[o.item]
		if o.raw || t.misses >= maxMisses && o.item%retryEvery != 0 {
			base = ""
		}
		// Another reader is never lent the destination: if it stalls, it may write there long after this fetch has ended.
		memory, onGPU := t.to.place(it)
		if memory == nil || base != "" || b.relayed || onGPU && len(it.targets) > 1 || !o.raw && t.offer.Wants(it.length) {
			buffer = t.client.buffer(it.length)
			memory = buffer.Bytes
		}
		x := t.extract(it, it.key, base, memory)
		if b.relayed {
			x, from = client.Extract{Key: t.upstream.plan, Item: o.item, To: memory}, t.upstream.client
		}
		b.orders, b.extracts, b.buffers, bytes = append(b.orders, o), append(b.extracts, x), append(b.buffers, buffer), bytes+it.length
	}
	if b.handle, err = from.StartExtracts(ctx, t.hold, b.extracts); err != nil {
		b.free()
		return err
	}
	t.flying, t.touched = append(t.flying, b), t.touched || b.lands()
	return nil
}

func (t *transfer) finish(ctx context.Context) error {
	b, within := t.flying[0], ctx
	t.flying = t.flying[1:]
	defer b.free()
	if b.relayed {
		var cancel context.CancelFunc
		within, cancel = context.WithTimeout(ctx, t.upstream.patience)
		defer cancel()
	}
	switch err := b.handle.Wait(within); {
	case err != nil && b.relayed && ctx.Err() == nil:
		t.client.Logger.Debug("another reader did not relay a version, so the rest comes from the servers", "name", t.name, "cause", err)
		t.cancel(false)
		t.upstream.hangUp()
		t.upstream, t.queue = nil, append(b.orders, t.queue...)
		return nil
	case err != nil:
		t.quarantined = errors.Is(err, core.ErrQuarantined) && b.lands() || t.quarantined
		return cmp.Or(context.Cause(ctx), err)
	}
	var again []order
	for i, o := range b.orders {
		retry, err := t.deliver(o, &b.extracts[i], &b.buffers[i], b.relayed)
		if err != nil {
			return err
		}
		if retry != o {
			again = append(again, retry)
		}
	}
	t.queue = slices.Insert(t.queue, 0, again...)
	return nil
}

// deliver puts what has come in its targets, and offers it to other readers. It returns the order changed if the item must come again.
func (t *transfer) deliver(o order, x *client.Extract, buffer *relay.Buffer, relayed bool) (order, error) {
	it := &t.items[o.item]
	encoding, length, sum, err := x.Reply.Parse(it.length)
	switch {
	case err != nil:
		return o, err
	case encoding == wire.Absent && relayed:
		return order{item: o.item, direct: true}, nil
	case encoding == wire.Absent:
		return o, errLost(t.name, t.Number)
	case encoding == wire.Delta && (o.raw || t.base == ""):
		return o, wire.Malformed("reply")
	}
	if !o.raw {
		defer t.offer.Give(o.item, x.Reply, buffer)
	}
	p, inPlace, targets := x.To, buffer.Bytes == nil, it.targets
	t.Moved, t.touched = t.Moved+int64(length), true
	if t.misses++; encoding == wire.Delta {
		t.misses = 0
		if p, inPlace = t.old(it); p == nil || !delta.Apply(p, x.To[:length], sum) {
			return order{item: o.item, direct: true, raw: true}, nil
		}
	}
	if inPlace {
		targets = targets[1:]
	}
	return o, each(t.to.write, it, targets, p)
}
