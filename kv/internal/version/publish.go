package version

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/async"
	"github.com/pinion-ps/pinion/kv/internal/tensor"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// DefaultKeep is how many versions are kept, unless a Publication says otherwise.
const DefaultKeep = 2

// A Publication says how a version is published. Package kv documents it.
type Publication struct {
	Metadata    map[string]string
	Keep        int
	Rank, Ranks int
	Tag         string
	JoinTimeout time.Duration
	Stream      func(ctx context.Context, start func(context.Context, ...tensor.Tensor) (async.Handle, error)) error
}

// cancelledPatience is how long a rank whose context has ended waits to hear the outcome.
const cancelledPatience = time.Second

// A Version is one that has been published.
type Version struct {
	wire.Kept
	*Manifest
	Moved int64
}

// A publisher is one call of Publish.
type publisher struct {
	Publication
	store    Store
	name, id string
	own      *Manifest
	pieces   []tensor.Tensor
	result   Version
}

// Publish stores tensors as a name's next version. On a rank other than 0, the result's manifest has only its own share.
// A rank that has failed waits for as long as patience to hear whether the version has appeared all the same.
func Publish(ctx context.Context, s Store, name string, how Publication, patience time.Duration, tensors []tensor.Tensor) (_ Version, err error) {
	p := &publisher{Publication: how, store: s, name: name, id: s.NewID()}
	if err = p.check(); err != nil {
		return Version{}, err
	}
	if p.own, p.pieces, err = describe(tensors, p.Metadata, p.Stream != nil); p.Ranks > 1 {
		err = p.together(ctx, patience, err)
	} else if err == nil {
		err = p.alone(ctx)
	}
	switch {
	case errors.Is(err, core.ErrPoolLimit):
		return Version{}, fmt.Errorf("publish %s: its %s do not fit beside what is stored: %w", wire.Quote(name), humanize.IBytes(uint64(p.own.Bytes())), err)
	case err != nil:
		return Version{}, fmt.Errorf("publish %s: %w", wire.Quote(name), err)
	}
	p.result.Manifest, p.result.Moved = cmp.Or(p.result.Manifest, p.own), p.own.Bytes()
	return p.result, nil
}

func (p *publisher) check() error {
	p.Keep, p.Ranks = cmp.Or(p.Keep, DefaultKeep), cmp.Or(p.Ranks, 1)
	switch {
	case p.Keep < 1 || p.Keep > wire.MaxKept:
		return core.Errorf(core.ErrInvalid, "1 to %d versions can be kept, and not %d", wire.MaxKept, p.Keep)
	case p.JoinTimeout < 0:
		return core.Errorf(core.ErrInvalid, "the join timeout is negative")
	case p.Rank < 0 || p.Rank >= p.Ranks || p.Ranks > wire.MaxWorkers:
		return core.Errorf(core.ErrInvalid, "there is no rank %d of %d: 1 to %d ranks can publish together", p.Rank, p.Ranks, wire.MaxWorkers)
	case p.Ranks > 1 && (p.Tag == "" || len(p.Tag) > wire.MaxTagLength):
		return core.Errorf(core.ErrInvalid, "ranks that publish together need a tag of 1 to %d bytes, so that no version has slices of two steps", wire.MaxTagLength).
			Fix("give all of them the same, such as the step")
	}
	return checkName(p.name)
}

func (p *publisher) alone(ctx context.Context) error {
	if err := p.own.checkCover(); err != nil {
		return err
	}
	return transact(ctx, p.store, func(tx Tx) error {
		if err := p.stage(ctx, tx); err != nil {
			return err
		}
		return p.commit(ctx, tx, p.own)
	})
}

// stage gives the servers this publisher's pieces.
func (p *publisher) stage(ctx context.Context, tx Tx) error {
	if p.Stream == nil {
		pieces := slices.Clone(p.pieces)
		for i := range pieces {
			pieces[i].Key = wire.VersionKey(p.name, p.id, pieces[i].Key)
		}
		return set(ctx, tx, pieces...)
	}
	var streamed int64
	err := p.Stream(ctx, func(ctx context.Context, ranges ...tensor.Tensor) (async.Handle, error) {
		ranges = slices.DeleteFunc(slices.Clone(ranges), func(t tensor.Tensor) bool { return len(t.Data) == 0 })
		for i, t := range ranges {
			e := p.own.find(t.Key)
			if e == nil || len(e.Pieces) != 1 || t.DType.String() != e.Type || !slices.Equal(t.Shape, e.Pieces[0].Shape) {
				return async.Handle{}, core.Errorf(wire.ErrMismatch, "the stream has key %s as %v, which the version has not", wire.Quote(t.Key), tensor.Spec(t.Info))
			}
			ranges[i].Key, streamed = wire.VersionKey(p.name, p.id, e.Pieces[0].Leaf), streamed+int64(len(t.Data))
		}
		return tx.StartSet(ctx, ranges...)
	})
	if all := p.own.Bytes(); err == nil && streamed != all {
		return core.Errorf(wire.ErrIncomplete, "the stream has given %d bytes of %d", streamed, all)
	}
	return err
}

var errDraftDead = core.Errorf(wire.ErrAbandoned, "another rank has given up")

// commit adds the version to the index.
func (p *publisher) commit(ctx context.Context, tx Tx, m *Manifest) error {
	manifest := text(wire.VersionKey(p.name, p.id, ""), wire.JSON(m))
	if err := set(ctx, tx, manifest); err != nil {
		return err
	}
	return rewrite(ctx, p.store, tx, p.name, false, func(a *wire.Answer) error {
		if p.Ranks > 1 && !slices.Contains(a.Drafts, p.id) {
			return errDraftDead
		}
		a.Last++
		p.result = Version{Manifest: m, Kept: wire.Kept{Number: a.Last, ID: p.id, Time: time.Now().UTC(), Tensors: len(m.Tensors), Bytes: m.Bytes(), Manifest: int64(len(manifest.Data))}}
		a.Versions = append(a.Versions[max(len(a.Versions)+1-p.Keep, 0):], p.result.Kept)
		return nil
	})
}

func (p *publisher) shareKey(rank int) string {
	return wire.VersionKey(p.name, fmt.Sprint(p.id, ".", rank), "")
}

// together is one rank's part. If its own tensors are invalid, it still meets the others, and tells them.
func (p *publisher) together(ctx context.Context, patience time.Duration, invalid error) error {
	q := wire.Query{Kind: wire.QueryMeet, Name: p.name, Member: p.id, Tag: p.Tag, Rank: p.Rank, Ranks: p.Ranks}
	meeting, cancel := context.WithTimeoutCause(ctx, p.JoinTimeout, core.Errorf(wire.ErrJoinTimeout, "the join timeout of %v has passed", p.JoinTimeout))
	met, err := p.store.Consult(meeting, q)
	cancel()
	finished := false
	finish := func() (wire.Answer, error) {
		finished, q.Kind = true, wire.QueryFinish
		return p.store.Consult(ctx, q)
	}
	switch p.id, q.Draft, err = met.Draft, met.Draft, cmp.Or(invalid, err); {
	case err != nil:
	case p.Rank == 0:
		err = p.lead(ctx, finish)
	default:
		err = p.follow(ctx, finish)
	}
	if err == nil {
		return nil
	}
	ended := context.Cause(ctx)
	if ended != nil {
		patience = cancelledPatience
	}
	ctx, cancel = context.WithTimeout(context.WithoutCancel(ctx), patience)
	defer cancel()
	q.Kind, q.Why = wire.QueryEnd, wire.GivenUp(err)
	outcome, unheard := p.store.Consult(ctx, q)
	// The index of that answer is final. It tells, unless so many versions have come since that this one would have gone again.
	switch kept := outcome.Versions; {
	case unheard == nil && outcome.Failure == nil:
		p.result.Kept = outcome.Published
		return nil
	case finished && (unheard != nil || outcome.Last > met.Last && (len(kept) == 0 || kept[0].Number > met.Last+1)):
		return errors.Join(err, wire.ErrPartial)
	case unheard != nil || invalid != nil:
		return err
	case ended != nil:
		return &core.Error{Kind: ended, Cause: outcome.Failure.Err()}
	}
	return outcome.Failure.Err()
}

func (p *publisher) follow(ctx context.Context, finish func() (wire.Answer, error)) error {
	err := transact(ctx, p.store, func(tx Tx) error {
		if err := p.stage(ctx, tx); err != nil {
			return err
		}
		if err := set(ctx, tx, text(p.shareKey(p.Rank), wire.JSON(p.own))); err != nil {
			return err
		}
		return tx.Commit(ctx)
	})
	if err != nil {
		return err
	}
	a, err := finish()
	p.result.Kept = a.Published
	return err
}

func (p *publisher) lead(ctx context.Context, finish func() (wire.Answer, error)) error {
	return transact(ctx, p.store, func(tx Tx) error {
		err := p.stage(ctx, tx)
		if err == nil {
			_, err = finish()
		}
		shares := []*Manifest{p.own}
		for rank := 1; rank < p.Ranks && err == nil; rank++ {
			var share *Manifest
			share, err = getManifest(ctx, p.store, p.shareKey(rank), 0)
			shares = append(shares, share)
		}
		if err != nil {
			return err
		}
		whole, err := merge(shares...)
		if err == nil {
			err = whole.checkCover()
		}
		if err != nil {
			return err
		}
		return p.commit(ctx, tx, whole)
	})
}

func getManifest(ctx context.Context, s Store, key string, size int64) (*Manifest, error) {
	text, err := s.Get(ctx, key, size)
	if err != nil {
		return nil, err
	}
	return parseManifest(text)
}
