// Package progress has the polling loop of a node, and the goroutines that wait on it.
//
// One goroutine at a time owns the loop, and is called the driver. It makes passes. A pass reads
// every link, runs the functions that were posted, and writes every link. No pass ever blocks.
//
// Follow a goroutine that has sent a request, and calls [Loop.Wait] with the [Signal] that the
// reply will fire. It takes the loop and makes passes itself, so the reply is handled on its own
// thread and nobody has to be woken. It polls until the signal fires or the spin time is over. In
// the second case it gives up the loop and parks on a channel.
//
// The loop's background goroutine drives when no waiter does. It polls for the spin time as well,
// then arms the links and sleeps in epoll. When a waiter wants the loop, it steps aside and stands
// by on a timer, which the waiter keeps postponing for as long as it drives.
package progress

import (
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pinion-ps/pinion/core"
)

// ErrClosed is the error of whatever needs a node that has been closed.
var ErrClosed = core.Errorf(core.ErrClosed, "the node is closed")

// Links is what a loop makes progress on. Only the driver calls it.
type Links interface {
	// Pass reads every link, calls [Loop.RunTasks], and writes every link. It reports whether
	// any of that did anything. If eventsDue is true, it first handles [Poller.Ready].
	Pass(eventsDue bool) bool

	// Arm has every link signal its descriptor at its next event.
	Arm()

	// Tick is called once in each interval.
	Tick()
}

// A Loop makes progress on the links of one node.
type Loop struct {
	// Poller has the descriptors that end the loop's sleep. It is for the driver.
	Poller *Poller

	links    Links
	alarm    *alarm // ends the background goroutine's standby
	threads  int32  // GOMAXPROCS
	spinTime time.Duration

	owner      atomic.Uint64 // grows by one when the loop is taken or given up, so it is odd while someone drives
	background atomic.Bool   // the driver is the background goroutine
	wanted     atomic.Bool   // a waiter asks that goroutine to step aside
	asleep     atomic.Bool   // that goroutine sleeps on the poller
	processes  atomic.Int32  // see SetProcesses
	waiters    atomic.Int32
	parked     atomic.Int32 // waiters that need someone else to drive
	attention  atomic.Bool  // work was queued since the last pass began
	posted     atomic.Bool  // tasks is not empty, which spares most passes the mutex
	stopping   atomic.Bool
	prompted   atomic.Int64 // the time of a Prompt that no Wait has followed yet, or 0
	slowCaller atomic.Bool  // the last Wait came long after its Prompt
	kick       chan struct{}
	stopped    chan struct{}

	mu     sync.Mutex
	tasks  []func()
	ticker *time.Timer

	// The rest belongs to the driver.
	running    []func()
	passes     uint32
	heavy      bool // the last pass took long, so the clock is worth reading
	contended  bool // the last yield ran another process
	eventsDue  bool
	lastEvents time.Duration
	lastAlarm  time.Duration // when a waiter last postponed the alarm

	pause, pauseEnd time.Duration // of offers; see [Loop.offer]
	shared          int           // likewise
	stay, stayEnd   time.Duration // on a core
}

// Start starts the background goroutine, which runs until Stop.
func (l *Loop) Start(links Links, interval, spinTime time.Duration) (err error) {
	if l.Poller, err = newPoller(); err != nil {
		return err
	}
	if l.alarm, err = newAlarm(); err != nil {
		return errors.Join(err, l.Poller.close())
	}
	l.links, l.threads, l.spinTime = links, int32(runtime.GOMAXPROCS(0)), spinTime
	l.kick, l.stopped = make(chan struct{}, 1), make(chan struct{})
	// The next tick is scheduled only when this one has run. So the time during which
	// this process was stopped or busy does not count as its peers' silence.
	tick := func() {
		links.Tick()
		l.ticker.Reset(interval)
	}
	l.mu.Lock()
	l.ticker = time.AfterFunc(interval, func() { l.Post(tick) })
	l.mu.Unlock()
	go l.run()
	return nil
}

// Stop returns when nobody drives any longer. Parked waiters get [ErrClosed].
func (l *Loop) Stop() error {
	l.stopping.Store(true)
	l.Wake()
	<-l.stopped
	// The loop is never given up again, so that no late waiter touches the poller.
	for !l.acquire() {
		runtime.Gosched()
	}
	l.ticker.Stop()
	return errors.Join(l.alarm.close(), l.Poller.close())
}

// Post has the driver call f, after the functions that were posted before it. After Stop it does nothing.
func (l *Loop) Post(f func()) {
	if l.stopping.Load() {
		return
	}
	l.mu.Lock()
	l.tasks = append(l.tasks, f)
	l.posted.Store(true)
	l.mu.Unlock()
	if !l.Scheduled() {
		l.Schedule()
	}
}

// Schedule makes sure that another pass follows, at the latest when the standby time is over.
func (l *Loop) Schedule() {
	l.attention.Store(true)
	l.endSleep()
}

// Scheduled is true if Schedule would change nothing. It costs far less.
func (l *Loop) Scheduled() bool { return l.attention.Load() && !l.asleep.Load() }

// MarkHeavy is how the driver says that this pass has copied much, so that the loop looks at the clock after it.
func (l *Loop) MarkHeavy() { l.heavy = true }

func (l *Loop) pass() bool {
	eventsDue := l.eventsDue
	l.eventsDue = false
	return l.links.Pass(eventsDue)
}

// RunTasks is for [Links.Pass]. It calls the functions that were posted, and reports whether there were any.
func (l *Loop) RunTasks() bool { return l.attention.Load() && l.runTasks() }

func (l *Loop) runTasks() bool {
	l.attention.Store(false)
	if !l.posted.Load() {
		return false
	}
	l.mu.Lock()
	l.posted.Store(false)
	l.running, l.tasks = l.tasks, l.running[:0]
	l.mu.Unlock()
	for i, f := range l.running {
		l.running[i] = nil
		f()
	}
	l.heavy = true
	return true
}

// arm prepares every link for sleep, and reports whether work turned up meanwhile.
func (l *Loop) arm() bool {
	l.links.Arm()
	l.eventsDue = true
	return l.pass()
}
