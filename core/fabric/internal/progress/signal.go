package progress

import (
	"sync"
	"sync/atomic"
)

// A Signal wakes the goroutine that waits for it in [Loop.Wait]. Several fires
// before a wait count as one, so waiters test their own condition in a loop.
// The zero Signal is ready to use.
type Signal struct {
	state atomic.Uint32
	wake  chan struct{}
	loop  *Loop // whose count of parked waiters includes this one
}

// wakeChannels are borrowed for one sleep, so that a signal's first sleep allocates nothing.
var wakeChannels = sync.Pool{New: func() any { return make(chan struct{}, 1) }}

const (
	signalIdle = iota
	signalParked
	signalFired
)

// Fire never blocks, and may be called from any goroutine.
func (s *Signal) Fire() {
	if s.state.Swap(signalFired) == signalParked {
		s.loop.parked.Add(-1)
		s.wake <- struct{}{}
	}
}

// take resets the signal if it has fired.
func (s *Signal) take() bool {
	if s.state.Load() != signalFired {
		return false
	}
	s.state.Store(signalIdle)
	return true
}
