// Package mesh connects the ranks of a job that has no server.
//
// Every rank listens, and keeps a control connection to rank 0, which carries no tensor and pins nothing. Over those
// the ranks learn each other's addresses, which ranks have gone, and which have come to a call. Two ranks get a
// connection for tensors when the first of them needs it. If both dial at once, that of the lower rank is kept.
package mesh

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/process"
)

// A Handler receives what happens in a mesh.
type Handler interface {
	// Message is called by the driver, as for a [fabric.Handler]. An error ends the connection.
	Message(from int, d *fabric.Delivery) error

	// Changed says that a rank has been connected, or has gone. Any goroutine may call it.
	Changed(rank int)
}

// A Mesh is one rank's side. Its methods are safe for concurrent use.
type Mesh struct {
	*process.Process
	Self, Size int

	// Cards has one for each rank, once the job has started.
	Cards []Card

	handler Handler
	links   []link
	anyLost atomic.Bool

	mu      sync.Mutex
	control control
}

// A link is the connection for tensors to one rank. It implements [fabric.Handler].
type link struct {
	mesh *Mesh
	rank int
	peer atomic.Pointer[fabric.Peer]
	gone atomic.Pointer[error]

	state linkState // guarded by the mesh's mutex
}

type linkState uint8

const (
	unused linkState = iota
	dialled
	accepted
)

// New returns a rank's mesh, which has not joined yet.
func New(p *process.Process, rank, size int, handler Handler) *Mesh {
	m := &Mesh{Process: p, Self: rank, Size: size, Cards: make([]Card, size), handler: handler, links: make([]link, size)}
	m.control = control{peers: make([]*fabric.Peer, size), started: make(chan struct{}), waits: map[uint64]*wait{}}
	for rank := range m.links {
		m.links[rank].mesh, m.links[rank].rank = m, rank
	}
	return m
}

func name(rank int) string { return fmt.Sprint("rank ", rank) }

// Peer returns the connection to a rank, or nil if there has been none.
func (m *Mesh) Peer(rank int) *fabric.Peer { return m.links[rank].peer.Load() }

// Gone says why nothing more will come from a rank, or is nil.
func (m *Mesh) Gone(rank int) error {
	if err := m.links[rank].gone.Load(); err != nil {
		return *err
	}
	return nil
}

// Lost returns the error of one of these ranks that has gone without a goodbye, or nil.
func (m *Mesh) Lost(ranks []int) error {
	for i := 0; i < len(ranks) && m.anyLost.Load(); i++ {
		if err := m.Gone(ranks[i]); errors.Is(err, core.ErrPeerLost) {
			return err
		}
	}
	return nil
}

// Connect starts to connect to a rank, unless that has been done. The handler learns the outcome.
func (m *Mesh) Connect(rank int) {
	l := &m.links[rank]
	if l.peer.Load() != nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if l.state == unused && l.gone.Load() == nil {
		l.state = dialled
		m.Spawn(l.dial)
	}
}

// An intro is what a caller says of itself.
type intro struct{ Rank, Size int }

func (m *Mesh) intro() []byte {
	text, _ := json.Marshal(intro{m.Self, m.Size}) // Its types cannot fail.
	return text
}

const reachRemedy = "let the ranks reach each other on any TCP port, or name the network that they share with --interface"

func (l *link) dial() {
	m, card := l.mesh, &l.mesh.Cards[l.rank]
	addrs := card.addrsFrom(m.Cards[m.Self].Host)
	peer, err := m.Node.Dial(m.Life, addrs[0], fabric.DialOptions{
		Handler: l, Name: name(l.rank), Info: m.intro(), Others: addrs[1:], Identity: card.Identity, Remedy: reachRemedy,
	})
	switch {
	case err == nil:
		// The listener learns of its side of a connection from the first message.
		_ = peer.Send(m.Life, fabric.Message{}) // Down reports a failure.
		l.connected(peer)
	case errors.Is(err, fabric.ErrCrossed):
		l.expect()
	default:
		// If the rank has left, rank 0 is about to say so, which explains more than a closed port.
		time.AfterFunc(noticeTime, func() { l.lose(core.Errorf(core.ErrPeerLost, "%w", err)) })
	}
}

// noticeTime is how long word from rank 0 may take.
const noticeTime = 100 * time.Millisecond

// expect gives up on a rank whose own connection does not arrive. A failed handshake tells only the side that dialled.
func (l *link) expect() {
	m := l.mesh
	limit := max(m.PeerTimeout, fabric.DefaultPeerTimeout) * 2
	m.Spawn(func() {
		select {
		case <-m.Life.Done():
		case <-time.After(limit):
			l.lose(core.Errorf(core.ErrPeerLost, "%s began to connect, and has not done so in %v", name(l.rank), limit).Fix("see its log for the cause"))
		}
	})
}

func (m *Mesh) accept(c fabric.Caller) (fabric.Welcome, error) {
	var theirs intro
	switch err := json.Unmarshal(c.Info, &theirs); {
	case err != nil || theirs.Size == 0:
		return fabric.Welcome{}, errors.New("it is a rank of a group for collectives, and neither a scheduler nor a server")
	case theirs.Size != m.Size:
		return fabric.Welcome{}, fmt.Errorf("rank %d was told of %d ranks, and rank %d of %d", theirs.Rank, theirs.Size, m.Self, m.Size)
	case theirs.Rank < 0 || theirs.Rank >= m.Size || theirs.Rank == m.Self || c.Control && m.Self != 0:
		return fabric.Welcome{}, fmt.Errorf("it is rank %d of %d, which rank %d cannot join", m.Self, m.Size, theirs.Rank)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	welcome, l := fabric.Welcome{Name: name(theirs.Rank)}, &m.links[theirs.Rank]
	switch {
	case c.Control && m.control.peers[theirs.Rank] != nil:
		return welcome, fmt.Errorf("another process has joined as rank %d", theirs.Rank)
	case c.Control:
		welcome.Handler = controlLink{m, theirs.Rank}
	case l.state == dialled && m.Self < theirs.Rank:
		return welcome, fabric.ErrCrossed
	default:
		l.state, welcome.Handler = accepted, l
		l.expect()
	}
	return welcome, nil
}

func (l *link) connected(peer *fabric.Peer) {
	if first := l.peer.CompareAndSwap(nil, peer); first {
		l.mesh.handler.Changed(l.rank)
	}
}

// Message implements [fabric.Handler].
func (l *link) Message(peer *fabric.Peer, d *fabric.Delivery) {
	if l.peer.Load() == nil {
		l.connected(peer)
	}
	if len(d.Header) == 0 && len(d.Windows) == 0 {
		return
	}
	if err := l.mesh.handler.Message(l.rank, d); err != nil {
		peer.Abort(err)
	}
}

// Down implements [fabric.Handler].
func (l *link) Down(_ *fabric.Peer, err error) {
	if first := l.gone.CompareAndSwap(nil, &err); !first {
		return
	}
	if errors.Is(err, core.ErrPeerLost) {
		l.mesh.anyLost.Store(true)
	}
	l.mesh.handler.Changed(l.rank)
}

// lose is for a rank that is not connected. A connection has its last messages to deliver first, and then finds out by itself.
func (l *link) lose(err error) {
	if l.peer.Load() == nil {
		l.Down(nil, err)
	}
}

// Providers names those in use, and gives the most rails to one rank.
func (m *Mesh) Providers() (names []string, rails int) {
	for rank := range m.links {
		if peer := m.Peer(rank); peer != nil {
			names, rails = append(names, peer.Provider()), max(rails, peer.Rails())
		}
	}
	slices.Sort(names)
	return slices.Compact(names), rails
}
