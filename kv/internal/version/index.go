package version

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/internal/async"
	"github.com/pinion-ps/pinion/kv/internal/tensor"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A Store is a client of a job, or the simulator's.
type Store interface {
	// Consult fills in what the query says of the client.
	Consult(context.Context, wire.Query) (wire.Answer, error)

	// Keys may miss those of a commit that is being applied, unless exact is set.
	Keys(ctx context.Context, prefix string, exact bool) ([]string, error)

	// Get pulls a key of bytes. With a size of 0 it first asks for that.
	Get(ctx context.Context, key string, size int64) ([]byte, error)

	Begin() Tx
	Hold(ctx context.Context, prefixes []string) (uint64, error)
	Release(hold uint64)

	// Retry calls attempt until its error does not match [wire.ErrAgain], for a while.
	Retry(ctx context.Context, attempt func() error) error

	// NewID is random, and has [wire.IDLength].
	NewID() string
}

// A Tx is a transaction.
type Tx interface {
	StartSet(context.Context, ...tensor.Tensor) (async.Handle, error)
	Delete(ctx context.Context, keys []string) error
	Commit(context.Context) error
	Abort()
}

func set(ctx context.Context, tx Tx, tensors ...tensor.Tensor) error {
	h, err := tx.StartSet(ctx, tensors...)
	return async.Finish(ctx, h, err)
}

func text(key string, data []byte) tensor.Tensor {
	return tensor.Tensor{Info: tensor.Info{Key: key, DType: dtype.Uint8, Shape: []int64{int64(len(data))}}, Data: data}
}

func head(name string, x *wire.Index) tensor.Tensor {
	return tensor.Tensor{Info: tensor.Info{Key: wire.VersionKey(name, wire.HeadOwner, ""), DType: dtype.Uint8, Shape: []int64{0, int64(x.Revision), int64(x.Last)}}}
}

func checkName(name string) error {
	if name == "" || len(name) > wire.MaxNameLength || !utf8.ValidString(name) || strings.Contains(name, "\x00") {
		return core.Errorf(core.ErrInvalid, "%s cannot be a name", wire.Quote(name)).Fix("give 1 to %d bytes of UTF-8 text", wire.MaxNameLength)
	}
	return nil
}

// errOvertaken is for a transaction whose index has changed since it was read.
var errOvertaken = wire.Again(core.Errorf(core.ErrRefused, "others kept publishing under the same name"))

// rewrite commits tx with the next revision of a name's index, which edit makes of the answer's. With it go all
// keys that are of neither a version in the new index nor an open draft.
func rewrite(ctx context.Context, s Store, tx Tx, name string, exact bool, edit func(*wire.Answer) error) error {
	// The keys are listed first. Whatever they belong to then has been published by the time of the answer, or is open, or never will be.
	keys, err := s.Keys(ctx, wire.NamePrefix(name), exact)
	if err != nil {
		return err
	}
	a, err := s.Consult(ctx, wire.Query{Kind: wire.QueryLook, Name: name})
	if err != nil {
		return err
	}
	before, had := head(name, &a.Index), a.Versions
	a.Revision, a.Last, a.Versions = a.Revision+1, max(a.Last, a.Floor), slices.Clone(a.Versions)
	if err = edit(&a); err != nil {
		return err
	}
	a.Lost = false
	live := map[string]bool{}
	for _, v := range a.Versions {
		live[v.ID] = true
	}
	for _, v := range had {
		if prefix := wire.VersionKey(name, v.ID, ""); !live[v.ID] && !slices.Contains(keys, prefix) { // It came after the listing.
			more, err := s.Keys(ctx, prefix, true)
			if keys = append(keys, more...); err != nil {
				return err
			}
		}
	}
	keys = slices.DeleteFunc(keys, func(key string) bool {
		_, owner, _, _ := wire.ParseVersionKey(key)
		id, _, _ := strings.Cut(owner, ".")
		return live[owner] || !live[id] && slices.Contains(a.Drafts, id)
	})
	index := text(wire.VersionKey(name, wire.IndexOwner, ""), wire.JSON(a.Index))
	if err = set(ctx, tx, before); err != nil {
		return err
	}
	if err = tx.Delete(ctx, append(keys, before.Key, index.Key)); err != nil {
		return err
	}
	if err = set(ctx, tx, head(name, &a.Index), index); err != nil {
		return err
	}
	if err = tx.Commit(ctx); errors.Is(err, wire.ErrMismatch) {
		return errOvertaken
	}
	return err
}

// transact gives attempt a new transaction each time.
func transact(ctx context.Context, s Store, attempt func(Tx) error) error {
	return s.Retry(ctx, func() error {
		tx := s.Begin()
		defer tx.Abort()
		return attempt(tx)
	})
}

// Sweep removes what a name's dead drafts have stored.
func Sweep(ctx context.Context, s Store, name string) error {
	return transact(ctx, s, func(tx Tx) error { return rewrite(ctx, s, tx, name, true, func(*wire.Answer) error { return nil }) })
}

// Unpublish removes all versions of a name. The count stays, so that no number is given twice.
func Unpublish(ctx context.Context, s Store, name string) error {
	if err := checkName(name); err != nil {
		return err
	}
	return transact(ctx, s, func(tx Tx) error {
		return rewrite(ctx, s, tx, name, true, func(a *wire.Answer) error {
			if len(a.Versions) == 0 && !a.Lost {
				return errUnknownName(name)
			}
			a.Versions = nil
			return nil
		})
	})
}

func errUnknownName(name string) error {
	return core.Errorf(wire.ErrUnknownKey, "unknown name %s: it has no version", wire.Quote(name)).Fix("check its spelling, or wait for the first by asking for one after version 0")
}

// remaining names the versions that are kept.
func remaining(x *wire.Index) string {
	var numbers []string
	for _, v := range slices.Backward(x.Versions) {
		numbers = append(numbers, strconv.FormatUint(v.Number, 10))
	}
	return wire.Some(numbers)
}

// List gives the versions of every name that has some.
func List(ctx context.Context, s Store) (map[string][]wire.Kept, error) {
	all := map[string][]wire.Kept{}
	keys, err := s.Keys(ctx, wire.VersionPrefix, false)
	for i := 0; i < len(keys) && err == nil; i++ {
		if name, owner, _, _ := wire.ParseVersionKey(keys[i]); owner == wire.HeadOwner {
			var a wire.Answer
			if a, err = s.Consult(ctx, wire.Query{Kind: wire.QueryLook, Name: name}); len(a.Versions) > 0 {
				all[name] = a.Versions
			}
		}
	}
	return all, err
}
