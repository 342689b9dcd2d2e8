package version

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// maxBases is how many versions a reader's tensors are compared with.
const maxBases = 4

// A Want chooses a version. Package kv documents it.
type Want struct {
	Version uint64
	After   *uint64
	Subset  bool
}

// A held version stays on the servers until its hold is released, unless a publisher needs the memory.
type held struct {
	Version
	hold  uint64
	bases []string // the IDs of those from which a delta can be made, likeliest first
}

// open waits if the want says so. With deltas it also holds the versions that the reader may have.
func open(ctx context.Context, s Store, name string, want Want, deltas bool) (h *held, err error) {
	if err = checkName(name); err != nil {
		return nil, err
	}
	q := wire.Query{Kind: wire.QueryRead, Name: name}
	if want.After != nil && want.Version != 0 {
		return nil, core.Errorf(core.ErrInvalid, "ask either for version %d or for one after %d", want.Version, *want.After)
	} else if want.After != nil {
		q.Kind, q.After = wire.QueryWait, *want.After
	}
	err = s.Retry(ctx, func() error {
		for {
			a, err := s.Consult(ctx, q)
			if err != nil && q.Kind == wire.QueryWait {
				return fmt.Errorf("waiting for a version of %s after %d: %w", wire.Quote(name), q.After, err)
			} else if err != nil {
				return err
			}
			h, err = hold(ctx, s, name, &a.Index, want, deltas)
			if !errors.Is(err, wire.ErrLost) || q.Kind != wire.QueryWait {
				return err
			}
			q.After = a.Newest().Number // The next will be whole.
		}
	})
	return h, err
}

func choose(name string, x *wire.Index, number uint64) (wire.Kept, error) {
	switch i := slices.IndexFunc(x.Versions, func(v wire.Kept) bool { return v.Number == number }); {
	case x.Lost:
		return wire.Kept{}, core.Errorf(wire.ErrLost, "the versions of %s were lost with a server that had no --data", wire.Quote(name)).Fix("publish one again")
	case len(x.Versions) == 0:
		return wire.Kept{}, errUnknownName(name)
	case number == 0:
		return x.Newest(), nil
	case i >= 0:
		return x.Versions[i], nil
	case number > x.Last:
		return wire.Kept{}, core.Errorf(wire.ErrUnknownKey, "version %d of %s has not been published: the versions are %s", number, wire.Quote(name), remaining(x)).
			Fix("wait for it by asking for one after version %d", number-1)
	}
	return wire.Kept{}, core.Errorf(wire.ErrUnknownKey, "version %d of %s has gone: those that remain are %s", number, wire.Quote(name), remaining(x)).
		Fix("fetch one of those, or have the publisher keep more")
}

func hold(ctx context.Context, s Store, name string, x *wire.Index, want Want, deltas bool) (h *held, err error) {
	h = new(held)
	if h.Kept, err = choose(name, x, want.Version); err != nil {
		return nil, err
	}
	prefixes := []string{wire.VersionKey(name, h.ID, "")}
	if deltas {
		h.bases = bases(x, h.ID, want.After)
	}
	for _, id := range h.bases {
		prefixes = append(prefixes, wire.VersionKey(name, id, ""))
	}
	if h.hold, err = s.Hold(ctx, prefixes); err == nil {
		if h.Manifest, err = getManifest(ctx, s, prefixes[0], h.Kept.Manifest); err != nil {
			s.Release(h.hold)
		}
	}
	switch {
	case errors.Is(err, wire.ErrUnknownKey):
		return nil, wire.Again(core.Errorf(wire.ErrUnknownKey, "version %d of %s went before it could be read", h.Number, wire.Quote(name)).Fix("have the publisher keep more"))
	case errors.Is(err, wire.ErrLost):
		return nil, errLost(name, h.Number)
	case err != nil:
		return nil, fmt.Errorf("open version %d of %s: %w", h.Number, wire.Quote(name), err)
	}
	return h, nil
}

func errLost(name string, number uint64) error {
	return core.Errorf(wire.ErrLost, "version %d of %s was lost with a server that had no --data", number, wire.Quote(name)).Fix("publish one again")
}

// bases ends with the version itself, which serves a reader that has most of it already.
func bases(x *wire.Index, own string, after *uint64) (ids []string) {
	for _, v := range slices.Backward(x.Versions) {
		switch {
		case v.ID == own:
		case after != nil && v.Number == *after:
			ids = slices.Insert(ids, 0, v.ID)
		default:
			ids = append(ids, v.ID)
		}
	}
	return append(ids[:min(len(ids), maxBases-1)], own)
}
