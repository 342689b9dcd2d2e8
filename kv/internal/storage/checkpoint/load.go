package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/storage/journal"
	"github.com/pinion-ps/pinion/kv/internal/wire"
	"github.com/pinion-ps/pinion/kv/tensorfile"
)

// A Source is an item of a checkpoint in format 1, with its tensors.
type Source struct {
	*Item

	reader  *tensorfile.Reader
	entries map[string]int
}

// Read fills p from one of the item's tensors.
func (s Source) Read(role string, p []byte, offset int64) error {
	entry, ok := s.entries[s.Tensors[role]]
	if !ok {
		return fmt.Errorf("the checkpoint lacks the %s of key %s", role, wire.Quote(s.Key))
	}
	return s.reader.ReadAt(entry, p, offset)
}

// Servers is how many servers wrote a checkpoint, or 0 for the empty store.
func (d *Dir) Servers(c wire.CheckpointID) (int, error) {
	if c.Version == 0 {
		return 0, nil
	}
	m, err := d.manifest(c.Version)
	if m == nil { // Another server's manifest vouches for it.
		return d.servers, err
	}
	return len(m.Shards), nil
}

// Shard reads the index of one server of so many. For the empty store it has no file.
func (d *Dir) Shard(c wire.CheckpointID, rank, servers int) (*Shard, error) {
	if c.Version == 0 {
		return new(Shard), nil
	}
	m, err := d.manifest(c.Version)
	if err != nil {
		return nil, err
	}
	path := filepath.Join(d.folder(c.Version), shardName(rank, servers)+".json")
	text, err := os.ReadFile(path)
	var x *Shard
	if err == nil {
		x, err = parseIndex(text)
	}
	switch {
	case err != nil:
	case x.CheckpointID != c || x.Rank != rank || x.Servers != servers:
		err = errors.New("it belongs to another checkpoint, or another job's")
	case m != nil && m.Shards[rank].SHA256 != digest(text):
		err = errChecksum
	}
	if err != nil {
		return nil, unreadable(path, err)
	}
	if m != nil {
		x.Time = m.Time
	}
	return x, nil
}

// Load gives a shard's records in order, or in format 1 its items. After an error, the caller drops all that it took.
func (d *Dir) Load(ctx context.Context, x *Shard, record func([]byte) error, item func(Source) error) error {
	for i, f := range x.Files {
		path := filepath.Join(d.folder(x.Version), f.Name)
		if x.Stamp == 0 {
			if err := loadFile(ctx, path, x, i, item); err != nil {
				return err
			}
			continue
		}
		switch err := journal.Read(ctx, path, f.Size, f.CRC, record); {
		case errors.Is(err, core.ErrPoolLimit) || ctx.Err() != nil:
			return fmt.Errorf("load %q: %w", path, cmp.Or(err, ctx.Err()))
		case err != nil:
			return unreadable(path, err)
		}
	}
	return nil
}

func loadFile(ctx context.Context, path string, x *Shard, number int, take func(Source) error) error {
	source := Source{entries: map[string]int{}}
	sum, _, err := digestFile(path)
	if err == nil && sum != x.Files[number].SHA256 {
		err = errChecksum
	}
	if err == nil {
		source.reader, err = tensorfile.Open(path)
	}
	if err != nil {
		return unreadable(path, err)
	}
	defer func() { _ = source.reader.Close() }()
	for i, e := range source.reader.Entries() {
		source.entries[e.Key] = i
	}
	for i := range x.Items {
		if source.Item = &x.Items[i]; source.File != number {
			continue
		}
		if err = errors.Join(context.Cause(ctx), take(source)); err != nil {
			return fmt.Errorf("load %q: %w", path, err)
		}
	}
	return nil
}
