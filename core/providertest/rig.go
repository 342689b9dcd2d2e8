package providertest

import (
	"bytes"
	"context"
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/core/internal/testmem"
)

// pinBudget lets two nodes fit the usual memlock limit of 8 MiB.
const pinBudget = 3 << 20

// A rig is the peers of one check.
type rig struct {
	report
	options
	ctx         context.Context
	provider    core.Provider
	guard       *guard // the provider, as the peers are given it
	peerTimeout time.Duration
	hosts       []*host
	cleanups    []func()
}

// later has f called when the check is over, before those given earlier.
func (r *rig) later(f func()) { r.cleanups = append(r.cleanups, f) }

// allocator returns one that must have nothing held or pinned when the check is over.
func (r *rig) allocator() *testmem.Allocator {
	memory, err := testmem.New(pinBudget)
	require.NoError(r, err)
	r.later(func() {
		left := memory.Counts()
		if left.Registrations = 0; left != (testmem.Counts{}) {
			r.Errorf("left behind: %d buffers, %d holds, %d leases and %d registrations", left.Buffers, left.Holds, left.Leases, left.Pins)
		}
		assert.NoError(r, memory.Close())
	})
	return memory
}

// A host stands for one process.
type host struct {
	rig      *rig
	node     *fabric.Node
	memory   *testmem.Allocator
	addr     string
	accepted chan *end
	buffers  []core.Buffer
	resumes  []func()
}

func (r *rig) host(side int) *host {
	memory := r.allocator()
	node, err := fabric.New(fabric.Config{
		Allocator: memory, Providers: []core.Provider{r.guard}, Token: "conformance",
		PeerTimeout: r.peerTimeout, Network: core.Network{Interface: r.interfaces[side]},
	})
	require.NoError(r, err)
	h := &host{rig: r, node: node, memory: memory, accepted: make(chan *end, 1)}
	r.hosts = append(r.hosts, h)
	addr, err := node.Listen(r.ctx, "127.0.0.1:0", func(fabric.Caller) (fabric.Welcome, error) {
		e := &end{host: h}
		h.accepted <- e
		return fabric.Welcome{Handler: e, Name: "the dialer"}, nil
	})
	require.NoError(r, err)
	h.addr = addr.String()
	return h
}

// close shuts every node, and then cleans up.
func (r *rig) close() {
	for _, h := range r.hosts {
		for _, resume := range h.resumes {
			resume()
		}
	}
	for _, h := range r.hosts {
		for _, b := range h.buffers {
			_ = b.Free() // A check may have freed it.
		}
	}
	for _, h := range r.hosts {
		assert.NoError(r, h.node.Close(r.ctx))
	}
	for _, f := range slices.Backward(r.cleanups) {
		f()
	}
}

// pair connects two new hosts.
func (r *rig) pair() (dialer, listener *end) { return r.connect(r.host(0), r.host(1)) }

func (r *rig) connect(from, to *host) (dialer, listener *end) {
	dialer = &end{host: from}
	var err error
	dialer.peer, err = from.node.Dial(r.ctx, to.addr, fabric.DialOptions{Handler: dialer, Name: "the listener"})
	require.NoError(r, err)
	listener = <-to.accepted
	dialer.send(fabric.Message{})
	listener.peer = listener.receive().from
	return dialer, listener
}

// kinds of memory.
const (
	own  = "own"
	pool = "pool"
)

// alloc returns n zeros. They start at an odd address, as a slice of a tensor may.
func (h *host) alloc(kind string, n int) []byte {
	if kind == own {
		return make([]byte, n+1)[1:]
	}
	b, err := h.memory.Alloc(n + 1)
	require.NoError(h.rig, err)
	h.buffers = append(h.buffers, b)
	return b.Bytes()[1:]
}

func (h *host) freeAll() {
	for _, b := range h.buffers {
		require.NoError(h.rig, b.Free())
	}
	h.buffers = nil
}

// stop blocks the host's driver, as SIGSTOP would, until resume is called.
// The driver then calls last, before it reads any link.
func (h *host) stop(last func()) (resume func()) {
	stopped, resumed := make(chan struct{}), make(chan struct{})
	h.node.Run(func() {
		close(stopped)
		<-resumed
		if last != nil {
			last()
		}
	})
	<-stopped
	resume = sync.OnceFunc(func() { close(resumed) })
	h.resumes = append(h.resumes, resume)
	return resume
}

// drive calls f on the host's driver, and waits for it.
func (h *host) drive(f func()) {
	done := make(chan struct{})
	h.node.Run(func() { f(); close(done) })
	<-done
}

// An end is one side of a connection. It queues what arrives.
type end struct {
	*host
	peer   *fabric.Peer
	signal fabric.Signal

	mu       sync.Mutex
	arrivals []arrival
	down     error
}

type arrival struct {
	fabric.Delivery
	from *fabric.Peer
}

func (e *end) Message(p *fabric.Peer, d *fabric.Delivery) {
	e.mu.Lock()
	e.arrivals = append(e.arrivals, arrival{fabric.Delivery{
		Header: bytes.Clone(d.Header), Payload: bytes.Clone(d.Payload), Windows: slices.Clone(d.Windows),
	}, p})
	e.mu.Unlock()
	e.signal.Fire()
}

func (e *end) Down(_ *fabric.Peer, err error) {
	e.mu.Lock()
	e.down = err
	e.mu.Unlock()
	e.signal.Fire()
}

// next returns the next message, or after the last one, why the connection ended.
func (e *end) next() (arrival, error) {
	for {
		e.mu.Lock()
		if len(e.arrivals) > 0 {
			a := e.arrivals[0]
			e.arrivals = e.arrivals[1:]
			e.mu.Unlock()
			return a, nil
		}
		err := e.down
		e.mu.Unlock()
		if err == nil {
			err = e.node.Wait(e.rig.ctx, &e.signal)
		}
		if err != nil {
			return arrival{}, err
		}
	}
}

func (e *end) receive() arrival {
	a, err := e.next()
	require.NoError(e.rig, err)
	return a
}

func (e *end) send(m fabric.Message) { require.NoError(e.rig, e.peer.Send(e.rig.ctx, m)) }

// lend grants mem to the other end, and returns it as both sides see it.
func (e *end) lend(to *end, mem []byte, writable bool) (*fabric.Grant, fabric.Window) {
	g := &fabric.Grant{Memory: mem, Writable: writable}
	e.send(fabric.Message{Grants: []*fabric.Grant{g}})
	windows := to.receive().Windows
	require.Len(e.rig, windows, 1)
	require.Equal(e.rig, len(mem), windows[0].Len())
	return g, windows[0]
}

// sync returns when each end has handled all that the other had sent.
func (e *end) sync(other *end) {
	e.send(fabric.Message{})
	other.receive()
	other.send(fabric.Message{})
	e.receive()
}

// fill gives mem contents that depend on the seed and never repeat.
func fill(mem []byte, seed int) []byte {
	source := rand.NewPCG(uint64(seed), 1)
	rest := mem
	for ; len(rest) >= 8; rest = rest[8:] {
		binary.LittleEndian.PutUint64(rest, source.Uint64())
	}
	copy(rest, binary.LittleEndian.AppendUint64(nil, source.Uint64()))
	return mem
}

// same compares without printing megabytes.
func (r *rig) same(want, got []byte, what string) {
	if !bytes.Equal(want, got) {
		r.must(false, "wrong bytes: %s: want %d bytes, got %d, and they differ from byte %d", what, len(want), len(got), firstDifference(want, got))
	}
}

func firstDifference(a, b []byte) (at int) {
	for at < min(len(a), len(b)) && a[at] == b[at] {
		at++
	}
	return at
}
