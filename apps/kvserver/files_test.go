package main

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/tensorfile"
)

const noNumPy = "none of $PINION_TEST_PYTHON, python3 and /usr/bin/python3 has NumPy"

var python = sync.OnceValue(func() string {
	// Finding NumPy is much quicker than importing it.
	const probe = "import importlib.util as u; assert u.find_spec('numpy')"
	for _, name := range []string{os.Getenv("PINION_TEST_PYTHON"), "python3", "/usr/bin/python3"} {
		if name != "" && exec.Command(name, "-c", probe).Run() == nil {
			return name
		}
	}
	return ""
})

// prelude reads and writes safetensors files without any of Pinion's code.
const prelude = `
import json, struct, numpy as np
codes = dict(F16='<f2', F32='<f4', F64='<f8', I32='<i4', I64='<i8', U8='u1', BOOL='?')
def save(path, tensors, metadata=None):
    header, data = {'__metadata__': metadata} if metadata else {}, b''
    for key, a in tensors.items():
        code = next(c for c in codes if np.dtype(codes[c]) == a.dtype)
        header[key] = dict(dtype=code, shape=a.shape, data_offsets=[len(data), len(data) + a.nbytes])
        data += a.tobytes()
    text = json.dumps(header).encode() + b'   '
    open(path, 'wb').write(struct.pack('<Q', len(text)) + text + data)
def load(path):
    raw = open(path, 'rb').read()
    start = 8 + struct.unpack_from('<Q', raw)[0]
    header = json.loads(raw[8:start])
    metadata = header.pop('__metadata__', None)
    return {k: np.frombuffer(raw[start:][slice(*v['data_offsets'])], codes[v['dtype']]).reshape(v['shape']) for k, v in header.items()}, metadata
def same(got, want):
    assert got.dtype == want.dtype.newbyteorder('=') and got.shape == want.shape and np.array_equal(got, want), (got, want)
`

func runNumPy(dir, script string) error {
	cmd := exec.Command(python(), "-c", prelude+script)
	cmd.Dir = dir
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, out)
	}
	return nil
}

func (j *job) numpy(script string) {
	j.t.Helper()
	if python() == "" {
		j.t.Skip(noNumPy)
	}
	require.NoError(j.t, runNumPy(j.dir, script))
}

type tensor struct {
	key   string
	dtype dtype.Type
	shape []int64
	data  []byte
}

// vector makes a tensor from Go values of the type's width.
func vector[E uint16 | int32 | float32](key string, t dtype.Type, values ...E) tensor {
	data, _ := binary.Append([]byte{}, binary.LittleEndian, values) // It takes all these types.
	return tensor{key, t, []int64{int64(len(values))}, data}
}

// ramp is n multiples of step, so the sum of two ramps is a ramp.
func ramp(key string, n int, step int32) tensor {
	values := make([]int32, n)
	for i := range values {
		values[i] = int32(i+1) * step
	}
	return vector(key, dtype.Int32, values...)
}

// noise has values of many magnitudes, whose sum depends on the order of adding.
func noise(n, seed int) []float32 {
	random, values := rand.New(rand.NewPCG(uint64(seed), 0)), make([]float32, n)
	for i := range values {
		values[i] = (random.Float32() - 0.5) * float32(int(1)<<random.IntN(20))
	}
	return values
}

func (j *job) write(name string, tensors ...tensor) {
	var entries []tensorfile.Entry
	for _, t := range tensors {
		entries = append(entries, tensorfile.Entry{Key: t.key, DType: t.dtype, Shape: t.shape})
	}
	format, err := tensorfile.FormatOf(name)
	require.NoError(j.t, err)
	w, err := tensorfile.Create(j.path(name), format, entries, nil)
	require.NoError(j.t, err)
	for i, t := range tensors {
		require.NoError(j.t, w.WriteAt(i, t.data, 0))
	}
	require.NoError(j.t, w.Commit())
}

func (j *job) open(name string) *tensorfile.Reader {
	r, err := tensorfile.Open(j.path(name))
	require.NoError(j.t, err)
	j.t.Cleanup(func() { require.NoError(j.t, r.Close()) })
	return r
}

// holds checks that a file has just these tensors, in this order, to the bit.
func (j *job) holds(name string, want ...tensor) {
	j.t.Helper()
	r := j.open(name)
	require.Len(j.t, r.Entries(), len(want), name)
	for i, e := range r.Entries() {
		require.Equal(j.t, want[i].key+" "+want[i].dtype.Describe(want[i].shape), e.Key+" "+e.DType.Describe(e.Shape), name)
		data := make([]byte, e.Size)
		require.NoError(j.t, r.ReadAt(i, data, 0))
		if len(data) <= 64 {
			require.Equal(j.t, want[i].data, data, "key %q of %s", e.Key, name)
		}
		require.True(j.t, string(want[i].data) == string(data), "key %q of %s has other values", e.Key, name)
	}
}

// sparse writes an .npy file of int32 that takes no disk space but for marks: at
// each of these offsets in the tensor, the element is its own index plus one.
func (j *job) sparse(name string, size int64, marks ...int64) {
	const start = 128
	f, err := os.Create(j.path(name))
	require.NoError(j.t, err)
	header := fmt.Sprintf("{'descr': '<i4', 'fortran_order': False, 'shape': (%d,), }", size/4)
	_, err = fmt.Fprintf(f, "\x93NUMPY\x01\x00%c\x00%-*s\n", start-10, start-11, header)
	require.NoError(j.t, err)
	for _, offset := range marks {
		_, err = f.WriteAt(binary.LittleEndian.AppendUint32(nil, uint32(offset/4+1)), start+offset)
		require.NoError(j.t, err)
	}
	require.NoError(j.t, f.Truncate(start+size))
	require.NoError(j.t, f.Close())
}

// endless is the size of a sparse file that no test waits to the end of.
const endless = 1 << 40

// names lists the job's files, hidden ones too, without its configuration folder.
func (j *job) names() []string {
	paths, err := filepath.Glob(j.path("*"))
	require.NoError(j.t, err)
	for i := range paths {
		paths[i] = filepath.Base(paths[i])
	}
	return slices.DeleteFunc(paths, func(name string) bool { return name == ".config" })
}

const chunkValues = 1 << 18

// dense writes in.npy, in which no two elements are alike.
func (j *job) dense(size int64) {
	w, err := tensorfile.Create(j.path("in.npy"), tensorfile.NPY, []tensorfile.Entry{{Key: "tensor", DType: dtype.Int32, Shape: []int64{size / 4}}}, nil)
	require.NoError(j.t, err)
	values := make([]int32, chunkValues)
	for at := int64(0); at < size; at += 4 * chunkValues {
		for i := range values {
			values[i] = int32(at/4) + int32(i) + 1
		}
		require.NoError(j.t, w.WriteAt(0, kv.Wrap("", values).Data, at))
	}
	require.NoError(j.t, w.Commit())
	require.NoError(j.t, os.Chmod(j.path("in.npy"), 0o644))
}

// holdsDense checks that a file is a multiple of in.npy.
func (j *job) holdsDense(name string, size int64, factor int32) {
	j.t.Helper()
	r, values := j.open(name), make([]int32, chunkValues)
	require.Equal(j.t, size, r.Entries()[0].Size)
	for at := int64(0); at < size; at += 4 * chunkValues {
		require.NoError(j.t, r.ReadAt(0, kv.Wrap("", values).Data, at))
		for i, got := range values {
			if want := (int32(at/4) + int32(i) + 1) * factor; got != want {
				require.Failf(j.t, "wrong value", "%s has %d at byte %d, not %d", name, got, at+4*int64(i), want)
			}
		}
	}
}
