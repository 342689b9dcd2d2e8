package progress

import (
	"math/rand/v2"
	"runtime"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// This file has how a driver shares its core with other processes.

const (
	// slowYield is the time above which a yield must have run another process.
	slowYield = 3 * time.Microsecond

	// Where the job's processes are few, a yield of longYield or more has gone to a stranger or to the caller's own computation,
	// which keep the core for a time slice at each offer. So offers then pause: for as long as that took, and four times as long
	// whenever it soon happens again. Among many processes a yield is long too, but sleeping costs them much more.
	longYield = time.Millisecond
	soonAgain = 20 * time.Millisecond
	maxPause  = 500 * time.Millisecond

	// The kernel wakes a process on its waker's core, and takes milliseconds to part two that keep yielding to each other.
	// So a driver leaves its core after about twice sharedTurns such yields in a row. It then stays for minStay, and four
	// times as long whenever it wants to leave again as soon as it may, because every core is then taken.
	sharedTurns = 3
	minStay     = time.Millisecond
)

// SetProcesses says how many of the job's processes, at most, run on this one's cores. Without it, they are taken to be many.
func (l *Loop) SetProcesses(n int) { l.processes.Store(int32(min(n, 1<<30))) }

// fewProcesses reports whether there are no more of them than cores, but for so many.
func (l *Loop) fewProcesses(extra int32) bool {
	n := l.processes.Load()
	return n > 0 && n <= l.threads+extra
}

// offer yields the core unless offers are paused, and returns how long that took.
func (l *Loop) offer(now time.Duration) time.Duration {
	if now < l.pauseEnd {
		return 0
	}
	_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
	away := Now() - now
	switch {
	case away <= slowYield:
		l.shared = 0
	case away >= longYield && l.fewProcesses(1):
		l.pauseOffers(now, away)
	case l.fewProcesses(0):
		// Chance keeps the two from leaving together.
		if l.shared += rand.IntN(2); l.shared >= sharedTurns && now >= l.stayEnd {
			l.shared = 0
			l.prolongStay(now)
			leaveCore()
		}
	}
	return away
}

func (l *Loop) pauseOffers(now, away time.Duration) {
	if l.pause *= 4; now-l.pauseEnd > soonAgain {
		l.pause = 0
	}
	l.pause = min(max(l.pause, away), maxPause)
	l.pauseEnd = now + away + l.pause
}

func (l *Loop) prolongStay(now time.Duration) {
	if now-l.stayEnd > l.stay {
		l.stay = 0
	}
	l.stay = min(max(4*l.stay, minStay), maxPause)
	l.stayEnd = now + l.stay
}

// leaveCore moves this thread to another of the cores that it may use, if it has one. It may use the same ones afterwards.
func leaveCore() {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var allowed unix.CPUSet
	if unix.SchedGetaffinity(0, &allowed) != nil {
		return
	}
	others := allowed
	if others.Clear(currentCore()); unix.SchedSetaffinity(0, &others) == nil {
		_ = unix.SchedSetaffinity(0, &allowed) // It holds the set that was just accepted.
	}
}

func currentCore() int {
	var core uint32
	_, _, _ = unix.RawSyscall(unix.SYS_GETCPU, uintptr(unsafe.Pointer(&core)), 0, 0)
	return int(core)
}
