package tensorfile

import (
	"archive/zip"
	"bytes"
	"encoding/binary"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
)

func TestFormatOf(t *testing.T) {
	for path, want := range map[string]Format{"a.npy": NPY, "a.b/C.NPY": NPY, "a.npy.SafeTensors": Safetensors, "a.npz": NPZ} {
		got, err := FormatOf(path)
		require.NoError(t, err)
		assert.Equal(t, want, got)
		assert.True(t, strings.HasSuffix(strings.ToLower(path), "."+got.String()))
	}
	for _, path := range []string{"", "npy", "a.zip", "a.npy/b"} {
		_, err := FormatOf(path)
		assert.ErrorContains(t, err, "end it with .npy, .npz or .safetensors")
	}
}

func TestForeignFilesAreNamed(t *testing.T) {
	archive := func(members ...string) []byte {
		var file bytes.Buffer
		w := zip.NewWriter(&file)
		for _, member := range members {
			_, err := w.Create(member)
			require.NoError(t, err)
		}
		require.NoError(t, w.Close())
		return file.Bytes()
	}
	assertRefused(t, []badFile{
		{"the file is empty", nil},
		{"git lfs pull", []byte("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n")},
		{"a PyTorch checkpoint: a zip", archive("model/data.pkl")},
		{`no .npz file: its member "notes.txt" is not an array`, archive("notes.txt")},
		{"it is JSON, but no index", []byte(`{"model_type": "llama"}`)},
		{"a Python pickle", []byte("\x80\x04K\x01.")},
		{"gunzip", []byte("\x1f\x8b\x08\x00")},
		{`it begins with "1,2,3\n"`, []byte("1,2,3\n")},
		{"not an .npy, .npz or .safetensors", make([]byte, 1000)},
	})
}

func TestWhatIsNotARegularFile(t *testing.T) {
	dir := t.TempDir()
	fifo, missing := filepath.Join(dir, "fifo"), filepath.Join(dir, "missing")
	require.NoError(t, syscall.Mkfifo(fifo, 0o600))
	for path, want := range map[string]string{dir: "it is a directory", fifo: "it is a pipe", os.DevNull: "it is a device"} {
		_, err := Open(path)
		assert.ErrorContains(t, err, "read "+path+": "+want)
	}
	_, err := Open(missing)
	assert.ErrorIs(t, err, fs.ErrNotExist)
	assert.EqualError(t, err, "read "+missing+": no such file or directory")
}

func TestEveryPrefixIsRefused(t *testing.T) {
	for _, whole := range [][]byte{
		npyOf("'<i2'", "(2,)", "abcd"),
		safetensorsFile(`{"a":{"dtype":"I16","shape":[2],"data_offsets":[0,4]}}`, "abcd"),
	} {
		for n := range whole {
			_, _, err := readLayout(bytes.NewReader(whole[:n]), int64(n))
			require.ErrorIs(t, err, core.ErrInvalid)
			if n > lengthBytes {
				require.ErrorContains(t, err, "cut off")
			}
		}
	}
}

func TestLargeClaimsAllocateLittle(t *testing.T) {
	safetensors := func(length uint64) []byte { return append(binary.LittleEndian.AppendUint64(nil, length), "{}"...) }
	npy := func(length uint32) []byte {
		return binary.LittleEndian.AppendUint32([]byte(npyMagic+"\x02\x00"), length)
	}
	for _, c := range []struct {
		head []byte
		size int64 // of the sparse file
		kind error
	}{
		{safetensors(maxSafetensorsHeader), 100, core.ErrInvalid},
		{safetensors(math.MaxUint64), 100, core.ErrInvalid},
		{safetensors(maxSafetensorsHeader + 1), 1 << 30, core.ErrLimit},
		{npy(math.MaxUint32), 100, core.ErrInvalid},
		{npy(1 << 29), 1 << 30, core.ErrLimit},
		{npyOf("'<f8'", "(1000000000000,)", ""), 1000, core.ErrInvalid},
	} {
		path := save(t, c.head)
		require.NoError(t, os.Truncate(path, c.size))
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := Open(path)
		runtime.ReadMemStats(&after)
		assert.ErrorIs(t, err, c.kind)
		assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(1<<20))
	}
}

func TestReadAtChecksItsArguments(t *testing.T) {
	path := save(t, npyOf("'|u1'", "(4,)", "abcd"))
	r, p := open(t, path), make([]byte, 2)
	assert.ErrorContains(t, r.ReadAt(1, p, 0), "no entry 1")
	assert.ErrorContains(t, r.ReadAt(-1, p, 0), "no entry -1")
	for _, off := range []int64{-1, 3, math.MaxInt64, math.MinInt64} {
		assert.ErrorContains(t, r.ReadAt(0, p, off), `outside tensor "tensor"`)
	}
	assert.NoError(t, r.ReadAt(0, nil, 4))
	require.NoError(t, r.ReadAt(0, p, 2))
	assert.Equal(t, "cd", string(p))
	assert.Zero(t, testing.AllocsPerRun(10, func() { _ = r.ReadAt(0, p, 0) }))

	require.NoError(t, os.Truncate(path, r.source.offsets[0]+1))
	assert.ErrorContains(t, r.ReadAt(0, p, 0), "has shrunk")
	require.NoError(t, r.Close())
	assert.ErrorIs(t, r.ReadAt(0, p, 0), core.ErrClosed)
}

func TestOffsetsBeyondFourGiB(t *testing.T) {
	const size = 5 << 30
	header := npyOf("'>u2'", "(2684354560,)", "")
	path := save(t, header)
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	require.NoError(t, err)
	_, err = file.WriteAt([]byte("abcd"), int64(len(header))+size-4)
	require.NoError(t, err)
	require.NoError(t, file.Close())

	p := make([]byte, 4)
	require.NoError(t, open(t, path).ReadAt(0, p, size-4))
	assert.Equal(t, "badc", string(p))
}
