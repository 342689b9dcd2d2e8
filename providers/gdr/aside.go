//go:build cgo

package gdr

import "time"

// Allocating, freeing, locking host memory and closing a peer's handle may wait for every kernel that is running. One of those may
// be waiting for a flag that only the end of this transfer sets. So such a call runs aside, and the transfer goes on without it if it is slow.

// asideTime is far more than any of them takes on an idle GPU.
const asideTime = 100 * time.Millisecond

// aside starts a call, and reports whether it has ended in time. It does not wait while an earlier one is late.
func (g *gpu) aside(call func()) (done <-chan struct{}, inTime bool) {
	ended := make(chan struct{})
	go func() {
		call()
		close(ended)
	}()
	if g.late.Load() == 0 {
		select {
		case <-ended:
			return ended, true
		case <-time.After(asideTime):
		}
	}
	g.late.Add(1)
	go func() {
		<-ended
		g.late.Add(-1)
	}()
	return ended, false
}
