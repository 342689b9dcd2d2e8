package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/pinion-ps/pinion/kv/internal/wire"
	"github.com/pinion-ps/pinion/kv/tensorfile"
)

// A Source is an item as one server of a checkpoint saved it.
type Source struct {
	*Item
	Rank, Servers int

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

// Load gives take all that this server may need of a checkpoint: its own shard, or if the number of
// servers has changed, every shard. It gives nothing of a file before it has checked the whole.
func (d *Dir) Load(ctx context.Context, c wire.CheckpointID, take func(Source) error) error {
	if c.Version == 0 {
		return nil
	}
	m, err := d.manifest(c.Version)
	switch {
	case err != nil:
		return err
	case m == nil: // Another server's manifest vouches for it.
		return d.loadShard(ctx, c, d.rank, d.servers, "", take)
	case len(m.Shards) == d.servers:
		return d.loadShard(ctx, c, d.rank, d.servers, m.Shards[d.rank].SHA256, take)
	}
	for rank := 0; rank < len(m.Shards) && err == nil; rank++ {
		err = d.loadShard(ctx, c, rank, len(m.Shards), m.Shards[rank].SHA256, take)
	}
	return err
}

func (d *Dir) loadShard(ctx context.Context, c wire.CheckpointID, rank, servers int, sum string, take func(Source) error) error {
	path := filepath.Join(d.folder(c.Version), shardName(rank, servers)+".json")
	text, err := os.ReadFile(path)
	var x *index
	if err == nil {
		x, err = parseIndex(text)
	}
	switch {
	case err != nil:
	case x.CheckpointID != c || x.Rank != rank || x.Servers != servers:
		err = errors.New("it belongs to another checkpoint, or another job's")
	case sum != "" && sum != digest(text):
		err = errChecksum
	}
	if err != nil {
		return unreadable(path, err)
	}
	for i, f := range x.Files {
		if err = loadFile(ctx, filepath.Join(d.folder(c.Version), f.Name), x, i, take); err != nil {
			return err
		}
	}
	return nil
}

func loadFile(ctx context.Context, path string, x *index, number int, take func(Source) error) error {
	source := Source{Rank: x.Rank, Servers: x.Servers, entries: map[string]int{}}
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
