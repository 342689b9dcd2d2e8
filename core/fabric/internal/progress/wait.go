package progress

import (
	"context"
	"runtime"
	"sync/atomic"
	"time"
)

const (
	// eventsEvery is how often a spinning driver asks epoll when no tensor depends on
	// it. The call takes about as long as a message takes to cross a ring.
	eventsEvery = 50 * time.Microsecond

	// yieldAfter is how long a driver spins before it starts to offer its core to
	// other processes. It covers a round trip over any provider on one host.
	yieldAfter = 20 * time.Microsecond

	// A yield that ran another process uses up only yieldCost of the spin time, because that process
	// may be the server that sums for this one, and sleeping would cost more than it saves. A yield of
	// longYield or more counts in full: behind a process that never yields, a sleeper gets the core sooner.
	yieldCost = time.Microsecond

	// busyTime is how long a driver works before it offers its core. The kernel may have put a peer
	// that the driver woke on the same core, where it would wait for the scheduler's next tick.
	busyTime = 200 * time.Microsecond

	// standbyTime is how long the links may go unread after a waiter has left. Waking
	// the background goroutine at once would add microseconds to every wait.
	standbyTime = time.Millisecond

	// handOver is how long a waiter gives the background goroutine to step aside.
	handOver = 20 * time.Microsecond

	// slowCallerAfter is the delay from which waking the background goroutine costs less than waiting for the caller.
	slowCallerAfter = 50 * time.Microsecond
)

var processStart = time.Now()

// Now is the time since the process started. It reads only the monotonic clock, which halves the cost of time.Now.
func Now() time.Duration { return time.Since(processStart) }

func (l *Loop) acquire() bool {
	owner := l.owner.Load()
	return owner&1 == 0 && l.owner.CompareAndSwap(owner, owner+1)
}

func (l *Loop) release() { l.owner.Add(1) }

// awaited counts the loops of this process that have a waiter.
var awaited atomic.Int32

// crowded reports whether the nodes of this process could spin on all of Go's threads. Go looks for a
// sleeper's reply only on a thread that has nothing to run, so a few nodes would keep the rest waiting for milliseconds.
func (l *Loop) crowded() bool { return awaited.Load() >= max(l.threads, 2) }

// A spinner paces one stretch of driving.
type spinner struct {
	idleSince time.Duration // zero while there is work
	busySince time.Duration // zero while there is none
}

// step makes one pass. It reports whether to go on spinning, and whether this was
// one of the occasional passes on which slower checks are due.
func (s *spinner) step(l *Loop) (spin, check bool) {
	worked := l.pass()
	if worked {
		s.idleSince = 0
	} else {
		s.busySince = 0
	}
	if !worked && l.crowded() {
		return false, true
	}
	// Reading the clock costs more than a pass over idle rings.
	if l.passes++; l.passes%32 != 0 && !l.contended && !l.heavy {
		return true, false
	}
	l.heavy = false
	t := Now()
	if t-l.lastEvents > eventsEvery {
		l.lastEvents, l.eventsDue = t, true
	}
	if t-l.lastAlarm > standbyTime/2 && !l.background.Load() {
		l.lastAlarm = t
		l.alarm.set(standbyTime)
	}
	if worked {
		if s.busySince == 0 {
			s.busySince = t
		} else if t-s.busySince > busyTime {
			s.busySince = t + l.offer(t)
		}
		return true, true
	}
	if s.idleSince == 0 {
		s.idleSince = t
	}
	idle := t - s.idleSince
	if idle > l.spinTime || idle > yieldAfter && t < l.pauseEnd {
		return false, true
	}
	if l.contended || idle > yieldAfter {
		// When processes outnumber cores, the peer that we wait for may need this one.
		away := l.offer(t)
		if l.contended = away > slowYield; l.contended && away < longYield {
			s.idleSince += away - yieldCost
		}
		if l.threads == 1 {
			runtime.Gosched()
		}
	}
	return true, true
}

// Prompt is for a caller that has queued work and will wait for it. If the last such caller
// was slow to call Wait, the background goroutine starts on the work at once.
func (l *Loop) Prompt() {
	t := Now()
	if since := l.prompted.Load(); since == 0 {
		l.prompted.Store(int64(t))
	} else if t-time.Duration(since) > slowCallerAfter {
		l.slowCaller.Store(true)
	}
	if l.slowCaller.Load() {
		l.Wake()
	}
}

// Wait returns when s has fired, and resets it. Meanwhile it drives the loop if it can.
func (l *Loop) Wait(ctx context.Context, s *Signal) error {
	if since := l.prompted.Load(); since != 0 {
		l.prompted.Store(0)
		l.slowCaller.Store(Now()-time.Duration(since) > slowCallerAfter)
	}
	if s.take() {
		return nil
	}
	counted := false // A wait that is over within a few passes is not counted, which spares it 10 ns.
	count := func() {
		if !counted && l.waiters.Add(1) == 1 {
			awaited.Add(1)
		}
		counted = true
	}
	defer func() {
		if counted && l.waiters.Add(-1) == 0 {
			awaited.Add(-1)
		}
	}()
	if l.acquire() || l.takeOver(s) {
		// This goroutine will consume the events that the background goroutine sleeps on.
		l.endSleep()
		var spinner spinner
		for s.state.Load() != signalFired {
			spin, check := spinner.step(l)
			if !spin || check && (ctx.Err() != nil || l.stopping.Load()) {
				break
			} else if check && spinner.idleSince != 0 {
				count()
			}
		}
		l.release()
	}
	if s.take() {
		if l.parked.Load() > 0 {
			l.Wake()
		}
		return nil
	}
	count()
	return l.park(ctx, s)
}

// takeOver asks the background goroutine, if it is the driver, to step aside.
func (l *Loop) takeOver(s *Signal) bool {
	if !l.background.Load() || !l.wanted.CompareAndSwap(false, true) {
		return false
	}
	defer l.wanted.Store(false)
	for start := Now(); Now()-start < handOver && s.state.Load() != signalFired; {
		if l.acquire() {
			return true
		}
	}
	return false
}

func (l *Loop) park(ctx context.Context, s *Signal) error {
	// Every return leaves the channel empty, with no Fire about to use it.
	wake := wakeChannels.Get().(chan struct{})
	defer wakeChannels.Put(wake)
	s.wake, s.loop = wake, l
	l.parked.Add(1)
	parked := s.state.CompareAndSwap(signalIdle, signalParked)
	// Pairs with the test of parked in Wait: one of the two sees the other.
	if l.owner.Load()&1 == 0 || l.background.Load() {
		l.Wake()
	}
	if !parked {
		l.parked.Add(-1)
		s.take()
		return nil
	}
	var err error
	select {
	case <-wake:
		s.take()
		return nil
	case <-ctx.Done():
		err = context.Cause(ctx)
	case <-l.stopped:
		err = ErrClosed
	}
	if s.state.CompareAndSwap(signalParked, signalIdle) {
		l.parked.Add(-1)
		return err
	}
	<-wake
	s.take()
	return nil
}

// endSleep wakes the background goroutine if it sleeps on the poller, but not if it stands by.
func (l *Loop) endSleep() {
	if l.asleep.Load() && l.asleep.CompareAndSwap(true, false) {
		l.Poller.interrupt()
	}
}

// Wake makes the background goroutine drive now.
func (l *Loop) Wake() {
	select {
	case l.kick <- struct{}{}:
	default:
	}
	l.endSleep()
}

// run is the background goroutine: the driver of last resort.
func (l *Loop) run() {
	defer close(l.stopped)
	for !l.stopping.Load() {
		if !l.acquire() || !l.serve() {
			l.standBy()
		}
	}
}

// serve drives until there is nothing to do, sleeps, and returns true. It returns
// false if it stepped aside for a waiter. Either way it gives up the loop.
func (l *Loop) serve() bool {
	l.background.Store(true)
	l.eventsDue = true
	waiters := l.parked.Load()
	// An idle first pass means that a waiter has already spun in vain.
	spinner := spinner{idleSince: -l.spinTime}
	for {
		// Whoever asked for a driver has one. A kick left over would end the next standby at
		// once, and take the loop from the waiter that this goroutine stepped aside for.
		select {
		case <-l.kick:
		default:
		}
		l.heavy = l.heavy || spinner.idleSince < 0
		spin, _ := spinner.step(l)
		if !spin && !l.arm() {
			break
		}
		if !spin {
			spinner.idleSince = 0
		}
		// A waiter that was just woken will soon be back, and needs this thread.
		left := l.parked.Load()
		if l.wanted.Load() || l.stopping.Load() || waiters > 0 && left == 0 {
			l.background.Store(false)
			l.release()
			return false
		}
		waiters = left
	}
	l.Poller.prepare()
	l.asleep.Store(true)
	l.background.Store(false)
	l.release()
	// Pairs with Schedule: either it sees asleep, or this sees attention.
	if !l.attention.Load() && !l.stopping.Load() {
		l.Poller.sleep()
	}
	l.asleep.Store(false)
	return true
}

// standBy returns when asked to, or when no waiter has driven for a whole standbyTime.
func (l *Loop) standBy() {
	for {
		owner := l.owner.Load()
		l.alarm.set(standbyTime)
		select {
		case <-l.kick:
			return
		case <-l.alarm.rings:
			if owner&1 == 0 && l.owner.Load() == owner {
				return
			}
		}
	}
}
