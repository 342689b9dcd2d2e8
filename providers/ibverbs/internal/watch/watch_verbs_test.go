//go:build verbs

package watch

import (
	"os"
	"runtime"
	"runtime/debug"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// These run in the guest, whose kernel is known to allow userfaultfd.

const size = 1 << 20

func mapAt(t *testing.T, at unsafe.Pointer, n uintptr, flags int) unsafe.Pointer {
	p, err := unix.MmapPtr(-1, 0, at, n, unix.PROT_READ|unix.PROT_WRITE, flags|unix.MAP_ANON)
	require.NoError(t, err)
	return p
}

func TestVerbsAWatchSeesEveryWayToLoseAPage(t *testing.T) {
	require.NoError(t, Check())
	page := uintptr(os.Getpagesize())
	advise := func(advice int) func(unsafe.Pointer) error {
		return func(p unsafe.Pointer) error { return unix.Madvise(unsafe.Slice((*byte)(p), page), advice) }
	}
	for name, lose := range map[string]func(unsafe.Pointer) error{
		"munmap":        func(p unsafe.Pointer) error { return unix.MunmapPtr(p, page) },
		"mmap":          func(p unsafe.Pointer) error { mapAt(t, p, page, unix.MAP_PRIVATE|unix.MAP_FIXED); return nil },
		"MADV_DONTNEED": advise(unix.MADV_DONTNEED),
		"MADV_FREE":     advise(unix.MADV_FREE),
		"mremap": func(p unsafe.Pointer) error {
			_, err := unix.MremapPtr(p, page, mapAt(t, nil, page, unix.MAP_PRIVATE), page, unix.MREMAP_MAYMOVE|unix.MREMAP_FIXED)
			return err
		},
	} {
		p := mapAt(t, nil, 2*size, unix.MAP_PRIVATE)
		first, second := New(uintptr(p)+100, size-200), New(uintptr(p)+size, size)
		clear(unsafe.Slice((*byte)(p), 2*size))
		require.True(t, first.Intact() && Private(uintptr(p), 2*size), name)
		require.NoError(t, lose(unsafe.Add(p, size-page)), name)
		assert.False(t, first.Intact(), name)
		assert.True(t, second.Intact(), name)
		first.Release()
		second.Release()
	}
	assert.False(t, Private(uintptr(mapAt(t, nil, size, unix.MAP_SHARED)), size))
}

func TestVerbsAWatchSeesGoGiveMemoryBack(t *testing.T) {
	mem := make([]byte, 8*size)
	clear(mem)
	w := New(uintptr(unsafe.Pointer(&mem[0])), len(mem))
	defer w.Release()
	debug.FreeOSMemory()
	assert.True(t, w.Intact())
	runtime.KeepAlive(mem)
	debug.FreeOSMemory()
	assert.False(t, w.Intact())
}
