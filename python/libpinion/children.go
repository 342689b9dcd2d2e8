package main

// #include "children.h"
import "C"

import (
	"sync"
	"sync/atomic"
	"time"
	"unsafe"
)

// childPause is how often the buffers that wait for forked children are looked at. An allocation also does that.
const childPause = 100 * time.Millisecond

func forks() uint64 { return atomic.LoadUint64((*uint64)(unsafe.Pointer(&C.fork_count))) }

// inherited has the buffers that the caller has freed and that a forked child may still use, by the counts of forks between which they lived.
type inherited struct {
	mu      sync.Mutex
	buffers map[[2]uint64][]buffer
	timer   *time.Timer
}

var leftToChildren inherited

// free frees a buffer of the host, now or when the children that share it have gone.
func (i *inherited) free(b buffer) error {
	life := [2]uint64{b.forks, forks()}
	if life[0] == life[1] {
		return b.owner.Free()
	}
	i.mu.Lock()
	if i.buffers == nil {
		i.buffers, i.timer = map[[2]uint64][]buffer{}, time.AfterFunc(childPause, i.sweep)
	}
	i.buffers[life] = append(i.buffers[life], b)
	i.mu.Unlock()
	i.sweep()
	return nil
}

func (i *inherited) sweep() {
	i.mu.Lock()
	defer i.mu.Unlock()
	for life, buffers := range i.buffers {
		if C.children_live(C.uint64_t(life[0]), C.uint64_t(life[1])) != 0 {
			i.timer.Reset(childPause)
			continue
		}
		for _, b := range buffers {
			_ = b.owner.Free() // The table gave it out once.
		}
		delete(i.buffers, life)
	}
}
