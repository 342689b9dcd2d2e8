package checkpoint

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/pinion-ps/pinion/kv/internal/storage/journal"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// Write begins this server's shard of a checkpoint, with the files of base, which may be nil, and one more that fill
// writes. It returns the shard, which the caller completes and gives to Finish, and the length of the new file.
func (d *Dir) Write(c wire.CheckpointID, base *Shard, fill func(*journal.File) (records int, _ error)) (*Shard, int64, error) {
	folder := d.folder(c.Version)
	if m, err := d.manifest(c.Version); err != nil {
		return nil, 0, err
	} else if m != nil {
		return nil, 0, fmt.Errorf("%q already holds a checkpoint that this job did not write", folder)
	}
	d.Drop(c.Version)
	if err := errors.Join(os.MkdirAll(folder, 0o777), syncFolder(d.path)); err != nil {
		return nil, 0, err
	}
	x := &Shard{CheckpointID: c, Rank: d.rank, Servers: d.servers, Files: []file{}}
	for i := 0; base != nil && i < len(base.Files); i++ {
		name := base.Files[i].Name
		if err := link(filepath.Join(d.folder(base.Version), name), filepath.Join(folder, name)); err != nil {
			return nil, 0, err
		}
		x.Files = append(x.Files, base.Files[i])
	}
	added := file{Name: fmt.Sprintf("%s.%d.records", shardName(d.rank, d.servers), c.Version)}
	f, err := journal.Create(filepath.Join(folder, added.Name))
	if err != nil {
		return nil, 0, err
	}
	defer f.Abort()
	if records, err := fill(f); err != nil || records == 0 {
		return x, 0, err
	}
	added.Size, added.CRC, err = f.Finish()
	x.Files = append(x.Files, added)
	return x, added.Size, err
}

// link copies a file on a file system that has no hard links.
func link(from, to string) error {
	if os.Link(from, to) == nil {
		return nil
	}
	src, err := os.Open(from)
	if err != nil {
		return err
	}
	defer func() { _ = src.Close() }()
	dst, err := os.Create(to)
	if err != nil {
		return err
	}
	_, err = io.Copy(dst, src)
	return errors.Join(err, dst.Sync(), dst.Close())
}

// Finish writes a shard's index, and returns its checksum and its length.
func (d *Dir) Finish(x *Shard) (sum []byte, size int64, err error) {
	text := seal(x)
	total := sha256.Sum256(text)
	return total[:], int64(len(text)), writeWhole(filepath.Join(d.folder(x.Version), shardName(x.Rank, x.Servers)+".json"), text)
}
