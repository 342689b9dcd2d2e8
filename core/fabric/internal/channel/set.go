package channel

import (
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core/fabric/internal/progress"
)

// A Set is the connections of one node. It implements [progress.Links].
type Set struct {
	// Failovers counts those that have ended with new links.
	Failovers atomic.Int64

	loop    *progress.Loop
	logger  *slog.Logger
	timeout time.Duration

	// The rest belongs to the driver.
	conns   []*Conn
	rails   []*Rail
	watches map[int]*watch
	queues  []*watch // those of polled links
	sockets int      // rails that carry tensors and are not polled
}

// manyQueues take longer to poll than the clock takes to read.
const manyQueues = 8

// A watch is one descriptor in the poller.
type watch struct {
	rails     []*Rail // polled links may share a descriptor
	bootstrap *Conn   // set if it is the socket of a bootstrap connection
}

// NewSet returns an empty set, which the caller gives to the loop.
func NewSet(loop *progress.Loop, logger *slog.Logger, peerTimeout time.Duration) *Set {
	return &Set{loop: loop, logger: logger, timeout: peerTimeout, watches: map[int]*watch{}}
}

// Add hands a connection to the driver. Any goroutine may call it.
func (s *Set) Add(c *Conn) {
	s.loop.Post(func() {
		c.Lock()
		defer c.Unlock()
		s.conns = append(s.conns, c)
		s.watch(c)
	})
	s.loop.Wake()
}

// Pass implements [progress.Links]. Each rail moves a bounded amount, so none starves the rest.
func (s *Set) Pass(eventsDue bool) bool {
	// With one socket, reading it costs no more than asking epoll about it.
	worked := (eventsDue || s.sockets > 1) && s.events()
	for _, q := range s.queues {
		q.rails[0].polled.Poll()
	}
	for _, r := range s.rails {
		if r.polled != nil || r.readable || s.sockets == 1 && !r.conn.Session.Control {
			worked = r.receive() || worked
		}
	}
	if len(s.queues) > manyQueues {
		s.loop.MarkHeavy()
	}
	worked = s.loop.RunTasks() || worked
	for i := 0; i < len(s.conns); i++ {
		if c := s.conns[i]; c.busy.Load() {
			advanced, ended := c.work()
			worked = worked || advanced
			if ended {
				s.conns = slices.Delete(s.conns, i, i+1)
				i--
			}
		}
	}
	for _, q := range s.queues {
		if remote := q.rails[0].Remote; remote != nil {
			remote.Post()
		}
	}
	return worked
}

func (s *Set) events() bool {
	events := s.loop.Poller.Ready()
	for _, e := range events {
		switch w := s.watches[int(e.Fd)]; {
		case w == nil:
		case w.bootstrap != nil:
			w.bootstrap.readBootstrap()
		case w.rails[0].polled != nil:
			w.rails[0].polled.Ack()
		default:
			w.rails[0].readable = true
		}
	}
	return len(events) > 0
}

// Arm implements [progress.Links].
func (s *Set) Arm() {
	for _, q := range s.queues {
		q.rails[0].polled.Arm()
	}
}

// Tick implements [progress.Links].
func (s *Set) Tick() {
	for _, c := range s.conns {
		c.tick()
	}
}

func (s *Set) add(c *Conn, fd int, events uint32) *watch {
	if s.watches[fd] == nil {
		s.watches[fd] = &watch{}
		if err := s.loop.Poller.Add(fd, events); err != nil {
			c.Abort(err)
		}
	}
	return s.watches[fd]
}

func (s *Set) watchBootstrap(c *Conn) {
	if c.bootstrap >= 0 {
		s.add(c, c.bootstrap, unix.EPOLLIN).bootstrap = c
	}
}

// watch starts reading a connection's links, and its bootstrap connection if it has one.
func (s *Set) watch(c *Conn) {
	s.watchBootstrap(c)
	s.rails = append(s.rails, c.Rails...)
	for _, r := range c.Rails {
		events := uint32(unix.EPOLLIN)
		if r.polled == nil {
			events |= unix.EPOLLOUT
			r.readable = true
			if !c.Session.Control {
				s.sockets++
			}
		}
		w := s.add(c, r.Link.Fd(), events)
		if len(w.rails) == 0 && r.polled != nil {
			s.queues = append(s.queues, w)
		}
		w.rails = append(w.rails, r)
	}
}

// unwatchRails does nothing if the links have been closed.
func (s *Set) unwatchRails(c *Conn) {
	if c.First.Link == nil {
		return
	}
	s.rails = slices.DeleteFunc(s.rails, c.owns)
	for _, r := range c.Rails {
		if r.polled == nil && !c.Session.Control {
			s.sockets--
		}
		s.unwatch(c, r.Link.Fd())
	}
}

// unwatch removes a descriptor from the poller, unless another connection's links share it.
func (s *Set) unwatch(c *Conn, fd int) {
	w := s.watches[fd]
	if w == nil {
		return
	}
	w.rails = slices.DeleteFunc(w.rails, c.owns)
	if len(w.rails) == 0 {
		s.loop.Poller.Remove(fd)
		delete(s.watches, fd)
		s.queues = slices.DeleteFunc(s.queues, func(q *watch) bool { return q == w })
	}
}

func (c *Conn) owns(r *Rail) bool { return r.conn == c }
