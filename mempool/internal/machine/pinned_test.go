package machine

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestPinned(t *testing.T) {
	path := filepath.Join(t.TempDir(), "status")
	f := textFile{path: []byte(path + "\x00")}
	for _, c := range []struct {
		name, text string
		want       int64
	}{
		{"plain", "Name:\tx\nVmLck:\t 4 kB\nVmPin:\t    2052 kB\nVmHWM:\t 8 kB\n", 2052 << 10},
		{"many groups", "Groups:\t" + strings.Repeat("123456 ", 65536) + "\nVmPin:\t 8 kB\n", 8 << 10},
		{"absent", "Name:\tVmPin: 7 kB\n", 0},
		{"cut off", "Name:\tx\nVmPin:\t 20", 0},
		{"too large", "\nVmPin: 9007199254740992 kB", 0},
		{"least", "\nVmPin: 1 kB", 1 << 10},
	} {
		require.NoError(t, os.WriteFile(path, []byte(c.text), 0o600))
		assert.Equal(t, c.want, f.pinned(), c.name)
	}
	require.NoError(t, os.Remove(path))
	assert.Zero(t, f.pinned())
}

func TestPinnedReadsThisProcess(t *testing.T) {
	assert.Zero(t, Pinned())
	assert.Contains(t, string(status.text), "\nPid:\t"+strconv.Itoa(os.Getpid())+"\n")
}

func FuzzPinned(f *testing.F) {
	f.Add([]byte("Name:\tx\nVmPin:\t 2052 kB\n"))
	path := filepath.Join(f.TempDir(), "status")
	file := textFile{path: []byte(path + "\x00")}
	f.Fuzz(func(t *testing.T, text []byte) {
		require.NoError(t, os.WriteFile(path, text, 0o600))
		require.GreaterOrEqual(t, file.pinned(), int64(0))
		require.Equal(t, string(text), string(file.text))
	})
}
