// Package channel carries frames between two peers, once and in order, over links that may fail.
//
// A [Conn] is one connection. It has a [Rail] for each of its links, and the first rail carries the
// messages. A [Set] is all the connections of a node, which the polling loop drives.
//
// Follow one message. [Conn.Enqueue] appends its frame to the first rail's outbox, and to the replay
// log if the links can be replaced. The sender offers the outbox to the link at once with [Conn.Push],
// or leaves that to the driver's next pass. What the link does not take stays in the outbox, and
// senders wait while that is long. On the other side the driver reads the link into the rail's inbox,
// and passes each whole message to the [Receiver]. Now and then it acknowledges what has arrived,
// and the sender shortens its log.
//
// Package failover decides what happens when a link or the peer fails, and this package carries that
// out. The frames that move large payloads are passed on to [Transfers].
package channel

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric/internal/failover"
	"github.com/pinion-ps/pinion/core/fabric/internal/handshake"
)

// A Receiver gets what a connection delivers. The driver calls it without the connection's lock.
type Receiver interface {
	// Message handles one message. The slices are valid until it returns. An error ends the connection.
	Message(grants, header, payload []byte) error

	// Routed says that the connection has its first links, or new ones. Unlike the others, it is called with the lock.
	Routed(provider string)

	// Down is the last call.
	Down(err error)
}

// Transfers is the layer that moves large payloads. The driver calls it with the connection's lock.
type Transfers interface {
	// Attach says that the connection has its first links, or new ones.
	Attach()

	// Frame handles a frame of this layer. For a streamed body, it gets only the size, and calls of Land follow.
	Frame(r *Rail, kind Kind, fields Fields, body []byte, size int) error

	// Land moves the next bytes of a streamed body, of which left remain, and returns how many.
	// They are those of buffered, or if that is nil, new ones from the link.
	Land(r *Rail, buffered []byte, left int) (int, error)

	// Advance writes to the rails what they can take, and reports the transfers that have ended.
	// The result idle is true if only a frame from the peer can lead to more work.
	Advance() (worked, idle bool)

	// Quiesce returns when no registration is under way on the links' devices, which are about to be closed.
	Quiesce()

	// Detach says that the links have been closed for a failover.
	Detach()

	// TakeMapped gives up what ends the holds on memory that the peer maps, which must outlast the link.
	TakeMapped() []func()

	// Drop fails all that is under way. The links have been closed for good.
	Drop()
}

// A Conn is one connection. Its lock also guards the layers above it.
// The caller of a method holds that lock, unless the method says otherwise.
type Conn struct {
	sync.Mutex
	Session *handshake.Session

	// The driver changes these with the lock, and so may read them without.
	Rails       []*Rail
	First       Rail
	Mapper      core.Mapper // the first rail's link, or nil
	Replaceable bool        // a failover can replace the links
	bootstrap   int         // the bootstrap connection's socket, or -1 if a link or a handshake has it

	set       *Set
	receiver  Receiver
	transfers Transfers
	busy      atomic.Bool // the driver should call work
	gone      chan struct{}

	machine   failover.Machine
	path      *handshake.Session // that of the latest bootstrap connection
	handshake *reconnection      // or nil
	redial    *redial            // or nil
	rejoin    *handshake.Rejoin  // that the driver has not taken yet

	retained     int    // see Retain
	afterRelease func() // what had to wait until retained is 0

	// These belong to the driver.
	heard  failover.RailSet // since the last tick
	hungUp bool             // the bootstrap connection has ended, and the link may have last frames
}

// Init prepares a connection, which then owns the route. It needs no lock, and [Set.Add] follows it.
func (c *Conn) Init(set *Set, s *handshake.Session, route handshake.Route, receiver Receiver, transfers Transfers) {
	c.Session, c.set, c.receiver, c.transfers, c.gone = s, set, receiver, transfers, make(chan struct{})
	c.machine = failover.New(failover.Config{Peer: s, Providers: s.Providers, Timeout: set.timeout, Dialed: s.Dialed()}, describe(route))
	c.path = s
	c.useRoute(route)
	if c.Replaceable {
		s.AllowRejoin(c.rejoined)
	}
}

// Up reports whether the links may be written.
func (c *Conn) Up() bool { return c.machine.State() == failover.Up }

// Err is why nothing more can be sent, or nil.
func (c *Conn) Err() error { return c.machine.Err() }

// Epoch counts the failovers that have begun.
func (c *Conn) Epoch() uint64 { return c.machine.Epoch() }

// PeerClosed reports whether the peer is known to touch no memory of ours any longer.
func (c *Conn) PeerClosed() bool { return c.machine.PeerClosed() }

// Delivered says that a piece of a transfer has ended.
func (c *Conn) Delivered() { c.machine.Delivered() }

// Gone is closed when the receiver's Down has returned. It needs no lock.
func (c *Conn) Gone() <-chan struct{} { return c.gone }

// Schedule has the driver attend to this connection in its next pass.
func (c *Conn) Schedule() {
	if !c.busy.Load() {
		c.busy.Store(true)
	}
	if loop := c.set.loop; !loop.Scheduled() {
		loop.Schedule()
	}
}

// Leave says goodbye after the messages already queued. The peer answers by closing the connection.
func (c *Conn) Leave() {
	if c.Err() == nil {
		c.machine.Leave()
		c.whenReleased(func() { c.First.queue(nil, Goodbye, nil) })
	}
}

// Retain keeps the peer's pool mapped until Release. Meanwhile the peer gets neither
// a goodbye nor the end of a socket, because either tells it that it may reuse its memory.
func (c *Conn) Retain() { c.retained++ }

// Release ends one Retain.
func (c *Conn) Release() {
	c.retained--
	if f := c.afterRelease; c.retained == 0 && f != nil {
		c.afterRelease = nil
		f()
	}
}

func (c *Conn) whenReleased(f func()) {
	if c.retained > 0 {
		c.afterRelease = f
	} else {
		f()
	}
}

// work is the driver's visit to a busy connection. It is called without the lock.
func (c *Conn) work() (worked, ended bool) {
	if c.hungUp && c.drain() {
		return true, false
	}
	c.Lock()
	if c.rejoin != nil {
		c.takeRejoin()
	}
	if !c.Up() {
		if c.machine.State() == failover.Down {
			c.Unlock()
			c.end()
			return true, true
		}
		worked = c.advanceFailover()
	}
	advanced, idle := c.transfers.Advance()
	switch {
	case !c.Up() && !c.waitsForPeer():
		worked = true
	case c.rejoin == nil && (idle || !c.Up()):
		c.busy.Store(false)
	}
	c.Unlock()
	return worked || advanced, false
}

// end closes the links, and fails all that waits on them. It is called without the lock.
func (c *Conn) end() {
	c.Lock()
	c.set.unwatchRails(c)
	rest := handshake.Route{Bootstrap: c.takeBootstrap()}
	mapper, holds := c.Mapper, c.transfers.TakeMapped()
	if mapper != nil {
		if len(holds) == 0 {
			rest.Links = []core.Link{c.First.Link}
		}
		c.First.Link = nil
	}
	c.Session.Forget()
	c.redial.abandon()
	c.logClose(errors.Join(c.closeLinks(), c.handshake.abandon(), c.dropRejoin()))
	c.whenReleased(func() {
		if len(holds) > 0 {
			c.logClose(mapper.Detach(func() {
				for _, release := range holds {
					release()
				}
			}))
		}
		c.logClose(rest.Close())
	})
	// Only now is a device sure to have stopped, so only now may memory be reused.
	c.resetRails()
	c.machine.Log = failover.Replay{}
	c.First.outbox.wake()
	c.transfers.Drop()
	cause := c.Err()
	c.Unlock()

	c.receiver.Down(cause)
	close(c.gone)
}

func (c *Conn) logClose(err error) {
	if err != nil {
		c.set.logger.Warn("closing a link failed", "peer", c.Session.String(), "error", err)
	}
}
