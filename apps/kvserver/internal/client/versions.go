package client

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"

	"github.com/pinion-ps/pinion/apps/kvserver/internal/stream"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/tensorfile"
)

func tensorsOf(entries []tensorfile.Entry) []kv.Tensor {
	tensors := make([]kv.Tensor, len(entries))
	for i, e := range entries {
		tensors[i].Info = kv.Info{Key: e.Key, DType: e.DType, Shape: e.Shape}
	}
	return tensors
}

func (r *Report) describe(v kv.Version) {
	r.Name, r.Version, r.Bytes, r.MovedBytes, r.Metadata = v.Name, v.Number, v.Bytes, &v.Moved, v.Metadata
}

// Publish stores the tensors of files as a version, with their metadata and with the other files of a model's folder.
func Publish(ctx context.Context, cfg kv.Config, name string, how kv.Publication, paths []string) (*Report, error) {
	in, err := openInput(paths, nil)
	if err != nil {
		return nil, err
	}
	defer in.close()
	extras, contents, err := readExtras(paths)
	if err != nil {
		return nil, err
	}
	c, err := visit(ctx, cfg)
	if err != nil {
		return nil, err
	}
	defer leave(c)

	given := how.Metadata
	how.Metadata = map[string]string{}
	maps.Copy(how.Metadata, in.file.Metadata())
	maps.Copy(how.Metadata, given)
	s := stream.Stream{Client: c, Entries: slices.Concat(in.entries, extras), Read: func(n int, p []byte, offset int64) error {
		if n < len(in.entries) {
			return in.readAt(n, p, offset)
		}
		copy(p, contents[n-len(in.entries)][offset:])
		return nil
	}}
	how.Stream = func(ctx context.Context, start func(context.Context, ...kv.Tensor) (kv.Handle, error)) error {
		s.Start = start
		return s.Run(ctx)
	}
	var v kv.Version
	report, err := measure(c, "published", in.entries, func(bar progress) (err error) {
		s.Moved = bar.add
		v, err = c.Publish(ctx, name, how, tensorsOf(s.Entries)...)
		return err
	})
	report.describe(v)
	return report, err
}

// Fetching says what Fetch does. Base is empty, or the path of an earlier version.
type Fetching struct {
	Want   kv.Want
	Base   string
	Output Output
}

// Fetch writes one version to a file, or to a model's folder.
func Fetch(ctx context.Context, cfg kv.Config, name string, f Fetching) (*Report, error) {
	folder, err := modelFolder(f.Output.Path)
	if err != nil {
		return nil, err
	}
	if folder != "" {
		f.Output.Path = folder + weightsFile
	}
	format, err := f.Output.format()
	if err == nil {
		err = checkWritable(f.Output.Path)
	}
	var base *tensorfile.Reader
	if err == nil && f.Base != "" {
		if base, err = tensorfile.Open(f.Base); err == nil {
			defer base.Close()
		}
	}
	if err != nil {
		return nil, err
	}
	c, err := visit(ctx, cfg)
	if err != nil {
		return nil, err
	}
	defer leave(c)
	for {
		r, err := c.OpenVersion(ctx, name, f.Want)
		if err != nil {
			return nil, err
		}
		report, err := fetch(ctx, c, r, base, f.Output.Path, format, folder)
		// A version that a publisher has taken away meanwhile has a successor.
		if r.Close(); f.Want.Version != 0 || !errors.Is(err, kv.ErrUnknownKey) {
			return report, err
		}
	}
}

func fetch(ctx context.Context, c *kv.Client, r *kv.VersionReader, base *tensorfile.Reader, path string, format tensorfile.Format, folder string) (*Report, error) {
	v := r.Version()
	var weights, extras []tensorfile.Entry
	var contents [][]byte
	for _, info := range v.Tensors {
		size, _ := info.Size() // It is stored, and so valid.
		switch e := (tensorfile.Entry{Key: info.Key, DType: info.DType, Shape: info.Shape, Size: size}); {
		case !strings.HasPrefix(e.Key, kv.FilePrefix):
			weights = append(weights, e)
		case folder != "" && isExtra(strings.TrimPrefix(e.Key, kv.FilePrefix)) && size <= maxExtra:
			extras, contents = append(extras, e), append(contents, make([]byte, size))
		}
	}
	if folder != "" && v.Metadata["format"] == "" { // Some releases of transformers load nothing without it.
		v.Metadata = maps.Collect(maps.All(v.Metadata))
		v.Metadata["format"] = "pt"
	}
	out, err := createOutput(path, format, weights, v.Metadata)
	if err != nil {
		return nil, err
	}
	defer out.Abort()
	report, err := measure(c, "fetched", weights, func(bar progress) error {
		return r.Stream(ctx, tensorsOf(slices.Concat(weights, extras)), readerOf(base, weights), func(n int, p []byte, offset int64) error {
			if n >= len(weights) {
				copy(contents[n-len(weights)][offset:], p)
				return nil
			}
			bar.add(int64(len(p)))
			return out.WriteAt(n, p, offset)
		})
	})
	if err != nil {
		return nil, err
	}
	report.describe(r.Version())
	r.Close() // The servers need not keep it while the file is synced.
	for i, e := range extras {
		if err = tensorfile.WriteFile(folder+strings.TrimPrefix(e.Key, kv.FilePrefix), contents[i]); err != nil {
			return nil, err
		}
	}
	return report, out.CommitContext(ctx)
}

var errNotInBase = errors.New("the base has no such tensor")

// readerOf reads from a base, which may be nil, what it has of some entries.
func readerOf(base *tensorfile.Reader, entries []tensorfile.Entry) func(int, []byte, int64) error {
	if base == nil {
		return nil
	}
	places := map[string]int{}
	for i, e := range base.Entries() {
		places[e.Key] = i
	}
	if base.Format() == tensorfile.NPY && len(entries) == 1 {
		places[entries[0].Key] = 0
	}
	return func(n int, p []byte, offset int64) error {
		if n < len(entries) {
			if place, ok := places[entries[n].Key]; ok {
				return base.ReadAt(place, p, offset)
			}
		}
		return errNotInBase
	}
}
