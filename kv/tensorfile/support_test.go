package tensorfile

import (
	"encoding/binary"
	"flag"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
)

// TestMain seeds the property tests. -rapid.seed=0 draws a new seed.
func TestMain(m *testing.M) {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

// noise gives the same n bytes for the same seed.
func noise(seed byte, n int64) []byte {
	p := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(p) // it never fails
	return p
}

func npyFile(version byte, header, data string) []byte {
	file := append([]byte(npyMagic), version, 0)
	if version == 1 {
		file = binary.LittleEndian.AppendUint16(file, uint16(len(header)))
	} else {
		file = binary.LittleEndian.AppendUint32(file, uint32(len(header)))
	}
	return append(file, header+data...)
}

// npyOf makes a version 1 file in C order from the Python text of two fields.
func npyOf(descr, shape, data string) []byte {
	return npyFile(1, "{'descr': "+descr+", 'fortran_order': False, 'shape': "+shape+", }\n", data)
}

func safetensorsFile(header, data string) []byte {
	return append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header+data...)
}

// save writes a file whose name does not tell its format.
func save(t *testing.T, content []byte) string {
	path := filepath.Join(t.TempDir(), "input")
	require.NoError(t, os.WriteFile(path, content, 0o600))
	return path
}

func open(t *testing.T, paths ...string) *Reader {
	r, err := Open(paths...)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, r.Close()) })
	return r
}

func readEntry(t require.TestingT, r *Reader, entry int) []byte {
	p := make([]byte, r.Entries()[entry].Size)
	require.NoError(t, r.ReadAt(entry, p, 0))
	return p
}

// write makes a file whose entry i holds noise(i).
func write(t require.TestingT, path string, format Format, entries []Entry, metadata map[string]string) {
	w, err := Create(path, format, entries, metadata)
	require.NoError(t, err)
	defer w.Abort()
	for i, e := range w.entries {
		require.NoError(t, w.WriteAt(i, noise(byte(i), e.Size), 0))
	}
	require.NoError(t, w.Commit())
}

// A badFile is refused with an error that contains want.
type badFile struct {
	want    string
	content []byte
}

func assertRefused(t *testing.T, files []badFile) {
	for _, f := range files {
		path := save(t, f.content)
		_, err := Open(path)
		if assert.ErrorIs(t, err, core.ErrInvalid, "%q", f.content) {
			assert.ErrorContains(t, err, f.want)
			assert.ErrorContains(t, err, path)
			assert.ErrorContains(t, err, "\n", "it gives a remedy")
		}
	}
}

func names(t *testing.T, dir string) []string {
	files, err := os.ReadDir(dir)
	require.NoError(t, err)
	var list []string
	for _, file := range files {
		list = append(list, file.Name())
	}
	return list
}

func content(t *testing.T, path string) string {
	p, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(p)
}
