package client

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/reduce"
	"github.com/pinion-ps/pinion/kv/tensorfile"
)

// In a file, a table is two tensors. The metadata, where the format has any, has its description and a cursor for the changes since.
const (
	idsKey, valuesKey     = "ids", "values"
	tableName, cursorName = "pinion.table", "pinion.cursor"

	tableChunk = 1 << 20
)

// findTable returns nil if the key is not a table.
func findTable(ctx context.Context, c *kv.Client, key string) (*kv.TableInfo, error) {
	tables, err := c.Tables(ctx)
	if i := slices.IndexFunc(tables, func(t kv.TableInfo) bool { return t.Key == key }); i >= 0 {
		return &tables[i], nil
	}
	return nil, err
}

func tableEntries(rows int64, width int) []tensorfile.Entry {
	return []tensorfile.Entry{
		{Key: idsKey, DType: dtype.Int64, Shape: []int64{rows}, Size: 8 * rows},
		{Key: valuesKey, DType: dtype.Float32, Shape: []int64{rows, int64(width)}, Size: 4 * rows * int64(width)},
	}
}

// A spool keeps ids and values in files with no name, since an output must know how many there are before it takes any.
type spool struct {
	files  [2]*os.File
	rows   int64
	cursor string
}

func (s *spool) fill(ctx context.Context, c *kv.Client, t kv.Table, folder string, bar progress) (err error) {
	for i := range s.files {
		if s.files[i], err = os.CreateTemp(folder, ".pinion-"); err != nil {
			return err
		}
		if err = os.Remove(s.files[i].Name()); err != nil {
			return err
		}
	}
	for b, err := range c.ScanRows(ctx, t, "") {
		if b.Reset {
			s.rows = 0
		}
		if err == nil {
			_, err = s.files[0].WriteAt(kv.Wrap("", b.IDs).Data, 8*s.rows)
		}
		if err == nil {
			_, err = s.files[1].WriteAt(kv.Wrap("", b.Rows).Data, 4*s.rows*int64(t.Width))
		}
		if err != nil {
			return err
		}
		s.rows, s.cursor = s.rows+int64(len(b.IDs)), b.Cursor
		bar.add(int64(8*len(b.IDs) + 4*len(b.Rows)))
	}
	return nil
}

// drain writes from the end back, and gives the disk's room back as it goes.
func (s *spool) drain(ctx context.Context, out *tensorfile.Writer, entries []tensorfile.Entry) (err error) {
	buffer := make([]byte, tableChunk)
	for i, e := range entries {
		for end := e.Size; end > 0 && err == nil; {
			from := (end - 1) / tableChunk * tableChunk
			p := buffer[:end-from]
			if _, err = s.files[i].ReadAt(p, from); err == nil {
				err = cmp.Or(out.WriteAt(i, p, from), s.files[i].Truncate(from), context.Cause(ctx))
			}
			end = from
		}
	}
	return err
}

func (s *spool) close() {
	for _, f := range s.files {
		_ = f.Close() // It has no name, and nothing to lose.
	}
}

// pullTable writes a table's rows while writes to it go on.
func pullTable(ctx context.Context, c *kv.Client, t kv.TableInfo, path string, format tensorfile.Format) (*Report, error) {
	if format == tensorfile.NPY {
		return nil, core.Errorf(kv.ErrMismatch, "key %q is a table, and an .npy file cannot hold both its ids and its values", t.Key).Fix("write a .safetensors or .npz file")
	}
	folder, s := filepath.Dir(path), new(spool)
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		folder = ""
	}
	defer s.close()
	report, err := measure(c, "pulled", tableEntries(t.Rows, t.Width), func(bar progress) error { return s.fill(ctx, c, t.Table, folder, bar) })
	if err != nil {
		return nil, err
	}
	entries, metadata := tableEntries(s.rows, t.Width), map[string]string(nil)
	if description, _ := json.Marshal(t.Table); format == tensorfile.Safetensors { // It has only numbers and text.
		metadata = map[string]string{tableName: string(description), cursorName: s.cursor}
	}
	out, err := createOutput(path, format, entries, metadata)
	if err != nil {
		return nil, err
	}
	defer out.Abort()
	if err = s.drain(ctx, out, entries); err != nil {
		return nil, err
	}
	report.Keys, report.Bytes, report.Rows, report.Cursor = 1, entries[0].Size+entries[1].Size, &s.rows, s.cursor
	return report, out.CommitContext(ctx)
}

// A tableInput is a file that holds a table.
type tableInput struct {
	kv.Table
	file        *tensorfile.Reader
	ids, values int // their indexes in the file
}

// asTable returns nil unless the file has only ids and values, and either its metadata or the key says that those are a table.
func asTable(file *tensorfile.Reader, key *string) (*tableInput, error) {
	entries, description := file.Entries(), file.Metadata()[tableName]
	find := func(key string) int {
		return slices.IndexFunc(entries, func(e tensorfile.Entry) bool { return e.Key == key })
	}
	in := &tableInput{file: file, ids: find(idsKey), values: find(valuesKey)}
	if len(entries) != 2 || in.ids < 0 || in.values < 0 || description == "" && (key == nil || find(*key) >= 0) {
		return nil, nil
	}
	if description != "" && json.Unmarshal([]byte(description), &in.Table) != nil {
		return nil, core.Errorf(core.ErrInvalid, "its metadata %q does not describe a table", tableName)
	}
	ids, values := entries[in.ids], entries[in.values]
	switch {
	case len(ids.Shape) != 1 || !slices.Contains([]dtype.Type{dtype.Int64, dtype.Uint64, dtype.Int32}, ids.DType):
		return nil, core.Errorf(core.ErrInvalid, "the ids of a table are a list of int64, uint64 or int32, and these are %s", ids.DType.Describe(ids.Shape))
	case len(values.Shape) != 2 || values.Shape[0] != ids.Shape[0] || values.Shape[1] < 1 || values.Shape[1] > kv.MaxWidth:
		return nil, core.Errorf(core.ErrInvalid, "a table with %d ids needs as many rows of 1 to %d values, and these are %s", ids.Shape[0], kv.MaxWidth, values.DType.Describe(values.Shape))
	case !slices.Contains([]dtype.Type{dtype.Float32, dtype.Float16, dtype.BFloat16}, values.DType):
		return nil, core.Errorf(core.ErrInvalid, "the values of a table are float32, bfloat16 or float16, and these are %v", values.DType).Fix("convert them")
	}
	if in.Width = int(values.Shape[1]); key != nil {
		in.Key = *key
	}
	if description == "" {
		in.DType = values.DType
	}
	return in, nil
}

// read widens so many ids and rows as the slices hold.
func (in *tableInput) read(first int64, ids []uint64, values []float32) error {
	entries, wide := in.file.Entries(), kv.Wrap("", values).Data
	var err error
	if entries[in.ids].DType == dtype.Int32 {
		short := make([]int32, len(ids))
		err = in.file.ReadAt(in.ids, kv.Wrap("", short).Data, 4*first)
		for i, id := range short {
			ids[i] = uint64(id)
		}
	} else {
		err = in.file.ReadAt(in.ids, kv.Wrap("", ids).Data, 8*first)
	}
	if t := entries[in.values].DType; t != dtype.Float32 {
		short := make([]byte, len(wide)/2)
		return errors.Join(err, in.file.ReadAt(in.values, short, 2*first*int64(in.Width)), reduce.Widen(t, wide, short))
	}
	return errors.Join(err, in.file.ReadAt(in.values, wide, 4*first*int64(in.Width)))
}

// push makes one attempt, as one commit. A table that is stored keeps its description, and a new one takes the values as they are.
func (in *tableInput) push(ctx context.Context, c *kv.Client, mode kv.PushMode) (*Report, error) {
	t, err := findTable(ctx, c, in.Key)
	switch {
	case err != nil:
		return nil, err
	case t == nil:
		t, mode = &kv.TableInfo{Table: in.Table}, kv.Set
	case t.Width != in.Width:
		return nil, core.Errorf(kv.ErrMismatch, "table %q has rows of %d, and the file has rows of %d", t.Key, t.Width, in.Width)
	}
	tx := c.Begin()
	defer tx.Abort()
	rows, each := in.file.Entries()[in.ids].Shape[0], int64(tableChunk/(8+4*in.Width))
	ids, values := make([]uint64, each), make([]float32, each*int64(in.Width))
	report, err := measure(c, "pushed", tableEntries(rows, in.Width), func(bar progress) (err error) {
		for first := int64(0); err == nil && (first == 0 || first < rows); first += each {
			n := min(each, rows-first)
			if err = in.read(first, ids[:n], values[:n*int64(in.Width)]); err == nil {
				err = tx.PushRows(ctx, t.Table, mode, ids[:n], values[:n*int64(in.Width)])
			}
			bar.add(n * int64(8+4*in.Width))
		}
		if err != nil {
			return err
		}
		return tx.Commit(ctx)
	})
	report.Keys, report.Rows = 1, &rows
	return report, err
}

type tableStatus struct {
	Key         string `json:"key"`
	Rows        int64  `json:"rows"`
	Bytes       int64  `json:"bytes"`
	Waiting     int64  `json:"waiting_ids"`
	Misses      int64  `json:"misses"`
	Admissions  int64  `json:"admissions"`
	Evictions   int64  `json:"evictions"`
	Expirations int64  `json:"expirations"`
}

func (j *JobStatus) tables() string {
	rows := []string{"TABLE\tROWS\tMEMORY\tMISSES\tADMISSIONS\tEVICTIONS\tEXPIRATIONS"}
	for _, t := range j.Tables {
		rows = append(rows, fmt.Sprintf("%q\t%d\t%s\t%d\t%d\t%d\t%d", t.Key, t.Rows, size(t.Bytes), t.Misses, t.Admissions, t.Evictions, t.Expirations))
	}
	if len(j.Tables) == 0 {
		return ""
	}
	return "\n\n" + columns(rows)
}
