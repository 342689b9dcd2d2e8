package tensorfile

import (
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/dtype"
)

func bytesEntry(n int64) []Entry { return []Entry{{"a", dtype.Uint8, []int64{n}, n}} }

func create(t *testing.T, path string, n int64) *Writer {
	w, err := Create(path, NPY, bytesEntry(n), nil)
	require.NoError(t, err)
	t.Cleanup(w.Abort)
	return w
}

// assertUntouched checks that path holds "old", and is alone in its folder.
func assertUntouched(t *testing.T, path string) {
	assert.Equal(t, "old", content(t, path))
	assert.Equal(t, []string{filepath.Base(path)}, names(t, filepath.Dir(path)))
}

func TestCreateRefusesBadEntries(t *testing.T) {
	path := save(t, []byte("old"))
	scalar := func(key string, dt dtype.Type) Entry { return Entry{Key: key, DType: dt} }
	for _, c := range []struct {
		want     string
		format   Format
		entries  []Entry
		metadata map[string]string
	}{
		{"bfloat16, which NumPy has no type for\nuse a .safetensors", NPY, []Entry{scalar("a", dtype.BFloat16)}, nil},
		{"use a .safetensors", NPY, []Entry{scalar("a", dtype.Float8E5M2)}, nil},
		{"there are 0\nuse a .safetensors", NPY, nil, nil},
		{"there are 2\nuse a .safetensors", NPY, []Entry{scalar("a", dtype.Bool), scalar("b", dtype.Bool)}, nil},
		{"bfloat16, which NumPy has no type for\nuse a .safetensors", NPZ, []Entry{scalar("a", dtype.BFloat16)}, nil},
		{"complex128, which safetensors has no type for\nuse an .npz", Safetensors, []Entry{scalar("a", dtype.Complex128)}, nil},
		{"has a zero byte", NPZ, []Entry{scalar("a\x00b", dtype.Bool)}, nil},
		{`would take the key "a.npy" for "a"`, NPZ, []Entry{scalar("a.npy", dtype.Bool), scalar("a", dtype.Bool)}, nil},
		{"two tensors have the key", CompressedNPZ, []Entry{scalar("a", dtype.Bool), scalar("a", dtype.Bool)}, nil},
		{"for metadata", Safetensors, []Entry{scalar("__metadata__", dtype.Bool)}, nil},
		{`two tensors have the key "\t"`, Safetensors, []Entry{scalar("\t", dtype.Bool), scalar("\t", dtype.Bool)}, nil},
		{`"\xff" is not UTF-8`, Safetensors, []Entry{scalar("\xff", dtype.Bool)}, nil},
		{`under "k" is not UTF-8`, Safetensors, nil, map[string]string{"k": "\xff"}},
		{"not an element type", Safetensors, []Entry{scalar("a", 200)}, nil},
		{"its size is given as 3", Safetensors, []Entry{{"a", dtype.Int32, nil, 3}}, nil},
		{"too large for one file", Safetensors, slices.Repeat(bytesEntry(1<<59), 16), nil},
		{"not a format", 0, nil, nil},
	} {
		_, err := Create(path, c.format, c.entries, c.metadata)
		assert.ErrorIs(t, err, core.ErrInvalid)
		assert.ErrorContains(t, err, c.want)
		assert.ErrorContains(t, err, path)
	}
	assertUntouched(t, path)
}

func TestCreateRefusesBadTargets(t *testing.T) {
	dir := t.TempDir()
	t.Chdir(dir)
	require.NoError(t, syscall.Mkfifo("fifo", 0o600))
	require.NoError(t, os.Symlink("fifo", "to-fifo"))
	require.NoError(t, os.Symlink("loop", "loop"))
	for path, want := range map[string]string{
		"":                       "the name is empty",
		dir:                      "it is a directory",
		"new/":                   "it is a directory",
		"missing/out":            "create the folder first",
		"fifo":                   "it is a pipe",
		"to-fifo":                "it is a pipe",
		"fifo/out":               "not a directory",
		"loop":                   "too many levels of symbolic links",
		strings.Repeat("n", 256): "file name too long",
	} {
		_, err := Create(path, NPY, bytesEntry(1), nil)
		assert.ErrorContains(t, err, want)
		assert.ErrorContains(t, err, "write "+path)
	}
	assert.Equal(t, []string{"fifo", "loop", "to-fifo"}, names(t, dir))
}

func TestTheNullDeviceDiscards(t *testing.T) {
	// A device of the test's own keeps a fault here from replacing the system's.
	var null syscall.Stat_t
	require.NoError(t, syscall.Stat(os.DevNull, &null))
	path := filepath.Join(t.TempDir(), "null")
	if err := syscall.Mknod(path, syscall.S_IFCHR|0o600, int(null.Rdev)); err != nil {
		path = os.DevNull // and without that right, the test cannot replace it either
		if os.Geteuid() == 0 {
			t.Skipf("make a device: %v", err)
		}
	}
	write(t, path, NPY, bytesEntry(10), nil)
	info, err := os.Lstat(path)
	require.NoError(t, err)
	assert.NotZero(t, info.Mode()&fs.ModeCharDevice)
}

func TestCommitNeedsEveryByte(t *testing.T) {
	path := save(t, []byte("old"))
	w := create(t, path, 6)
	for _, off := range []int64{0, 0, 4} {
		require.NoError(t, w.WriteAt(0, []byte("xy"), off))
	}
	assert.ErrorContains(t, w.WriteAt(0, []byte("xy"), 5), "outside tensor")
	assert.ErrorContains(t, w.WriteAt(1, nil, 0), "no entry 1")
	assert.ErrorContains(t, w.Commit(), `tensor "a" is incomplete: byte 2 of its 6`)
	assertUntouched(t, path)
}

func TestCoverage(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var c coverage
		var set [21]bool
		for range 12 {
			begin := rapid.IntRange(0, 20).Draw(t, "begin")
			end := rapid.IntRange(begin, min(begin+6, 20)).Draw(t, "end")
			c.add(int64(begin), int64(end))
			for i := begin; i < end; i++ {
				set[i] = true
			}
			require.EqualValues(t, slices.Index(set[:], false), c.firstGap())
		}
	})
}

func TestAbort(t *testing.T) {
	path := save(t, []byte("old"))
	w := create(t, path, 1)
	require.NoError(t, w.WriteAt(0, []byte("x"), 0))
	w.Abort()
	assert.ErrorIs(t, w.WriteAt(0, []byte("x"), 0), core.ErrClosed)
	assert.ErrorIs(t, w.Commit(), core.ErrClosed)
	assertUntouched(t, path)
}

func TestConcurrentWritesOverTheOpenInput(t *testing.T) {
	path := save(t, npyOf("'|u1'", "(8,)", "abcdefgh"))
	r, w := open(t, path), create(t, path, 8)
	var group sync.WaitGroup
	for off := range int64(8) {
		group.Go(func() {
			p := make([]byte, 1)
			assert.NoError(t, errors.Join(r.ReadAt(0, p, off), w.WriteAt(0, p, 7-off)))
		})
	}
	group.Wait()
	require.NoError(t, w.Commit())
	w.Abort()
	assert.Equal(t, "abcdefgh", string(readEntry(t, r, 0)))
	assert.Equal(t, "hgfedcba", string(readEntry(t, open(t, path), 0)))
	assert.Equal(t, []string{"input"}, names(t, filepath.Dir(path)))
}

func TestLinksAreFollowed(t *testing.T) {
	t.Chdir(t.TempDir())
	require.NoError(t, os.MkdirAll("real/inner", 0o700))
	require.NoError(t, os.Symlink("real/inner", "short"))
	require.NoError(t, os.Symlink("../target", "short/second"))
	require.NoError(t, os.Symlink("short/second", "first"))
	for n := range int64(2) { // the target is missing, and then it is not
		write(t, "first", NPY, bytesEntry(n), nil)
		assert.Equal(t, n, open(t, "real/target").Entries()[0].Size)
	}
	link, err := os.Readlink("first")
	require.NoError(t, err)
	assert.Equal(t, "short/second", link)
}

func TestPermissions(t *testing.T) {
	defer syscall.Umask(syscall.Umask(0o027))
	path := filepath.Join(t.TempDir(), strings.Repeat("n", 255))
	writtenMode := func() fs.FileMode {
		write(t, path, NPY, bytesEntry(1), nil)
		info, err := os.Stat(path)
		require.NoError(t, err)
		return info.Mode()
	}
	assert.Equal(t, fs.FileMode(0o640), writtenMode())
	for _, mode := range []fs.FileMode{0o600, 0o664} {
		require.NoError(t, os.Chmod(path, mode))
		assert.Equal(t, mode, writtenMode())
	}
}

func TestAnUnfinishedFileHasNoName(t *testing.T) {
	path := save(t, []byte("old"))
	if probe := (output{target: path}); probe.openUnnamed(0o600) {
		probe.discard()
	} else {
		t.Skip("the temporary folder's file system has no O_TMPFILE")
	}
	require.NoError(t, create(t, path, 1).WriteAt(0, []byte("x"), 0))
	assertUntouched(t, path)
}

func TestFallbackToANamedFile(t *testing.T) {
	path := save(t, []byte("old"))
	start := func() *output {
		o := &output{target: path}
		require.NoError(t, o.openNamed(0o600))
		_, err := o.file.WriteString("new")
		require.NoError(t, err)
		return o
	}
	start().discard()
	assertUntouched(t, path)

	o := start()
	require.NoError(t, o.publish())
	o.discard()
	assert.Equal(t, "new", content(t, path))
	assert.Len(t, names(t, filepath.Dir(path)), 1)
}

func TestCommitDoesNotReplaceAPipeThatAppeared(t *testing.T) {
	path := filepath.Join(t.TempDir(), "out")
	w := create(t, path, 0)
	require.NoError(t, syscall.Mkfifo(path, 0o600))
	assert.ErrorContains(t, w.Commit(), "it is a pipe")
}

func TestAFailedWriteKeepsTheOldFile(t *testing.T) {
	const size = 1 << 30
	path := save(t, []byte("old"))
	w := create(t, path, 1)
	w.offsets[0] = size // past the limit, which must leave room for the test's own log

	var limit syscall.Rlimit
	require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_FSIZE, &limit))
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: min(size, limit.Cur), Max: limit.Max}))
	defer func() { require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &limit)) }()
	assert.ErrorContains(t, w.WriteAt(0, []byte("x"), 0), "ulimit -f")
	assert.ErrorIs(t, w.Commit(), syscall.EFBIG)
	assertUntouched(t, path)
}

// The test runs itself again in new namespaces, where it can mount a small disk.
func TestFullAndReadOnlyDisks(t *testing.T) {
	const variable = "PINION_TEST_MOUNT_POINT"
	dir := os.Getenv(variable)
	if dir == "" {
		cmd := exec.Command(os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), variable+"="+t.TempDir(), "GORACE=atexit_sleep_ms=0")
		cmd.SysProcAttr = &syscall.SysProcAttr{
			Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNS,
			UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}},
			GidMappings: []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}},
		}
		out, err := cmd.CombinedOutput()
		if cmd.ProcessState == nil || strings.Contains(string(out), "--- SKIP") {
			t.Skipf("cannot mount in a user namespace: %v %s", err, out)
		}
		require.NoError(t, err, "%s", out)
		return
	}
	if err := syscall.Mount("small", dir, "tmpfs", 0, "size=1m"); err != nil {
		t.Skip(err)
	}
	path := filepath.Join(dir, "out")
	require.NoError(t, os.WriteFile(path, []byte("old"), 0o600))

	_, err := Create(path, NPY, bytesEntry(2<<20), nil)
	assert.ErrorIs(t, err, syscall.ENOSPC)
	assert.ErrorContains(t, err, "the file takes 2.0 MiB")
	assert.ErrorContains(t, err, "free some space")

	require.NoError(t, syscall.Mount("", dir, "", syscall.MS_REMOUNT|syscall.MS_RDONLY, ""))
	_, err = Create(path, NPY, bytesEntry(1), nil)
	assert.ErrorIs(t, err, syscall.EROFS)
	assert.ErrorContains(t, err, "choose a folder")
	assertUntouched(t, path)
}
