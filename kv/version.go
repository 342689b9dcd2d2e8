package kv

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/version"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// Limits of versions.
const (
	// MaxNameLength limits a name, in bytes.
	MaxNameLength = wire.MaxNameLength

	// MaxKept limits [Publication.Keep].
	MaxKept = wire.MaxKept
)

// FilePrefix starts the keys of a version that are no part of the model, such as its configuration. A destination may lack them.
const FilePrefix = version.FilePrefix

// A Version is one that has been published under a name. It never changes.
type Version struct {
	Name   string
	Number uint64 // from 1
	Time   time.Time
	Bytes  int64 // with tied tensors counted once

	// Moved is how many bytes of tensors this process has sent or received for it.
	Moved int64

	// A listing leaves these out. Tensors is sorted by key. Ties has for each the index of the first that it is tied to, or its own.
	Metadata map[string]string
	Tensors  []Info
	Ties     []int
}

func listed(name string, v wire.Kept) Version {
	return Version{Name: name, Number: v.Number, Time: v.Time, Bytes: v.Bytes}
}

func described(name string, v version.Version) Version {
	d := listed(name, v.Kept)
	d.Moved, d.Metadata, d.Tensors, d.Ties = v.Moved, maps.Clone(v.Metadata), v.Infos(), v.Ties()
	return d
}

// A Publication says how a version is published. The zero Publication works.
type Publication struct {
	Metadata map[string]string

	// Keep is how many versions remain afterwards. The default is 2.
	Keep int

	// Ranks is how many processes publish the version together, each with its own tensors or slices. They give the same
	// Tag, which must differ from that of any other version that they publish at about the same time. The step will do.
	// They wait for each other for JoinTimeout, or else for the client's. Their metadata is merged.
	Rank, Ranks int
	Tag         string
	JoinTimeout time.Duration

	// Stream, if set, supplies the data of tensors that have none, and may be called again. It gives start
	// each byte once, as whole tensors or as ranges, and waits for the calls. start is for one goroutine.
	Stream func(ctx context.Context, start func(context.Context, ...Tensor) (Handle, error)) error
}

// Publish stores tensors as the next version of a name. Tensors that are the same memory are moved and stored once.
// It waits for no reader. If it fails, nothing was published, unless its error matches [ErrPartial].
// On a rank other than 0, the result describes only that rank's own tensors and metadata.
func (c *Client) Publish(ctx context.Context, name string, how Publication, tensors ...Tensor) (Version, error) {
	if c.scope().Tx != nil {
		return Version{}, wrote(c.scope(), core.Errorf(core.ErrInvalid, "a version is a commit of its own, and cannot be published within a transaction"))
	}
	how.JoinTimeout = cmp.Or(how.JoinTimeout, c.client.Member.JoinTimeout)
	v, err := version.Publish(ctx, c.versions, name, version.Publication(how), c.client.PeerTimeout, tensors)
	if err != nil {
		return Version{}, err
	}
	c.versions.Saw(name, v.Number)
	return described(name, v), nil
}

// A Want chooses a version. The zero Want is the newest.
type Want struct {
	// Version asks for that one.
	Version uint64

	// After waits until there is a version with a higher number, and takes the newest. With 0, any will do.
	After *uint64

	// Subset lets the destination lack some of the version's keys.
	Subset bool
}

// Fetch fills tensors, or slices of them, from one version. They must have its keys, types and shapes.
// If they hold an earlier version that is still kept, only the difference crosses TCP.
// If it fails they are unchanged, unless its error matches [ErrTouched].
func (c *Client) Fetch(ctx context.Context, name string, want Want, tensors ...Tensor) (Version, error) {
	r, err := c.versions.Open(ctx, name, version.Want(want))
	if err != nil {
		return Version{}, fmt.Errorf("%w\n%s", err, version.Untouched)
	}
	defer r.Close()
	if err = r.Read(ctx, tensors, true); err != nil {
		return Version{}, err
	}
	return described(name, r.Version), nil
}

// A VersionReader has one version open, for a caller that must see it before it has a destination. The servers
// keep the version until Close, unless a publisher needs the memory. Its calls take turns.
type VersionReader struct {
	mu     sync.Mutex
	name   string
	reader *version.Reader
}

// OpenVersion chooses a version as [Client.Fetch] does. The caller closes it.
func (c *Client) OpenVersion(ctx context.Context, name string, want Want) (*VersionReader, error) {
	r, err := c.versions.Open(ctx, name, version.Want(want))
	if err != nil {
		return nil, err
	}
	return &VersionReader{name: name, reader: r}, nil
}

// Version describes it. Moved is that of the last read.
func (r *VersionReader) Version() Version {
	r.mu.Lock()
	defer r.mu.Unlock()
	return described(r.name, r.reader.Version)
}

// Close lets the servers drop the version. It may be called again.
func (r *VersionReader) Close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.reader.Close()
}

// Read is as [Client.Fetch].
func (r *VersionReader) Read(ctx context.Context, tensors ...Tensor) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.reader.Read(ctx, tensors, false)
}

// ReadAll returns every tensor in new memory of Go's. Those that are tied share it.
func (r *VersionReader) ReadAll(ctx context.Context) ([]Tensor, error) {
	v := r.Version()
	tensors := make([]Tensor, len(v.Tensors))
	for i, info := range v.Tensors {
		if tensors[i] = (Tensor{Info: info, Data: tensors[v.Ties[i]].Data}); v.Ties[i] == i {
			size, _ := info.Size() // It is stored, and so valid.
			tensors[i].Data = make([]byte, size)
		}
	}
	return tensors, r.Read(ctx, tensors...)
}

// Stream is Read for tensors that have no data, such as those of a file. It gives write the bytes of the nth
// from an offset, in any order. base, if not nil, fills p with what an earlier version had there, or fails.
func (r *VersionReader) Stream(ctx context.Context, tensors []Tensor, base, write func(n int, p []byte, offset int64) error) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.reader.Stream(ctx, tensors, base, write)
}

// Versions lists those that are kept, by name and then by number.
func (c *Client) Versions(ctx context.Context) (all []Version, _ error) {
	kept, err := version.List(ctx, c.versions)
	if err != nil {
		return nil, err
	}
	for _, name := range slices.Sorted(maps.Keys(kept)) {
		for _, v := range kept[name] {
			all = append(all, listed(name, v))
		}
	}
	return all, nil
}

// Unpublish removes every version of a name. If it is used again, its numbers go on from the last.
func (c *Client) Unpublish(ctx context.Context, name string) error {
	if c.scope().Tx != nil {
		return wrote(c.scope(), core.Errorf(core.ErrInvalid, "versions cannot be removed within a transaction"))
	}
	return version.Unpublish(ctx, c.versions, name)
}

// sweep is the server's [version.Sweep]. It visits the job for that long, over connections that pin nothing.
func (s *Service) sweep(ctx context.Context, name string) error {
	cfg := s.cfg
	cfg.Providers, cfg.Rank, cfg.Launch, cfg.GPU, cfg.Pool, cfg.PinBudget, cfg.Metrics, cfg.Pprof, cfg.Logger = nil, nil, nil, nil, nil, noPins, "", false, nil
	c, err := connect(ctx, cfg, wire.Client, true)
	if err != nil {
		return err
	}
	defer c.Close()
	return version.Sweep(ctx, c.versions, name)
}
