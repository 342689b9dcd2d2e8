package client

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/settings"
	"github.com/pinion-ps/pinion/kv/tensorfile"
)

// An input is the tensors that a command takes from its files: all, or one.
type input struct {
	file    *tensorfile.Reader
	first   int // the index in the file of entries[0]
	entries []tensorfile.Entry
	infos   []kv.Info
	table   *tableInput // in their place, or nil
}

func openInput(paths []string, key *string) (*input, error) { return openAs(paths, key, false) }

// openAs takes a table's file as that, if tables is set.
func openAs(paths []string, key *string, tables bool) (*input, error) {
	file, err := tensorfile.Open(paths...)
	if err != nil {
		return nil, err
	}
	in := &input{file: file, entries: file.Entries()}
	if tables {
		in.table, err = asTable(file, key)
	}
	if err == nil && in.table == nil {
		err = in.choose(key)
	}
	if err != nil {
		in.close()
		return nil, fmt.Errorf("read %s: %w", file.Name(), err)
	}
	return in, nil
}

func (in *input) choose(key *string) error {
	if key != nil {
		if in.file.Format() != tensorfile.NPY {
			in.first = slices.IndexFunc(in.entries, func(e tensorfile.Entry) bool { return e.Key == *key })
		}
		if in.first < 0 {
			return core.Errorf(kv.ErrUnknownKey, "it has no key %q among its %s", *key, someKeys(in.entries)).
				Fix("give --key one of them, or leave it out to take them all")
		}
		e := in.entries[in.first]
		e.Key = *key
		in.entries = []tensorfile.Entry{e}
	}
	in.infos = make([]kv.Info, len(in.entries))
	for i, e := range in.entries {
		in.infos[i] = kv.Info{Key: e.Key, DType: e.DType, Shape: e.Shape}
		if _, err := in.infos[i].Size(); err != nil {
			return err
		}
	}
	return nil
}

func (in *input) readAt(entry int, p []byte, offset int64) error {
	return in.file.ReadAt(in.first+entry, p, offset)
}

func (in *input) close() { _ = in.file.Close() } // It was only read.

func countKeys(n int) string {
	if n == 1 {
		return "1 key"
	}
	return fmt.Sprint(n, " keys")
}

// someKeys counts the keys, and names the first few.
func someKeys(entries []tensorfile.Entry) string {
	if len(entries) == 0 {
		return countKeys(0)
	}
	keys := make([]string, len(entries))
	for i, e := range entries {
		keys[i] = e.Key
	}
	return fmt.Sprintf("%s (%s)", countKeys(len(keys)), firstFew(keys))
}

func firstFew(keys []string) string {
	const most = 5
	var names []string
	for _, key := range keys[:min(len(keys), most)] {
		names = append(names, strconv.Quote(key))
	}
	if len(keys) > most {
		names = append(names, "...")
	}
	return strings.Join(names, ", ")
}

// An Output is the file that a command writes.
type Output struct {
	Path     string
	Compress bool // if it is an .npz file
}

func (o Output) format() (tensorfile.Format, error) {
	if o.Path == os.DevNull {
		return tensorfile.Safetensors, nil
	}
	format, err := tensorfile.FormatOf(o.Path)
	if format == tensorfile.NPZ && o.Compress {
		format = tensorfile.CompressedNPZ
	}
	return format, settings.Usage(err)
}

// checkWritable tries a path before it is known what the file will hold.
func checkWritable(path string) error {
	w, err := tensorfile.Create(path, tensorfile.Safetensors, nil, nil)
	if err == nil {
		w.Abort()
	}
	return err
}

func createOutput(path string, format tensorfile.Format, entries []tensorfile.Entry, metadata map[string]string) (*tensorfile.Writer, error) {
	switch {
	case format != tensorfile.NPY || len(entries) == 1:
		return tensorfile.Create(path, format, entries, metadata)
	case len(entries) == 0:
		return nil, core.Errorf(core.ErrInvalid, "write %s: an .npy file holds one tensor, and there is none", path)
	}
	return nil, core.Errorf(core.ErrInvalid, "write %s: an .npy file holds one tensor, and there are %s", path, someKeys(entries)).
		Fix("choose one with --key, or write a .safetensors or .npz file")
}
