// Package registry is what one server knows of every published name: its index, who reads it, and which ranks are publishing it together.
//
// The index is in the store, and only clients change it. The rest is in memory, and is made again from clients' queries after a restart.
// A [Registry] is a state machine. It has no goroutine, lock, socket or clock.
package registry

import (
	"cmp"
	"maps"
	"slices"

	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A Reply answers a query, at once or later. It must not call the registry.
type Reply func(wire.Answer, error)

// A Request names a query among those that wait.
type Request struct {
	Client uint64
	ID     uint32
}

type pending struct {
	Request
	reply Reply // nil if nothing waits
}

func (p *pending) answer(a wire.Answer, err error) {
	if reply := p.reply; reply != nil {
		p.reply = nil
		reply(a, err)
	}
}

// A Registry follows every name.
type Registry struct {
	sweep   func(name string)
	names   map[string]*name
	clients map[uint64]map[*name]struct{} // those in which each has a part
}

type name struct {
	text  string
	index wire.Index

	readers map[uint64]*reader // by client
	waits   []wait
	sourced int // how many readers have been

	drafts   []*draft
	shares   map[string]struct{} // the owners of those that are stored
	sweeping bool
}

type reader struct {
	process, host string
	has, holds    uint64 // the highest version that it has seen, and the one that it has now

	// These are of its latest fetch.
	fetches      uint64
	plan         string
	offer        wire.ServerAddr
	private      bool
	place, depth int
	source       *reader // or nil
}

type wait struct {
	pending
	after uint64
}

// New returns an empty registry. It calls sweep to have a name's index written again, with what its dead drafts have stored left out. Swept must follow.
func New(sweep func(name string)) *Registry {
	return &Registry{sweep: sweep, names: map[string]*name{}, clients: map[uint64]map[*name]struct{}{}}
}

func (r *Registry) name(text string) *name {
	if r.names[text] == nil {
		r.names[text] = &name{text: text, readers: map[uint64]*reader{}, shares: map[string]struct{}{}}
	}
	return r.names[text]
}

// Stored follows a commit that is durable. index is nil unless it has changed that. shares says of each share that it touched whether that is now stored.
func (r *Registry) Stored(text string, index *wire.Index, shares map[string]bool) {
	n := r.name(text)
	if index != nil {
		n.index = *index
	}
	for owner, stored := range shares {
		if n.shares[owner] = struct{}{}; !stored {
			delete(n.shares, owner)
		}
	}
	r.advance(n)
}

// Swept says that a sweep has been committed.
func (r *Registry) Swept(text string) {
	n := r.name(text)
	n.sweeping = false
	r.advance(n)
}

// Ask takes a query that has been checked.
func (r *Registry) Ask(from Request, q wire.Query, reply Reply) {
	n, p := r.name(q.Name), pending{from, reply}
	defer r.advance(n)
	if q.Kind == wire.QueryLook {
		reply(n.answer(q.Has), nil)
		return
	}
	if r.clients[from.Client] == nil {
		r.clients[from.Client] = map[*name]struct{}{}
	}
	r.clients[from.Client][n] = struct{}{}
	if q.Member != "" {
		n.askDraft(p, q)
		return
	}
	d := cmp.Or(n.readers[from.Client], new(reader))
	n.readers[from.Client], d.process, d.host, d.has = d, q.Process, q.Host, q.Has
	switch q.Kind {
	case wire.QuerySource:
		reply(n.source(d, q), nil)
	case wire.QueryHave:
		d.holds, d.source = q.After, nil
		reply(wire.Answer{Followers: n.followers(d)}, nil)
	case wire.QueryWait:
		d.holds, n.waits = cmp.Or(d.holds, q.After), append(n.waits, wait{p, q.After})
	default:
		reply(n.answer(q.Has), nil)
	}
}

func (n *name) answer(has uint64) wire.Answer {
	a := wire.Answer{Index: n.index, Floor: has}
	for _, d := range n.readers {
		a.Floor = max(a.Floor, d.has)
	}
	for _, d := range n.drafts {
		if d.state == open {
			a.Drafts = append(a.Drafts, d.id)
		}
	}
	return a
}

// source puts a reader at the end of a chain of those with the same plan: that of its own host if there is one, and otherwise that of all hosts.
// So the servers send each byte once, a host receives it once, and no reader sends it more than twice.
func (n *name) source(d *reader, q wire.Query) (a wire.Answer) {
	var best *reader
	var near, far int
	rank := func(o *reader) int {
		if o.host == d.host {
			return o.place + n.sourced
		}
		return o.place
	}
	for _, o := range n.readers {
		switch {
		case o == d || o.host == "":
		case max(o.holds, o.fetches) >= q.After:
			if o.plan == q.Plan && o.offer.ID != "" && (!o.private || o.host == d.host) && (best == nil || rank(o) > rank(best)) {
				best = o
			}
		case o.host == d.host:
			near = 1
		default:
			far = 1
		}
	}
	if a.Followers = near + far; best != nil {
		a.Source, a.Depth = best.offer, best.depth+1
	}
	n.sourced++
	d.source = best
	d.fetches, d.plan, d.offer, d.private, d.place, d.depth = q.After, q.Plan, q.Offer, q.Private, n.sourced, a.Depth
	return a
}

// followers is 0 once no reader may yet ask this one for its version.
func (n *name) followers(d *reader) int {
	for _, o := range n.readers {
		if o.source == d || o.host != "" && max(o.holds, o.fetches) < d.holds {
			return 1
		}
	}
	return 0
}

// Cancel answers a query that waits, if there is one. A rank's part in its draft goes on.
func (r *Registry) Cancel(request Request, why error) {
	r.drop(request.Client, func(p *pending) {
		if p.Request == request {
			p.answer(wire.Answer{}, why)
		}
	})
}

// Disconnected forgets a client, and ends its drafts.
func (r *Registry) Disconnected(client uint64, why error) {
	for n := range r.clients[client] {
		delete(n.readers, client)
		for _, d := range n.drafts {
			d.lose(n, client, why)
		}
	}
	r.drop(client, func(p *pending) {
		if p.Client == client {
			p.reply = nil
		}
	})
	delete(r.clients, client)
}

// drop shows f all that waits under the names of a client.
func (r *Registry) drop(client uint64, f func(*pending)) {
	for _, n := range slices.SortedFunc(maps.Keys(r.clients[client]), byText) {
		for i := range n.waits {
			f(&n.waits[i].pending)
		}
		for _, d := range n.drafts {
			for _, m := range d.members {
				f(&m.pending)
			}
		}
		r.advance(n)
	}
}

func byText(a, b *name) int { return cmp.Compare(a.text, b.text) }

// advance answers what can be answered, and starts a sweep if one is needed.
func (r *Registry) advance(n *name) {
	var a wire.Answer
	n.waits = slices.DeleteFunc(n.waits, func(w wait) bool {
		if w.reply != nil && n.index.Newest().Number > w.after {
			if a.Versions == nil {
				a = n.answer(0)
			}
			w.answer(a, nil)
		}
		return w.reply == nil
	})
	n.drafts = slices.DeleteFunc(n.drafts, func(d *draft) bool { return d.advance(n) })
	if !n.sweeping && n.needsSweep() {
		n.sweeping = true
		r.sweep(n.text)
	}
	if n.index.Revision == 0 && len(n.readers)+len(n.waits)+len(n.drafts)+len(n.shares) == 0 && !n.sweeping && r.names[n.text] == n {
		delete(r.names, n.text)
	}
}

// These keep a report within one message.
const (
	reportedNames   = 32
	reportedReaders = 192
	processLength   = 80
)

// Report describes the names that have a version or a reader, those with the most readers first.
func (r *Registry) Report() (reports []wire.NameReport) {
	names := slices.DeleteFunc(slices.Collect(maps.Values(r.names)), func(n *name) bool { return len(n.index.Versions)+len(n.readers) == 0 })
	slices.SortFunc(names, func(a, b *name) int { return cmp.Or(len(b.readers)-len(a.readers), byText(a, b)) })
	names = names[:min(len(names), reportedNames)]
	room := reportedReaders
	for i, n := range slices.Backward(names) {
		report := wire.NameReport{Name: n.text, Newest: n.index.Newest().Number, Kept: len(n.index.Versions), Readers: len(n.readers)}
		for _, v := range n.index.Versions {
			report.Bytes += v.Bytes
		}
		waiting := map[uint64]bool{}
		for _, w := range n.waits {
			waiting[w.Client] = true
		}
		for client, d := range n.readers {
			report.Behind = append(report.Behind, wire.ReaderReport{Process: d.process[:min(len(d.process), processLength)], Version: d.holds, Waiting: waiting[client]})
		}
		slices.SortFunc(report.Behind, func(a, b wire.ReaderReport) int {
			return cmp.Or(cmp.Compare(a.Version, b.Version), cmp.Compare(a.Process, b.Process))
		})
		report.Behind = report.Behind[:min(len(report.Behind), room/(i+1))]
		room, reports = room-len(report.Behind), append(reports, report)
	}
	slices.Reverse(reports)
	return reports
}
