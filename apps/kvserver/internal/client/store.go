package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
)

// A Listing is every key and every version, sorted.
type Listing struct {
	Keys     []listed        `json:"keys"`
	Versions []listedVersion `json:"versions"`
}

type listedVersion struct {
	Name    string    `json:"name"`
	Version uint64    `json:"version"`
	Bytes   int64     `json:"bytes"`
	Time    time.Time `json:"time"`
}

type listed struct {
	Key   string  `json:"key"`
	Table bool    `json:"table"`
	DType string  `json:"dtype"`
	Shape []int64 `json:"shape"` // of a table: its rows and their width
	Bytes int64   `json:"bytes"`
}

func (l *Listing) String() string {
	rows := []string{"KEY\tKIND\tTYPE\tSHAPE\tSIZE"}
	for _, k := range l.Keys {
		rows = append(rows, fmt.Sprintf("%q\t%s\t%s\t%v\t%s", k.Key, kind(k.Table), k.DType, k.Shape, size(k.Bytes)))
	}
	text := columns(rows)
	if rows = []string{"NAME\tVERSION\tSIZE\tPUBLISHED"}; len(l.Versions) > 0 {
		for _, v := range l.Versions {
			rows = append(rows, fmt.Sprintf("%q\t%d\t%s\t%s", v.Name, v.Version, size(v.Bytes), v.Time.Format(time.RFC3339)))
		}
		text += "\n\n" + columns(rows)
	}
	return text
}

func kind(table bool) string {
	if table {
		return "table"
	}
	return "tensor"
}

// List gives the stored tensors, tables and versions.
func List(ctx context.Context, cfg kv.Config) (*Listing, error) {
	c, err := visit(ctx, cfg)
	if err != nil {
		return nil, err
	}
	defer leave(c)
	infos, err := c.List(ctx)
	if err != nil {
		return nil, err
	}
	versions, err := c.Versions(ctx)
	if err != nil {
		return nil, err
	}
	tables, err := c.Tables(ctx)
	l := &Listing{Keys: []listed{}, Versions: []listedVersion{}}
	for _, v := range versions {
		l.Versions = append(l.Versions, listedVersion{v.Name, v.Number, v.Bytes, v.Time})
	}
	for _, info := range infos {
		bytes, _ := info.Size() // It is stored, and so valid.
		l.Keys = append(l.Keys, listed{info.Key, false, info.DType.String(), append([]int64{}, info.Shape...), bytes})
	}
	for _, t := range tables {
		kind := cmp.Or(t.DType, dtype.Float32)
		l.Keys = append(l.Keys, listed{t.Key, true, kind.String(), []int64{t.Rows, int64(t.Width)}, t.Rows * int64(t.Width*kind.Bits()/8)})
	}
	slices.SortFunc(l.Keys, func(a, b listed) int { return strings.Compare(a.Key, b.Key) })
	return l, err
}

// A Deletion says what was deleted.
type Deletion struct {
	Key string `json:"deleted"`
}

func (d Deletion) String() string { return fmt.Sprintf("deleted %q", d.Key) }

// Unpublish deletes all versions of a name.
func Unpublish(ctx context.Context, cfg kv.Config, name string) (Deletion, error) {
	c, err := visit(ctx, cfg)
	if err != nil {
		return Deletion{}, err
	}
	defer leave(c)
	return Deletion{name}, c.Unpublish(ctx, name)
}

// Delete refuses a key that is not stored, which is most likely misspelt. If only versions have it as their name, it deletes those.
func Delete(ctx context.Context, cfg kv.Config, key string) (Deletion, error) {
	c, err := visit(ctx, cfg)
	if err != nil {
		return Deletion{}, err
	}
	defer leave(c)
	_, unknown := c.Stat(ctx, key)
	if errors.Is(unknown, kv.ErrUnknownKey) {
		var tables []string
		if tables, err = tableKeys(ctx, c); slices.Contains(tables, key) {
			unknown = nil
		}
	}
	if errors.Is(unknown, kv.ErrUnknownKey) && err == nil {
		if err := c.Unpublish(ctx, key); !errors.Is(err, kv.ErrUnknownKey) && !errors.Is(err, core.ErrInvalid) {
			return Deletion{key}, err
		}
	}
	if errors.Is(unknown, kv.ErrLost) {
		unknown = nil
	}
	if err = errors.Join(err, unknown); err == nil {
		err = c.Delete(ctx, key)
	}
	if err == nil {
		// The metadata goes with the last tensor. If this fails, the key is still deleted, and the next push drops it.
		tx := c.Begin()
		defer tx.Abort()
		_ = cmp.Or(tx.SetMetadata(ctx, nil), tx.Commit(ctx))
	}
	return Deletion{key}, err
}

func tableKeys(ctx context.Context, c *kv.Client) (keys []string, _ error) {
	tables, err := c.Tables(ctx)
	for _, t := range tables {
		keys = append(keys, t.Key)
	}
	return keys, err
}

// A Saved is a checkpoint that has been written.
type Saved struct {
	Version uint64  `json:"version"`
	Bytes   int64   `json:"bytes"`
	Seconds float64 `json:"seconds"`
}

func (s Saved) String() string {
	return fmt.Sprintf("checkpoint %d is whole: %s written in %.3f s", s.Version, size(s.Bytes), s.Seconds)
}

// Checkpoint has the servers write one, and waits for it.
func Checkpoint(ctx context.Context, cfg kv.Config) (Saved, error) {
	c, err := visit(ctx, cfg)
	if err != nil {
		return Saved{}, err
	}
	defer leave(c)
	start := time.Now()
	saved, err := c.Checkpoint(ctx)
	return Saved{saved.Version, saved.Bytes, time.Since(start).Seconds()}, err
}
