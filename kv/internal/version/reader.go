package version

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/tensor"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A Reader has one version open. It is for one goroutine.
type Reader struct {
	*held
	client *Client
	name   string
	want   Want

	// These are of the read under way.
	touched, quarantined bool
}

// Open returns a version, which the caller closes.
func (c *Client) Open(ctx context.Context, name string, want Want) (*Reader, error) {
	h, err := open(ctx, c, name, want, c.uses(func(provider string) bool { return provider == "tcp" }))
	if err != nil {
		return nil, err
	}
	return &Reader{held: h, client: c, name: name, want: want}, nil
}

// Close may be called again.
func (r *Reader) Close() {
	if r.hold != 0 {
		r.client.Release(r.hold)
		r.hold = 0
	}
}

// Read fills tensors, or slices of them. With newer, it goes on to another version that meets the want if this one is taken away meanwhile.
func (r *Reader) Read(ctx context.Context, tensors []tensor.Tensor, newer bool) (err error) {
	wanted, gpus := make([]slice, len(tensors)), make([]core.GPU, len(tensors))
	for i := 0; i < len(tensors) && err == nil; i++ {
		if wanted[i], err = newSlice(tensors[i], false); err == nil {
			gpus[i], err = tensor.Await(ctx, r.client.Pool, &wanted[i].Tensor)
		}
	}
	if err != nil {
		return fmt.Errorf("%w\n%s", err, Untouched)
	}
	return r.read(ctx, wanted, inMemory(wanted, gpus), newer)
}

// Stream gives write the bytes of tensors that have no data. base may be nil.
func (r *Reader) Stream(ctx context.Context, tensors []tensor.Tensor, base, write Access) (err error) {
	wanted := make([]slice, len(tensors))
	for i, t := range tensors {
		t.Data = nil
		if wanted[i], err = newSlice(t, true); err != nil {
			return err
		}
	}
	return r.read(ctx, wanted, &destination{read: base, write: write}, false)
}

// Untouched ends the error of a fetch that does not match [wire.ErrTouched].
const Untouched = "the destination was not touched"

// read sees a fetch through the loss of its hold, as when a server restarts.
func (r *Reader) read(ctx context.Context, wanted []slice, to *destination, newer bool) error {
	if r.hold == 0 {
		return core.Errorf(core.ErrClosed, "version %d of %s has been closed", r.Number, wire.Quote(r.name))
	}
	r.touched, r.quarantined, r.Moved = false, false, 0
	var last error
	_ = r.client.Retry(ctx, func() error {
		if last != nil {
			if last = r.reopen(ctx, newer); last != nil {
				return nil // That has been tried for long enough.
			}
		}
		if last = r.fill(ctx, wanted, to); r.quarantined {
			last = errors.Join(last, core.ErrQuarantined)
			return nil
		}
		return last
	})
	switch {
	case last == nil:
		r.client.have(ctx, r.name, r.Number)
		return nil
	case to.memory == nil: // The caller knows what it was given.
		return fmt.Errorf("fetch version %d of %s: %w", r.Number, wire.Quote(r.name), last)
	case r.touched:
		return errors.Join(fmt.Errorf("fetch version %d of %s: %w", r.Number, wire.Quote(r.name), last), wire.ErrTouched)
	}
	return fmt.Errorf("fetch version %d of %s: %w\n%s", r.Number, wire.Quote(r.name), last, Untouched)
}

func (r *Reader) reopen(ctx context.Context, newer bool) error {
	want := r.want
	if !newer {
		want.Version, want.After = r.Number, nil
	}
	next, err := r.client.Open(ctx, r.name, want)
	if err == nil {
		r.Close()
		next.Moved, r.held = r.Moved, next.held
	}
	return err
}

func (r *Reader) fill(ctx context.Context, wanted []slice, to *destination) error {
	fill, compare, err := r.match(wanted, r.want.Subset)
	if err != nil {
		return err
	}
	reads, err := r.reads(wanted, fill)
	checks, errChecks := r.reads(wanted, compare)
	if err = cmp.Or(err, errChecks); err != nil {
		return err
	}
	c := r.client
	t := &transfer{Reader: r, to: to, items: items(reads, r.name, r.ID, c.Servers())}
	if err = t.probe(ctx); err != nil {
		return err
	}
	end := c.joinChain(ctx, t, digest(reads, r.ID, t.base))
	err = t.run(ctx)
	end()
	if err != nil || len(checks) == 0 {
		return err
	}
	return (&transfer{Reader: r, to: to.comparing(wanted), items: items(checks, r.name, r.ID, c.Servers())}).run(ctx)
}

// Infos describes the tensors, by key.
func (m *Manifest) Infos() []tensor.Info {
	infos := make([]tensor.Info, len(m.Tensors))
	for i := range m.Tensors {
		infos[i] = m.Tensors[i].Info()
		infos[i].Shape = slices.Clone(infos[i].Shape)
	}
	return infos
}

// Ties gives for each tensor the index of the first that is tied to it, which may be its own.
func (m *Manifest) Ties() []int {
	ties, first := make([]int, len(m.Tensors)), map[string]int{}
	for i, e := range m.Tensors {
		id := fmt.Sprint(e.Type, e.Shape)
		for _, p := range e.Pieces {
			id += p.Leaf + p.String()
		}
		if _, seen := first[id]; !seen || e.Pieces == nil {
			first[id] = i
		}
		ties[i] = first[id]
	}
	return ties
}
