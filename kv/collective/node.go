package collective

import (
	"slices"
	"sync"
	"time"

	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/collective/internal/mesh"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/pipeline"
	"github.com/pinion-ps/pinion/kv/internal/process"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A node is what the groups of one rank share. It sorts the messages that arrive, and implements [mesh.Handler].
type node struct {
	mesh        *mesh.Mesh
	joinTimeout time.Duration

	// These belong to the driver.
	pipeline *pipeline.Pipeline
	terms    [][]byte // of one sum
	fromGPU  []byte   // this rank's term, if that lies on a GPU

	mu       sync.Mutex
	groups   map[uint64]*Group
	sends    map[uint64]*call // that wait for their receipt
	lastSend uint64
	calls    container.Queue[call] // that have not finished
	spare    container.FreeList[call]
	messages container.FreeList[message]
	ticker   process.Alarm
	ticking  bool
	closed   bool
	drained  sync.Cond // after that, whenever a call has finished
}

// group makes one that is not known yet.
func (n *node) group(id uint64) *Group {
	g := n.groups[id]
	if g == nil {
		g = &Group{node: n, id: id, peers: map[int]*peer{}, subgroups: map[uint64]uint64{}, brokenFrom: never}
		n.groups[id] = g
	}
	return g
}

// post sends a message that nobody waits on, if there is a connection to the rank.
func (n *node) post(rank int, h header, payload []byte) {
	if peer := n.mesh.Peer(rank); peer != nil {
		_ = peer.Post(fabric.Message{Header: h.encode(new([headerSize]byte)), Payload: payload}) // The mesh reports a failure.
		peer.Push()
	}
}

// Message implements [mesh.Handler].
func (n *node) Message(from int, d *fabric.Delivery) error {
	var h header
	if err := h.parse(d); err != nil {
		return err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	g, m := n.group(h.group), n.messages.Get()
	m.header, m.from, m.payload = h, from, append(m.payload[:0], d.Payload...)
	copy(m.windows[:], d.Windows)
	switch p := g.peer(from); {
	case h.what >= offer:
		g.deliver(m)
	case h.what == abort || h.what == leave:
		cause := wire.ParseCause(m.payload)
		n.recycle(m)
		g.breakFrom(h.number, cause, cause)
		if h.what == leave {
			p.left = errLeft(from)
			n.wakeAll()
		}
	case !g.wants(h.number):
		if h.number >= g.brokenFrom {
			g.tell(from)
		}
		n.recycle(m)
	default:
		queue := &p.votes
		if h.what == loan {
			queue = &p.loans
		}
		queue.Push(&m.node, m)
		if c := g.line.First(); c != nil {
			c.signal.Fire()
		}
	}
	return nil
}

// Changed implements [mesh.Handler].
func (n *node) Changed(rank int) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, g := range n.groups {
		if g.broken != nil && slices.Contains(g.members, rank) {
			g.tell(rank)
		}
	}
	n.wakeAll()
}

func (n *node) wakeAll() {
	for c := range n.calls.All() {
		c.wake()
	}
}

// recycle takes a message off its queue, and releases its windows.
func (n *node) recycle(m *message) {
	m.node.Remove()
	m.release()
	m.windows = [2]fabric.Window{}
	n.messages.Put(m)
}
