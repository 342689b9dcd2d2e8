package tensorfile

import (
	"archive/zip"
	"bytes"
	"encoding/json"
	"io"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/textfile"
)

// parse gives the layout of a file that is accepted, or else nil. The entries must
// then agree with their shapes, and lie end to end up to the end of the file.
func parse(t *testing.T, file []byte) (Format, *layout) {
	format, l, err := readLayout(bytes.NewReader(file), int64(len(file)))
	if err != nil {
		require.ErrorIs(t, err, core.ErrInvalid)
		return 0, nil
	}
	if format == NPZ || format == shardIndex {
		return format, l
	}
	end := int64(len(file))
	for i := len(l.entries) - 1; i >= 0; i-- {
		size, err := l.entries[i].DType.Size(l.entries[i].Shape)
		require.NoError(t, err)
		require.Equal(t, size, l.entries[i].Size)
		end -= size
		require.Equal(t, end, l.offsets[i])
	}
	require.Positive(t, end)
	return format, l
}

func FuzzNPY(f *testing.F) {
	for _, c := range goodNPY {
		f.Add(c.content)
	}
	for _, c := range badNPY {
		f.Add(c.content)
	}
	f.Fuzz(func(t *testing.T, file []byte) {
		format, l := parse(t, file)
		if format != NPY {
			return
		}
		e, data := l.entries[0], file[l.offsets[0]:]
		header, err := npyHeader(l.entries)
		require.NoError(t, err)
		_, again := parse(t, append(header, data...))
		require.NotNil(t, again)
		require.Equal(t, l.entries, again.entries)

		if tr := newTransposer(bytes.NewReader(data), 0, e, tileBytes); tr != nil {
			got := make([]byte, e.Size)
			require.NoError(t, tr.read(got, 0))
			require.Equal(t, inCOrder(data, tr.width, e.Shape), got)
		}
	})
}

// An array that is read must be what package zip finds at the end of its member.
func FuzzNPZ(f *testing.F) {
	for _, c := range append(badNPZ(f), badFile{content: goodNPZ(f)}) {
		f.Add(c.content)
	}
	f.Fuzz(func(t *testing.T, file []byte) {
		format, l := parse(t, file)
		if format != NPZ {
			return
		}
		archive, err := zip.NewReader(bytes.NewReader(file), int64(len(file)))
		require.NoError(t, err)
		var u unpacker
		for i, m := range l.members {
			require.LessOrEqual(t, m.size, int64(len(file))*maxDeflation)
			require.NoError(t, u.open(bytes.NewReader(file), &m, m.array.offsets[0]))
			got := make([]byte, l.entries[i].Size)
			if err = readFull(&u, got, m.array.offsets[0]); err != nil {
				require.ErrorIs(t, err, core.ErrInvalid)
				continue
			}
			r, err := archive.File[slices.IndexFunc(archive.File, func(f *zip.File) bool { return f.Name == m.name })].Open()
			if err == nil {
				want, _ := io.ReadAll(r) // It also checks records that NumPy does not read.
				require.True(t, bytes.HasSuffix(want, got) || strings.HasSuffix(m.name, "/"))
			}
		}
	})
}

func FuzzIndex(f *testing.F) {
	f.Add(goodIndex)
	for _, text := range badIndexes {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		format, l := parse(t, []byte(text))
		if format != shardIndex {
			return
		}
		decoded, err := io.ReadAll(textfile.NewReader(strings.NewReader(text)))
		require.NoError(t, err)
		require.True(t, json.Valid(decoded))
		require.NotEmpty(t, l.shards)
		for _, name := range l.shards {
			require.True(t, strings.HasPrefix(filepath.Join("/model", name)+"/", "/model/"), name)
		}
	})
}

// The header and data are fuzzed apart, since few changes would keep the header's length right.
func FuzzSafetensors(f *testing.F) {
	for _, c := range append(badSafetensors, badFile{content: goodSafetensors}) {
		if body := c.content[lengthBytes:]; len(body) < 1000 {
			length := int(c.content[0]) | int(c.content[1])<<8
			f.Add(string(body[:length]), uint8(len(body)-length))
		}
	}
	f.Fuzz(func(t *testing.T, header string, dataBytes uint8) {
		data := make([]byte, dataBytes)
		format, l := parse(t, safetensorsFile(header, string(data)))
		if format != Safetensors {
			return
		}
		var members map[string]json.RawMessage
		require.NoError(t, json.Unmarshal([]byte(header), &members))
		delete(members, metadataKey)
		require.Len(t, l.entries, len(members))
		for _, e := range l.entries {
			require.Contains(t, members, e.Key)
		}

		written, _, err := safetensorsHeader(l.entries, l.metadata)
		require.NoError(t, err)
		_, again := parse(t, append(written, data...))
		require.NotNil(t, again)
		require.ElementsMatch(t, l.entries, again.entries)
	})
}
