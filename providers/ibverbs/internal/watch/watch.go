package watch

// #cgo CFLAGS: -O2 -Wall
// #cgo LDFLAGS: -lpthread
// #include "watch.h"
import "C"

import (
	"fmt"
	"os"
	"strings"
	"sync"
	"syscall"

	"github.com/pinion-ps/pinion/core"
)

// Check says why nothing can be watched, or is nil.
func Check() error {
	if errno := C.pn_watch_start(0); errno != 0 {
		return os.NewSyscallError("userfaultfd", syscall.Errno(errno))
	}
	return nil
}

// started keeps a descriptor and a thread for the life of the process.
var started = sync.OnceValue(func() bool { return C.pn_watch_start(1) == 0 })

type watch C.int

// New returns nil if it cannot watch these n bytes.
func New(address uintptr, n int) core.Watch {
	if !started() {
		return nil
	}
	if w := C.pn_watch(C.uintptr_t(address), C.size_t(n)); w >= 0 {
		return watch(w)
	}
	return nil
}

func (w watch) Intact() bool { return C.pn_intact(C.int(w)) != 0 }
func (w watch) Release()     { C.pn_unwatch(C.int(w)) }

// Private reports whether n bytes are all writable memory of this process alone.
// A file's pages, and shared ones, can be taken away by others with no event.
func Private(address uintptr, n int) bool {
	maps, _ := os.ReadFile("/proc/self/maps") // If it cannot be read, nothing is found.
	end := address + uintptr(n)
	for line := range strings.Lines(string(maps)) {
		var from, to uintptr
		if _, err := fmt.Sscanf(line, "%x-%x", &from, &to); err != nil || to <= address {
			continue
		}
		if fields := strings.Fields(line); from > address || fields[1] != "rw-p" || fields[4] != "0" {
			return false
		}
		if address = to; address >= end {
			return true
		}
	}
	return false
}
