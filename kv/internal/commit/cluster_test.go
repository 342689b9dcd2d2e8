package commit

import (
	"fmt"
	"time"

	"github.com/pinion-ps/pinion/core/sim"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

const (
	keep     = time.Second            // how long a server keeps the session of a client that it has lost
	grace    = 2 * time.Second        // how long a client waits for a server to come back
	patience = 200 * time.Millisecond // how long a pause lasts without its cut
	retry    = 100 * time.Millisecond // how long a process waits before it dials or asks again
)

// A cluster is the model that the simulation and the scripts share. Its servers and clients
// run the real state machines over a small store, a log and a network.
type cluster struct {
	*sim.World
	servers []*server // the latest process of each rank
	clients []*client // all that have ever been started
	calls   []*call   // all that have ever been made

	// A message takes the latency and up to the jitter. A script has no jitter, and the simulation has no latency.
	latency, jitter time.Duration

	faulty  bool                      // small mishaps occur, such as long delays and refusals for lack of room
	expose  func(n *conn, weight int) // gives a fault its chance to strike a connection, or one of its ends
	reached map[string]int
	last    int64 // the last number that was given out
}

func newCluster(w *sim.World, servers int, reached map[string]int) *cluster {
	c := &cluster{World: w, servers: make([]*server, servers), expose: func(*conn, int) {}, reached: reached}
	for rank := range servers {
		c.startServer(rank, &disk{})
	}
	return c
}

func (c *cluster) now() time.Time { return time.Unix(0, 0).Add(c.Now()) }

// next returns a number above all earlier ones. These name sessions, and order the events of the history.
func (c *cluster) next() int64 {
	c.last++
	return c.last
}

func (c *cluster) moment() time.Duration { return c.Between(0, c.jitter) }

// mishap is true once in n times, for as long as there are faults.
func (c *cluster) mishap(n int) bool { return c.faulty && c.IntN(n) == 0 }

// lag is mostly a moment, and sometimes long enough for sessions to expire.
func (c *cluster) lag() time.Duration {
	if c.mishap(4) {
		return c.Between(0, 3*keep)
	}
	return c.latency + 4*c.moment()
}

// A conn joins a client to one run of a server.
type conn struct {
	client   *client
	server   *server
	up, down *sim.Pipe
	stalled  time.Duration // what is sent before then is held back
	broken   bool
}

// A message is its words, which are put together only if there is a trace.
type message []any

func (m message) String() (text string) {
	for _, word := range m {
		switch word := word.(type) {
		case nil:
		case wire.TxID:
			text += fmt.Sprintf(" c%d/%d", word.Client, word.Seq)
		case wire.Stamp:
			if word != 0 {
				text += fmt.Sprint(" stamp ", uint64(word))
			}
		case error:
			text += fmt.Sprintf(" %q", word)
		default:
			text += fmt.Sprint(" ", word)
		}
	}
	return text
}

func (n *conn) toServer(m message, deliver func()) {
	s := n.server
	s.Logf("%s -> %s:%v", n.client.Name, s.Name, m)
	n.send(n.up, func() {
		if s.conns[n.client.id] == n {
			s.step(deliver)
		}
	})
}

func (n *conn) toClient(m message, deliver func()) {
	if s := n.server; s.conns[n.client.id] == n {
		s.Logf("%s <- %s:%v", n.client.Name, s.Name, m)
		n.send(n.down, deliver)
	}
}

func (n *conn) send(p *sim.Pipe, deliver func()) {
	c := n.server.cluster
	if c.mishap(60) {
		n.stalled = max(n.stalled, c.Now()+30*c.moment())
	}
	c.After(max(c.latency, n.stalled-c.Now()), func() {
		p.Send(func() {
			deliver()
			c.expose(n, 1)
		})
	})
}

// cut breaks a connection. Each direction may still deliver for a moment, and each end notices in its own time.
func (n *conn) cut() {
	if n.broken {
		return
	}
	n.broken = true
	c := n.server.cluster
	c.After(c.moment(), func() {
		n.up.Cut()
		n.server.after(c.lag(), func() { n.server.disconnected(n, false) })
	})
	c.After(c.moment(), func() {
		n.down.Cut()
		n.client.After(c.lag(), func() { n.client.disconnected(n) })
	})
}
