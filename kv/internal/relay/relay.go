// Package relay lets a reader of a version pass what it has received on to other readers.
//
// A [Stream] has a copy of each item of one fetch, as it came: the caller's tensors are never lent. A follower asks for items
// by their numbers, and is answered when they have come. It is told if one is no longer there, and then asks a server.
// So a relay never waits for its followers, and may drop anything. Its state belongs to the node's driver.
package relay

import (
	"context"
	"encoding/json"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/process"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A Relay is one client's streams, at most one for each name. Its exported methods are safe for concurrent use.
type Relay struct {
	// Patience is how long a reader waits for another that shows no progress.
	Patience time.Duration

	process *process.Process
	used    atomic.Bool
	mu      sync.Mutex
	addr    netip.AddrPort // at which it listens

	streams map[string]*Stream
	bytes   int64 // that they keep
	closed  bool
	changed chan struct{}
}

// New returns one that listens from its first Offer on.
func New(p *process.Process) *Relay {
	return &Relay{Patience: p.PeerTimeout / 10, process: p, streams: map[string]*Stream{}, changed: make(chan struct{}, 1)}
}

// Offer starts a name's stream in place of its last, and gives the address for followers. The caller ends it. It is nil if the host has no port to spare.
func (r *Relay) Offer(ctx context.Context, host netip.Addr, name, plan string, items int) (*Stream, wire.ServerAddr) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.addr.IsValid() {
		addr, err := r.process.Node.Listen(ctx, netip.AddrPortFrom(host, 0).String(), r.accept)
		if err != nil {
			return nil, wire.ServerAddr{}
		}
		r.addr = addr
	}
	r.used.Store(true)
	s := &Stream{relay: r, name: name, plan: plan, slots: make([]slot, items), followers: map[*fabric.Peer]struct{}{}}
	s.alarm.Ring = func() { r.process.Node.Run(s.drop) }
	r.process.Node.Run(func() {
		r.streams[name].drop()
		if r.streams[name] = s; r.closed {
			s.drop()
		}
	})
	return s, wire.ServerAddr{ID: r.process.Node.Identity(), Addr: r.addr.String()}
}

func (r *Relay) accept(c fabric.Caller) (fabric.Welcome, error) {
	var hello wire.Hello
	if json.Unmarshal(c.Info, &hello) != nil || hello.To != wire.Client {
		return fabric.Welcome{}, errors.New("this is a reader of versions, and neither a scheduler nor a server")
	}
	return fabric.Welcome{Handler: handler{r}, Name: "a reader"}, nil
}

// ExpectNone says that no further follower will come for a name's stream.
func (r *Relay) ExpectNone(name string) {
	if !r.used.Load() {
		return
	}
	r.process.Node.Run(func() {
		if s := r.streams[name]; s != nil {
			s.expected = 0
			s.tidy()
		}
	})
}

// linger is how long Close waits for a follower that shows no progress.
const linger = 1500 * time.Millisecond

// Close waits for the followers that have come or are expected, for as long as they make progress. The node is still open.
func (r *Relay) Close() {
	if !r.used.Load() {
		return
	}
	for waiting := true; waiting; {
		var until time.Time
		r.process.Call(func() {
			for _, s := range r.streams {
				if deadline := s.active.Add(linger); s.awaited() && deadline.After(until) {
					until = deadline
				}
			}
		})
		if waiting = time.Now().Before(until); waiting {
			select {
			case <-r.changed:
			case <-time.After(time.Until(until)):
			}
		}
	}
	r.process.Call(func() {
		r.closed = true
		for _, s := range r.streams {
			s.drop()
		}
	})
}

// A request is a follower's for one item.
type request struct {
	peer     *fabric.Peer
	id       uint32
	window   fabric.Window
	transfer fabric.Transfer
}

func (q *request) answer(reply wire.Extracted) {
	q.window.Release()
	_ = q.peer.Post(fabric.Message{Header: wire.AppendReply(nil, q.id, 0), Payload: reply[:]}) // If the connection has broken, Down follows.
}

var absent = wire.NewExtracted(wire.Absent, 0, 0)

type handler struct{ *Relay }

// Message passes over a Cancel, since a follower hangs up after it.
func (h handler) Message(p *fabric.Peer, d *fabric.Delivery) {
	var r wire.Request
	switch err := r.Parse(d.Header); {
	case err == nil && r.Op == wire.Cancel && len(d.Windows) == 0:
		return
	case err != nil || r.Op != wire.Extract || len(d.Windows) != 1:
		p.Abort(wire.Malformed("request"))
		return
	}
	q := &request{peer: p, id: r.ID, window: d.Windows[0]}
	for _, s := range h.streams {
		if s.plan == string(r.Key) && r.Seq < uint64(len(s.slots)) {
			s.ask(int(r.Seq), q)
			return
		}
	}
	q.answer(absent)
}

func (h handler) Down(p *fabric.Peer, _ error) {
	for _, s := range h.streams {
		if _, follows := s.followers[p]; follows {
			delete(s.followers, p)
			for i := range s.slots {
				s.slots[i].waiting = slices.DeleteFunc(s.slots[i].waiting, func(q *request) bool { return q.peer == p })
			}
			s.tidy()
		}
	}
	select {
	case h.changed <- struct{}{}:
	default:
	}
}
