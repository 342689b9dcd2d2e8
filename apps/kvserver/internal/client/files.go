package client

import (
	"context"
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

// An input is the tensors that a command takes from a file: all, or one.
type input struct {
	file    *tensorfile.Reader
	first   int // the index in the file of entries[0]
	entries []tensorfile.Entry
	infos   []kv.Info
}

func openInput(path string, key *string) (*input, error) {
	file, err := tensorfile.Open(path)
	if err != nil {
		return nil, err
	}
	in := &input{file: file, entries: file.Entries()}
	if err = in.choose(key); err != nil {
		in.close()
		return nil, fmt.Errorf("read %s: %w", path, err)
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
	const most = 5
	if len(entries) == 0 {
		return countKeys(0)
	}
	var names []string
	for _, e := range entries[:min(len(entries), most)] {
		names = append(names, strconv.Quote(e.Key))
	}
	if len(entries) > most {
		names = append(names, "...")
	}
	return fmt.Sprintf("%s (%s)", countKeys(len(entries)), strings.Join(names, ", "))
}

func outputFormat(path string) (tensorfile.Format, error) {
	if path == os.DevNull {
		return tensorfile.Safetensors, nil
	}
	format, err := tensorfile.FormatOf(path)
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
		Fix("choose one with --key, or write a .safetensors file")
}

// commit publishes the output, unless the command has been told to stop.
func commit(ctx context.Context, out *tensorfile.Writer) error {
	if err := context.Cause(ctx); err != nil {
		return err
	}
	return out.Commit()
}
