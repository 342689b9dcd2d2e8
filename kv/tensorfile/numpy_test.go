package tensorfile

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/kv/dtype"
)

var python = sync.OnceValue(func() string {
	for _, name := range []string{os.Getenv("PINION_TEST_PYTHON"), "python3", "/usr/bin/python3"} {
		if name != "" && exec.Command(name, "-c", "import numpy").Run() == nil {
			return name
		}
	}
	return ""
})

// numpy runs a script in dir, and returns what it prints.
func numpy(t *testing.T, dir, script string) string {
	if python() == "" {
		t.Skip("none of $PINION_TEST_PYTHON, python3 and /usr/bin/python3 has NumPy")
	}
	var stderr strings.Builder
	cmd := exec.Command(python(), "-c", "import numpy as np\n"+script)
	cmd.Dir, cmd.Stderr = dir, &stderr
	out, err := cmd.Output()
	require.NoError(t, err, stderr.String())
	return string(out)
}

// describe gives a tensor as the scripts print it. dtype has NumPy's names for its types.
func describe(e Entry, data []byte) string {
	return fmt.Sprintf("%s %x", e.DType.Describe(e.Shape), data)
}

func TestReadsWhatNumPyWrites(t *testing.T) {
	dir := t.TempDir()
	lines := strings.Split(strings.TrimSuffix(numpy(t, dir, `
import itertools
arrays = {}
codes, shapes = '? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16'.split(), [(), (0, 3), (5,), (3, 4), (2, 3, 1, 4)]
for i, (code, end, order, shape) in enumerate(itertools.product(codes, '<>', 'CF', shapes)):
    a = arrays[f'é/{i}'] = np.array(np.random.default_rng(i).uniform(0, 100, shape), end + code, order=order)
    with open(f'{i}.npy', 'wb') as f:
        np.lib.format.write_array(f, a, version=(i % 3 + 1, 0))
    print(f'{a.dtype.name}{list(shape)}', a.astype('<' + code).tobytes().hex())
np.savez('stored', **arrays)
np.savez_compressed('deflated', **arrays)`), "\n"), "\n")
	require.Len(t, lines, 14*2*2*5)
	for i, want := range lines {
		r := open(t, filepath.Join(dir, fmt.Sprint(i, ".npy")))
		assert.Equal(t, want, describe(r.Entries()[0], readEntry(t, r, 0)), "file %d", i)
	}
	for _, name := range []string{"stored.npz", "deflated.npz"} {
		r := open(t, filepath.Join(dir, name))
		require.Len(t, r.Entries(), len(lines))
		for i, e := range r.Entries() {
			assert.Equal(t, fmt.Sprint("é/", i, " ", lines[i]), e.Key+" "+describe(e, readEntry(t, r, i)), name)
		}
	}
}

func TestNumPyReadsWhatIsWritten(t *testing.T) {
	dir := t.TempDir()
	var want []string
	for dt, code := range npyTypes {
		if code == "" {
			continue
		}
		for _, shape := range [][]int64{{}, {0}, {7}, {2, 3, 4}} {
			e := Entry{DType: dtype.Type(dt), Shape: shape}
			write(t, filepath.Join(dir, fmt.Sprint(len(want), ".npy")), NPY, []Entry{e}, nil)
			want = append(want, describe(e, noise(0, volume(shape)*int64(e.DType.Bits()/8))))
		}
	}
	assert.Equal(t, strings.Join(want, "\n")+"\n", numpy(t, dir, `
import os
for i in range(len(os.listdir())):
    a = np.load(f'{i}.npy')
    assert (os.path.getsize(f'{i}.npy') - a.nbytes) % 64 == 0
    print(f'{a.dtype.name}{list(a.shape)}', a.tobytes().hex())`))
}

func TestNumPyReadsTheArchivesThatAreWritten(t *testing.T) {
	dir, want := t.TempDir(), ""
	entries := []Entry{
		{"layer/β 1", dtype.Complex128, []int64{2, 3}, 96}, {"", dtype.Float16, nil, 2}, {"/../a/", dtype.Bool, []int64{0, 4}, 0},
		{"x.npy", dtype.Int64, []int64{3}, 24}, {`c:\d`, dtype.Uint8, []int64{5000}, 5000}, {metadataKey, dtype.Float32, []int64{1}, 4},
	}
	for i, e := range entries {
		want += fmt.Sprintf("%x %s\n", e.Key, describe(e, noise(byte(i), e.Size)))
	}
	write(t, filepath.Join(dir, "0.npz"), NPZ, entries, nil)
	write(t, filepath.Join(dir, "8.npz"), CompressedNPZ, entries, nil)
	write(t, filepath.Join(dir, "empty.npz"), NPZ, nil, nil)
	assert.Equal(t, want+want, numpy(t, dir, `
assert np.load('empty.npz').files == []
for method in 0, 8:
    archive = np.load(f'{method}.npz')
    assert {f.compress_type for f in archive.zip.infolist()} == {method}
    for key, a in archive.items():
        print(key.encode().hex(), f'{a.dtype.name}{list(a.shape)}', a.tobytes().hex())`))
}

func TestNumPyFilesThatAreNotTensors(t *testing.T) {
	dir := t.TempDir()
	numpy(t, dir, `
for name, dtype in dict(object=object, structured='f4,i4', strings='U3', datetime='M8[D]', void='V2').items():
    np.save(name, np.zeros(2, dtype))
    np.savez_compressed(name, np.zeros(2), np.zeros(2, dtype))
np.zeros(2).dump('pickle.npy')`)
	require.Len(t, names(t, dir), 11)
	for _, name := range names(t, dir) {
		path := filepath.Join(dir, name)
		_, err := Open(path)
		require.Error(t, err)
		assert.Contains(t, strings.ReplaceAll(err.Error(), path, ""), strings.TrimSuffix(name, filepath.Ext(name)))
	}
}
