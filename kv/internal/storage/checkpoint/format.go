// Package checkpoint writes and reads the checkpoints of a job's servers.
//
// A checkpoint is a folder. Each server adds a file of what has changed, links those of its last
// checkpoint beside it, and writes an index that has their checksums. When all have, the manifest is written with the checksum
// of each index. That makes the checkpoint whole, and no file of it changes again.
package checkpoint

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/internal/commit"
	"github.com/pinion-ps/pinion/kv/internal/optimize"
	"github.com/pinion-ps/pinion/kv/internal/storage/rows"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// format is the version that is written. In format 1, the files are safetensors, and the index lists their items.
const format = 2

// The roles of an item's tensors, besides those of [optimize.Kind.States].
const (
	Values = "values"
	IDs    = "ids"  // of a table's rows
	Sums   = "sums" // the values of a 16-bit key in float32
)

// The states of an item's parts.
const (
	PartEmpty  = '-'
	PartStored = 'v'
	PartSummed = 's'
)

type manifest struct {
	wire.CheckpointID
	Time   time.Time `json:"time"`
	Shards []file    `json:"shards"` // the indexes, by rank

	// Log is the origin of the logs that go on from it, if there are any.
	Log wire.Origin `json:"log,omitzero"`
}

type file struct {
	Name   string `json:"name"`
	SHA256 string `json:"sha256,omitempty"`

	// A file of records has these instead.
	Size int64  `json:"size,omitempty"`
	CRC  uint32 `json:"crc32c,omitempty"`
}

// A Shard is one server's share of a checkpoint, as its index describes it.
type Shard struct {
	wire.CheckpointID
	Rank    int    `json:"rank"`
	Servers int    `json:"servers"`
	Files   []file `json:"files"`
	Items   []Item `json:"items,omitempty"`

	// It holds the commits below Stamp, which is 0 in format 1.
	Stamp    wire.Stamp       `json:"stamp,omitempty"`
	Sessions []commit.Session `json:"sessions,omitempty"`
	Log      LogPlace         `json:"log,omitzero"`

	// Time is the manifest's.
	Time time.Time `json:"-"`
}

// A LogPlace says where a server's log goes on from its shard.
type LogPlace struct {
	Origin  wire.Origin `json:"origin"`
	Segment uint64      `json:"segment"`

	// Carried has the transactions that had records before the cut, and that the shard does not hold.
	Carried []wire.TxID `json:"carried,omitempty"`
}

// Size is the length of its files of records.
func (x *Shard) Size() (size int64) {
	for _, f := range x.Files {
		size += f.Size
	}
	return size
}

// An Item is one server's share of a key, in format 1.
type Item struct {
	Key      string  `json:"key"`
	KeyBytes []byte  `json:"key_bytes,omitempty"` // in place of a key that is not UTF-8
	DType    string  `json:"dtype"`
	Shape    []int64 `json:"shape"` // of the whole tensor, or of the table's rows here

	// A table has Init. A tensor is dealt out in parts of Part bytes, starting at the server Home.
	Init  *rows.Init `json:"init,omitempty"`
	Part  int64      `json:"part,omitempty"`
	Home  int        `json:"home,omitempty"`
	Parts string     `json:"parts,omitempty"` // a state for each part here

	Optimizer optimize.Kind `json:"optimizer,omitempty"`
	Steps     []uint64      `json:"steps,omitempty"` // for each part here, or one for a table

	File    int               `json:"file"`
	Tensors map[string]string `json:"tensors"` // their names in that file, by role
}

// Spec is the item's type and shape. The type is 0 if it is unknown.
func (it *Item) Spec() wire.Spec {
	t, _ := dtype.Parse(it.DType)
	return wire.Spec{DType: t, Shape: it.Shape}
}

// Layout is how a tensor was dealt out among so many servers.
func (it *Item) Layout(servers int) wire.Layout {
	size, _ := it.Spec().DType.Size(it.Shape)
	return wire.Layout{Size: size, Part: it.Part, Home: it.Home, Servers: servers}
}

func (it *Item) valid(x *Shard) bool {
	size, err := it.Spec().DType.Size(it.Shape)
	if it.KeyBytes != nil {
		it.Key = string(it.KeyBytes)
	}
	if err != nil || size > wire.MaxTensorSize || len(it.Key) > wire.MaxKeyLength || it.File < 0 || it.File >= len(x.Files) {
		return false
	}
	float := it.Spec().DType == dtype.Float32
	if it.Init != nil {
		return float && it.Init.Check() == nil && len(it.Shape) == 2 && it.Shape[1] >= 1 && it.Shape[1] <= wire.MaxWidth && len(it.Steps) == 1
	}
	if it.Layout(x.Servers) != wire.NewLayout(it.Key, size, x.Servers) {
		return false
	}
	parts := int((it.Layout(x.Servers).Share(x.Rank) + it.Part - 1) / it.Part)
	return len(it.Parts) == parts && (it.Optimizer == optimize.SGD || float && len(it.Steps) == parts)
}

func validSession(s commit.Session) bool {
	return !slices.ContainsFunc(s.Receipts, func(r commit.Receipt) bool { return r.Slot >= wire.MaxRequests })
}

func parseIndex(text []byte) (*Shard, error) {
	x := new(Shard)
	if err := unseal(text, x); err != nil {
		return nil, err
	}
	ok := x.Servers >= 1 && x.Servers <= wire.MaxServers && x.Rank >= 0 && x.Rank < x.Servers
	for i := range x.Items {
		ok = ok && x.Items[i].valid(x)
	}
	for _, s := range x.Sessions {
		ok = ok && validSession(s)
	}
	for _, f := range x.Files {
		ok = ok && f.Name == filepath.Base(f.Name)
	}
	if !ok {
		return nil, errors.New("it describes what cannot be")
	}
	return x, nil
}

func parseManifest(text []byte) (*manifest, error) {
	m := new(manifest)
	if err := unseal(text, m); err != nil {
		return nil, err
	}
	if len(m.Shards) < 1 || len(m.Shards) > wire.MaxServers {
		return nil, errors.New("it describes what cannot be")
	}
	return m, nil
}

// An envelope is every JSON file. The checksum is of the content as it stands there.
type envelope struct {
	Format  int             `json:"format"`
	SHA256  string          `json:"sha256"`
	Content json.RawMessage `json:"content"`
}

func digest(text []byte) string {
	sum := sha256.Sum256(text)
	return hex.EncodeToString(sum[:])
}

func seal(content any) []byte {
	text := wire.JSON(content)
	return fmt.Appendf(nil, "{\"format\":%d,\"sha256\":%q,\"content\":%s}\n", format, digest(text), text)
}

var errChecksum = errors.New("its checksum is wrong")

func unseal(text []byte, content any) error {
	var e envelope
	switch err := json.Unmarshal(text, &e); {
	case err != nil:
		return err
	case e.Format > format:
		return core.Errorf(core.ErrVersion, "it is in format %d, and this release reads up to format %d", e.Format, format)
	case e.Format < 1 || e.SHA256 != digest(e.Content) || !bytes.HasSuffix(text, []byte("}\n")):
		return errChecksum
	}
	return json.Unmarshal(e.Content, content)
}

func digestFile(path string) (sum string, size int64, err error) {
	f, err := os.Open(path)
	if err != nil {
		return "", 0, err
	}
	defer func() { _ = f.Close() }()
	hash := sha256.New()
	size, err = io.Copy(hash, f)
	return hex.EncodeToString(hash.Sum(nil)), size, err
}

// unreadable is the error for a file of a checkpoint that is whole by its manifest.
func unreadable(path string, err error) error {
	switch {
	case errors.Is(err, core.ErrVersion):
		return core.Errorf(wire.ErrCheckpoint, "the checkpoint file %q cannot be loaded: %w", path, err).Fix("run the release that wrote it, or a later one")
	case errors.Is(err, os.ErrNotExist):
		return core.Errorf(wire.ErrCheckpoint, "the checkpoint file %q is missing", path).
			Fix("give each server the --data and --rank that it had; for another number of servers, each needs the files of all")
	case errors.Is(err, os.ErrPermission):
		return core.Errorf(wire.ErrCheckpoint, "read the checkpoint: %w", err).Fix("run the server as the user who wrote it")
	}
	if e, ok := errors.AsType[*core.Error](err); ok {
		err = e.Cause
	}
	return core.Errorf(wire.ErrCheckpoint, "the checkpoint file %q is damaged: %w", path, err).
		Fix("restore it from a copy, or move the folder %q and the folders server-*.log away, on every server, to go back to the checkpoint before it", filepath.Dir(path))
}
