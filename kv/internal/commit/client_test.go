package commit

import (
	"errors"
	"fmt"
	"slices"

	"github.com/pinion-ps/pinion/core/sim"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A client is the process around some Coordinators.
type client struct {
	*cluster
	*sim.Process
	id, seq uint64
	links   []link // by rank
	locks   Locks
	slots   []bool // which are in use, or retired
	running []*call
}

type link struct {
	conn    *conn
	up      bool
	session uint64
	opened  int // how many of its connections have been up
}

var (
	errLost     = errors.New("the server was lost")
	errCanceled = errors.New("it was canceled")
)

func (c *cluster) startClient() *client {
	id := uint64(len(c.clients))
	cl := &client{cluster: c, Process: c.NewProcess(fmt.Sprint("c", id)), id: id, links: make([]link, len(c.servers))}
	c.clients = append(c.clients, cl)
	for rank := range c.servers {
		cl.dial(rank)
	}
	return cl
}

func (c *client) crash() {
	c.Crash()
	for _, l := range c.links {
		if l.conn != nil {
			l.conn.cut()
		}
	}
}

// leave says goodbye on the connections that are up.
func (c *client) leave() {
	c.Crash()
	for _, l := range c.links {
		if n := l.conn; l.up {
			n.toServer(message{"goodbye"}, func() { n.server.disconnected(n, true) })
		} else if n != nil {
			n.cut()
		}
	}
}

func (c *client) dial(rank int) {
	s := c.servers[rank]
	if !s.Alive() {
		c.After(retry, func() { c.dial(rank) })
		return
	}
	n := &conn{client: c, server: s, up: sim.NewPipe(s.Process, c.jitter), down: sim.NewPipe(c.Process, c.jitter)}
	c.links[rank].conn, s.dialed = n, append(s.dialed, n)
	c.Logf("%s -> %s: open", c.Name, s.Name)
	n.send(n.up, func() { s.step(func() { s.open(n) }) })
}

func (c *client) connected(n *conn, session uint64) {
	l := &c.links[n.server.rank]
	resumed := session == l.session
	if !resumed && l.session != 0 {
		c.reached["session that was not resumed"]++
	}
	*l = link{n, true, session, l.opened + 1}
	for _, k := range slices.Clone(c.running) {
		k.Reconnected(n.server.rank, resumed, errLost)
	}
}

func (c *client) disconnected(n *conn) {
	rank := n.server.rank
	was := c.links[rank]
	c.Logf("%s has lost %s", c.Name, n.server.Name)
	c.links[rank].conn, c.links[rank].up = nil, false
	c.After(c.lag(), func() { c.dial(rank) })
	if !was.up {
		return
	}
	for _, k := range slices.Clone(c.running) {
		k.disconnected(rank)
	}
	c.After(grace, func() {
		if c.links[rank].opened == was.opened {
			for _, k := range slices.Clone(c.running) {
				k.Unreachable(rank, errLost)
			}
		}
	})
}

// A call is a transaction or a snapshot, with all its attempts. It implements Driver.
type call struct {
	Coordinator
	holder  Holder
	client  *client
	changes []change // none for a snapshot
	plan    Plan
	gradual bool // it is several calls of the user's, which add to it over time
	then    func()

	id       wire.TxID // of the attempt that is under way, or zero
	attempts []wire.TxID
	requests []int // how many are unanswered, by rank
	canceled bool

	// The history counts a call from its last attempt, which is stricter, and leaves fewer orders to try.
	began, ended int64
	seen         values
	heard        [len(keyNames)]bool
	err          error
}

// start makes a call, which first waits for the client's earlier calls on its keys.
func (c *client) start(k *call) {
	k.client, k.Driver, k.holder.Writes = c, k, k.plan.Writes
	c.calls = append(c.calls, k)
	for _, ch := range k.changes {
		k.holder.Keys = append(k.holder.Keys, ch.name())
	}
	if c.locks.Lock(&k.holder, k.try) {
		k.try()
	}
}

// ranks returns the servers of some changes, or all of them for a snapshot.
func (c *cluster) ranks(changes []change) (ranks []int) {
	for rank := range c.servers {
		if changes == nil || slices.ContainsFunc(changes, func(ch change) bool { return c.stores(rank, ch.key) }) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

func (c *client) reaches(changes []change) bool {
	return !slices.ContainsFunc(c.ranks(changes), func(rank int) bool { return !c.links[rank].up })
}

func (k *call) try() {
	c, first := k.client, k.changes
	if k.gradual && c.faulty { // It may then find that a later server is not connected.
		first = first[:1]
	}
	c.Require(!k.canceled, "%v is tried again after it was canceled", k.changes)
	if !c.reaches(first) {
		c.After(retry/4, k.try)
		return
	}
	slot := slices.Index(c.slots, false)
	if slot < 0 || c.mishap(4) {
		slot, c.slots = len(c.slots), append(c.slots, false)
	}
	c.seq++
	c.slots[slot], c.running = true, append(c.running, k)
	k.id, k.requests, k.heard = wire.TxID{Client: c.id, Slot: uint32(slot), Seq: c.seq}, make([]int, len(c.servers)), [len(keyNames)]bool{}
	k.attempts, k.began = append(k.attempts, k.id), c.next()
	if k.changes == nil {
		k.snapshot()
		return
	}
	k.Begin(k.plan)
	k.add(0)
}

// add sends the changes from the one with this index on.
func (k *call) add(i int) {
	c, last := k.client, i == len(k.changes)-1
	if !k.Gathering() {
		return
	}
	if !c.reaches(k.changes[i : i+1]) {
		k.Cancel(errLost)
		return
	}
	for _, rank := range c.ranks(k.changes[i : i+1]) {
		k.request(rank, k.changes[i], last && k.plan.Solo && k.plan.Eager)
	}
	switch {
	case last:
		k.Seal()
	case k.gradual:
		c.After(8*c.moment(), k.current(k.id, func() { k.add(i + 1) }))
	default:
		k.add(i + 1)
	}
}

// current makes f do nothing once an attempt has ended.
func (k *call) current(id wire.TxID, f func()) func() {
	return func() {
		if k.id == id {
			f()
		}
	}
}

func (k *call) request(rank int, ch change, commits bool) {
	n, id, m := k.client.links[rank].conn, k.id, message{k.id, ch}
	if commits {
		m = append(m, "and commit")
	}
	k.requests[rank]++
	k.Add(rank)
	n.toServer(m, func() {
		n.server.request(id, k.plan, ch, commits, func(value int64, err error) {
			m := message{id, ch, "ok"}
			if err != nil {
				m[2] = err
			} else if !k.plan.Writes {
				m = message{id, ch, "is", value}
			}
			n.toClient(m, k.current(id, func() {
				if err != nil {
					k.Refused(err)
				} else {
					k.see(ch.key, value)
				}
				k.requestsEnd(rank, 1)
			}))
		})
	})
}

// see takes a key's value from one of its servers. The value -1 stands for parts that differ, which no history explains.
func (k *call) see(key int, value int64) {
	if k.heard[key] && k.seen[key] != value {
		value = -1
	}
	k.seen[key], k.heard[key] = value, true
}

func (k *call) requestsEnd(rank, n int) {
	k.requests[rank] -= n
	if n > 0 && slices.Max(k.requests) == 0 {
		k.Moved()
	}
}

func (k *call) disconnected(rank int) {
	if k.changes == nil {
		k.Done(wire.Again(errLost))
		return
	}
	k.Disconnected(rank, errLost)
	k.requestsEnd(rank, k.requests[rank])
}

func (k *call) Send(rank int, op wire.Op, wait bool, stamp wire.Stamp) {
	c, id := k.client, k.id
	l, name := c.links[rank], map[wire.Op]string{wire.Lock: "lock", wire.Unlock: "unlock", wire.Commit: "commit", wire.Abort: "abort"}[op]
	if !l.up {
		c.Require(false, "%s sends %s to s%d, which is not connected", c.Name, name, rank)
		return
	}
	if wait {
		name = "wait for the lock"
	}
	c.reached[name]++
	if op == wire.Commit && k.plan.Writes { // A fault does most harm when only some servers hear of a commit.
		c.expose(l.conn, 15)
	}
	l.conn.toServer(message{id, name, stamp}, func() {
		l.conn.server.control(id, op, wait, stamp, func(stamp wire.Stamp, err error) {
			m := message{id, name, "ok", stamp}
			if err != nil {
				m = message{id, name, err}
			}
			l.conn.toClient(m, k.current(id, func() { k.Answered(rank, stamp, err) }))
		})
	})
}

func (k *call) Done(err error) {
	c, unknown := k.client, errors.Is(err, wire.ErrPartial)
	c.Require(!errors.Is(err, wire.ErrLocked), "%v has failed because another had its keys", k)
	for _, l := range c.links {
		if id := k.id; k.changes == nil && l.up {
			l.conn.toServer(message{id, "release"}, func() { l.conn.server.release(func(h *heldCut) bool { return h.id == id }) })
		}
	}
	c.slots[k.id.Slot], k.id = unknown && !k.plan.Solo, wire.TxID{}
	c.running = slices.DeleteFunc(c.running, func(other *call) bool { return other == k })
	if errors.Is(err, wire.ErrAgain) && !unknown && !k.gradual {
		c.reached["second attempt"]++
		c.After(c.latency+c.moment(), k.try)
	} else {
		k.finish(err)
	}
}

func (k *call) finish(err error) {
	c := k.client
	k.ended, k.err = c.next(), err
	c.Logf("%s returns from %v", c.Name, k)
	c.locks.Unlock(&k.holder)
	c.After(0, func() {
		c.locks.Wake()
		if k.then != nil {
			k.then()
		}
	})
}

// snapshot pauses all servers, and then cuts them all with the highest of their stamps.
func (k *call) snapshot() {
	c, id, highest := k.client, k.id, wire.Stamp(0)
	pausing, cutting := len(c.links), len(c.links)
	cut := func(n *conn) {
		n.toServer(message{id, "cut", highest}, func() {
			n.server.cut(id, highest, func(seen values, err error) {
				n.toClient(message{id, "cut", seen, err}, k.current(id, func() {
					for key, value := range seen {
						if c.stores(n.server.rank, key) {
							k.see(key, value)
						}
					}
					cutting--
					if cutting == 0 || err != nil {
						k.Done(err)
					}
				}))
			})
		})
	}
	for _, l := range c.links {
		l.conn.toServer(message{id, "pause"}, func() {
			stamp := l.conn.server.pause(l.conn, id)
			l.conn.toClient(message{id, "pause ok", stamp}, k.current(id, func() {
				highest, pausing = max(highest, stamp), pausing-1
				for i := 0; pausing == 0 && i < len(c.links); i++ {
					cut(c.links[i].conn)
				}
			}))
		})
	}
}
