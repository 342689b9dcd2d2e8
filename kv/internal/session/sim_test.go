package session

import (
	"fmt"
	"testing"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/sim"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// The simulated client starts writes of several parts, and cancels some. Meanwhile its connections break, either process
// is paused, and the server forgets lost clients or is replaced by a process that has all its data and none of its sessions.
const (
	faultTime = 3 * time.Second
	grace     = time.Second
	maxDelay  = 30 * time.Millisecond
)

type write struct {
	name    int
	id      uint32
	seq     uint64
	applied []int // how often each part was
	open    bool
}

type pair struct {
	*sim.World
	client  *sim.Process
	session Client[write]
	conn    *simConn // on which the session is open
	server  *simServer
	servers int
	writes  []*write
}

type simServer struct {
	*sim.Process
	table *Table[simConn]
	conns []*simConn
}

type simConn struct {
	server   *simServer
	up, down *sim.Pipe
	broken   bool

	// These are the server's.
	session *Session[simConn]
	tasks   map[uint32]*write
	ended   bool
}

func (p *pair) now() time.Time { return time.Unix(0, 0).Add(p.Now()) }

func (p *pair) startServer() {
	p.servers++
	name := fmt.Sprint("server#", p.servers)
	p.server = &simServer{Process: p.NewProcess(name), table: NewTable[simConn](name, 2*grace)}
}

// The client's side.

func (p *pair) start() {
	w := &write{name: len(p.writes), applied: make([]int, 1+p.IntN(4))}
	p.writes = append(p.writes, w)
	var err error
	if w.id, w.seq, err = p.session.Begin(w, wire.Push, 1); err == nil {
		w.open = true
		p.send(w)
	}
}

func (p *pair) send(w *write) {
	if c := p.conn; c != nil {
		p.Logf("the client sends write %d with ID %d", w.name, w.id)
		p.session.Sent(w.id)
		c.up.Send(func() { p.serve(c, w) })
	}
}

func (p *pair) cancel(writes []*write) {
	for _, w := range writes {
		if !w.open {
			continue
		}
		p.Logf("the client gives up write %d", w.name)
		w.open = false
		if c := p.conn; p.session.Cancel(w.id) {
			c.up.Send(func() { p.answer(c, w.id, false) })
		}
	}
}

func (p *pair) answered(id uint32, done bool) {
	w, ok := p.session.Answered(id)
	p.Require(ok, "no reply with ID %d was due", id)
	if w == nil {
		return
	}
	w.open = false
	for part, times := range w.applied {
		p.Require(done && times == 1, "write %d was answered, and its part %d was applied %d times", w.name, part, times)
	}
}

func (p *pair) dial() {
	p.client.After(p.Between(0, 10*maxDelay), func() {
		s := p.server
		if !s.Alive() {
			p.cancel(p.session.DialFailed())
			p.dial()
			return
		}
		c := &simConn{server: s, up: sim.NewPipe(s.Process, maxDelay), down: sim.NewPipe(p.client, maxDelay), tasks: map[uint32]*write{}}
		s.conns = append(s.conns, c)
		c.up.Send(func() { p.open(c) })
	})
}

func (p *pair) opened(c *simConn, o wire.Opened) {
	p.Logf("the client has session %s", o.Session)
	p.cancel(p.session.Opened(o))
	p.conn = c
	for _, w := range p.session.Pending() {
		p.send(w)
	}
}

func (p *pair) disconnected(c *simConn, why error) {
	if p.conn == c {
		p.conn = nil
		p.cancel(p.session.Disconnected(p.now(), why))
		if due := p.session.Deadline(); !due.IsZero() {
			p.client.After(due.Sub(p.now()), func() { p.cancel(p.session.Tick(p.now())) })
		}
	}
	p.dial()
}

// The server's side.

func (p *pair) open(c *simConn) {
	var replaced *simConn
	if c.session, replaced = c.server.table.Open("client", c); replaced != nil {
		p.end(replaced)
	}
	o := wire.Opened{Session: c.session.Name, Durable: true}
	c.down.Send(func() { p.opened(c, o) })
}

// serve applies the parts in a random order, unless the write is cancelled or its connection ends.
func (p *pair) serve(c *simConn, w *write) {
	if c.ended {
		return
	}
	p.Require(c.tasks[w.id] == nil, "ID %d is in use", w.id)
	receipt, left := c.session.Receipt(w.id, w.seq), len(w.applied)
	c.tasks[w.id] = w
	for part := range w.applied {
		c.server.After(p.Between(0, 3*maxDelay), func() {
			if c.tasks[w.id] != w {
				return
			}
			if !receipt.Has(int64(part)) {
				p.Logf("%s applies part %d of write %d", c.server.Name, part, w.name)
				receipt.Add(int64(part))
				w.applied[part]++
				p.Require(w.applied[part] == 1, "part %d of write %d was applied twice", part, w.name)
			}
			left--
			if left == 0 {
				p.answer(c, w.id, true)
			}
		})
	}
}

func (p *pair) answer(c *simConn, id uint32, done bool) {
	if c.tasks[id] != nil {
		delete(c.tasks, id)
		c.down.Send(func() { p.answered(id, done) })
	}
}

func (p *pair) end(c *simConn) {
	if table := c.server.table; !c.ended && c.session != nil {
		table.Disconnected(p.now(), c.session, c, core.ErrPeerLost)
		c.server.After(2*grace, func() { table.Tick(p.now()) })
	}
	c.ended = true
	clear(c.tasks)
}

// Faults.

func (p *pair) cut(c *simConn) {
	if !c.broken {
		p.Logf("the connection breaks")
		c.broken = true
		c.down.Cut()
		c.up.Cut()
		c.server.After(p.Between(0, 20*maxDelay), func() { p.end(c) })
		p.client.After(p.Between(0, 5*maxDelay), func() { p.disconnected(c, core.ErrPeerLost) })
	}
}

func (p *pair) fault() {
	s := p.server
	if !s.Alive() || len(s.conns) == 0 {
		return
	}
	switch c := s.conns[len(s.conns)-1]; p.IntN(8) {
	case 0:
		p.client.Pause(p.Between(0, 3*grace))
	case 1:
		s.Pause(p.Between(0, grace))
	case 2:
		s.After(0, func() { s.table.ForgetDetached(p.now(), 0) })
	case 3:
		s.Crash()
		if len(c.tasks) == 0 && !c.ended && !c.broken { // It has answered all that it applied, so it may say goodbye.
			c.broken = true
			c.down.Send(func() { p.disconnected(c, core.ErrPeerLeft) })
		}
		p.cut(c)
		p.After(p.Between(0, grace), p.startServer)
	default:
		p.cut(c)
	}
}

func TestSimulatedSessions(t *testing.T) {
	t.Parallel()
	sim.Run(t, 5000, func(w *sim.World) {
		p := &pair{World: w, client: w.NewProcess("the client"), session: Client[write]{Grace: grace}}
		p.startServer()
		p.dial()
		for range 20 {
			p.client.After(w.Between(0, faultTime), p.start)
		}
		for range 3 {
			p.client.After(w.Between(0, faultTime), func() { p.cancel(p.writes[max(len(p.writes)-1, 0):]) })
		}
		for range w.IntN(24) {
			w.After(w.Between(0, faultTime), p.fault)
		}
		w.Advance(faultTime + 10*grace)
		p.start()
		w.Advance(grace)

		last := p.writes[len(p.writes)-1]
		w.Require(p.session.State == Up && last.applied[0] == 1, "the session does not work at the end: %v", p.session.Cause)
		w.Require(len(p.session.Pending()) == 0 && p.session.Inline == 0, "requests are left at the end")
	})
}

func TestTheSimulatorFindsAPlantedBug(t *testing.T) {
	t.Parallel()
	// Any session of the same client then passes for its old one, although the server has forgotten the receipts.
	sim.Plant(t, "TestSimulatedSessions", "server.go", `fmt.Sprint(t.server, "/", t.made)`, `fmt.Sprint(t.server, "/", client)`)
}
