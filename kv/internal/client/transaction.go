package client

import (
	"cmp"
	"encoding/binary"
	"errors"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/backoff"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/commit"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/process"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

const (
	// eagerBytes is the most that a write on several servers sends together with its Locks. That
	// spares a round trip, and has one server hold the keys while another is still fetching.
	eagerBytes = 2 << 20

	// A transaction that the servers give up is tried again, for the peer timeout and at least leastAttempts times.
	leastAttempts = 16

	// ordinary makes a transaction younger than any that is made of several calls. Those cannot be tried again, so they get room first.
	ordinary wire.Stamp = 1 << 62
)

var errNothingApplied = errors.New("nothing was applied")

// A transaction drives a [commit.Coordinator] through as many attempts as it takes. It is that of one call, unless it is part of a [Transaction].
type transaction struct {
	commit.Coordinator
	client *Client
	call   *call // that waits for its end; in a Transaction, nil until the commit
	alarm  process.Alarm
	node   container.Node[transaction]

	controls []*request // the Lock or the Commit to each server, by rank
	txState
}

type txState struct {
	stage    txStage
	plan     commit.Plan
	explicit bool // it is part of a Transaction
	wide     bool // it goes to its keys' witnesses too
	slot     uint32
	seq      uint64
	age      wire.Stamp
	moving   int // its open requests

	cancelled error
	refusal   error // the first of a request
	failure   error // once it is over
	attempts  int
	pauses    backoff.Backoff
	deadline  time.Time
}

type txStage uint8

const (
	txOver    txStage = iota
	txQueued          // behind the client's earlier calls on its keys
	txWaiting         // for a server to come back, or for a pause to end
	txRunning
)

// begin gives the transaction a slot, and has it told of what happens to the connections.
func (t *transaction) begin(c *Client, writes bool) {
	t.client, t.Driver = c, t
	t.txState = txState{stage: txQueued, plan: commit.Plan{Writes: writes}, age: wire.Stamp((c.epoch+wire.Clock())/time.Microsecond) | ordinary}
	if last := len(c.freeSlots) - 1; last >= 0 {
		t.slot, c.freeSlots = c.freeSlots[last], c.freeSlots[:last]
	} else {
		t.slot = c.slots
		c.slots++
	}
	c.transactions.Push(&t.node, t)
}

// checkSlots refuses another transaction when there is no slot for it.
func (c *Client) checkSlots() error {
	if len(c.freeSlots) == 0 && c.slots >= wire.MaxRequests {
		return core.Errorf(core.ErrLimit, "this client has %d calls that are under way or whose outcome is unknown, which is the limit", c.slots).
			Fix("wait for earlier calls, or connect anew")
	}
	return nil
}

func (t *transaction) sends(r *request) bool { return t.wide || !r.witness }

// attempt sends the call's requests, if their servers are all there.
func (t *transaction) attempt() {
	k := t.call
	var first, last *request
	var bytes int64
	t.stage, t.plan.Solo = txWaiting, true
	for _, r := range k.requests {
		if !t.sends(r) {
			continue
		}
		if err := r.server.session.Err(); err != nil {
			t.end(err)
			return
		}
		if r.server.attempt == nil {
			return
		}
		if first == nil {
			first = r
		}
		last, bytes, t.plan.Solo = r, bytes+int64(len(r.from)), t.plan.Solo && r.server == first.server
	}
	switch {
	case !t.plan.Writes:
		t.plan.Eager = true
	case t.plan.Solo:
		// A server may still be reading pool memory after a cancelled call has returned, and the caller has changed it.
		// So such a write commits only on the client's word that the server had finished before.
		t.plan.Eager = first == nil || !k.exposed || first.server.peer.Provider() == "tcp" ||
			!slices.ContainsFunc(k.requests, func(r *request) bool { return t.sends(r) && !r.server.fitsInline(r, bytes) })
	default:
		t.plan.Eager = t.attempts == 0 && bytes <= eagerBytes
	}
	t.start()
	for _, r := range k.requests {
		if t.sends(r) && t.Gathering() {
			t.send(r, t.plan.Solo && t.plan.Eager && r == last)
		}
	}
	if !t.plan.Solo || !t.plan.Eager {
		t.client.prompt = true
	}
	t.Seal()
}

func (t *transaction) start() {
	t.client.seq++
	t.stage, t.seq, t.moving = txRunning, t.client.seq, 0
	t.Begin(t.plan)
}

// send sends one request of the attempt.
func (t *transaction) send(r *request, last bool) {
	header := r.head
	header.Slot, header.Seq, header.Stamp = t.slot, t.seq, t.age
	if t.plan.Solo {
		header.Flags |= wire.FlagSolo
	}
	if t.plan.Solo || !t.plan.Eager {
		header.Flags |= wire.FlagWait
	}
	if t.wide {
		header.Flags |= wire.FlagWitnessed
	}
	if t.attempts == 0 && !t.explicit {
		header.Flags |= wire.FlagRepeatable
	}
	if last {
		header.Flags |= wire.FlagLast
	}
	t.Add(r.server.rank)
	r.tx = t
	t.moving++
	if err := r.server.lend(r, header); err != nil {
		t.ended(r, err)
	}
}

// ended follows when a request has been answered, or has ended with its connection.
func (t *transaction) ended(r *request, err error) {
	r.tx = nil
	if t.stage != txRunning {
		r.call.err = cmp.Or(r.call.err, t.failure)
		return
	}
	t.moving--
	if err != nil {
		t.refusal = cmp.Or(t.refusal, err)
		if t.explicit {
			r.call.err = cmp.Or(r.call.err, errors.Join(t.refusal, errNothingApplied))
		}
		t.Refused(err)
	}
	if t.moving == 0 {
		t.Moved()
	}
}

// Send implements [commit.Driver].
func (t *transaction) Send(rank int, op wire.Op, wait bool, stamp wire.Stamp) {
	s := t.client.servers[rank]
	header := wire.Request{Op: op, Slot: t.slot, Seq: t.seq, Stamp: stamp}
	if wait {
		header.Flags = wire.FlagWait
	}
	if op == wire.Unlock || op == wire.Abort {
		s.queue(header, "", nil)
		return
	}
	at := container.At(&t.controls, rank)
	if *at == nil {
		*at = &request{server: s, tx: t}
	}
	if err := s.open(*at, &header, 0); err != nil {
		s.peer.Abort(err) // Down then tells the coordinator.
	}
}

// answered takes the reply to a Lock or a Commit, and reports whether it is well formed.
func (t *transaction) answered(r *request, err error, d *fabric.Delivery) bool {
	var stamp wire.Stamp
	if err == nil && len(d.Payload) != 8 {
		return false
	} else if err == nil {
		stamp = wire.Stamp(binary.LittleEndian.Uint64(d.Payload))
	}
	t.Answered(r.server.rank, stamp, err)
	return true
}

// Done implements [commit.Driver].
func (t *transaction) Done(err error) {
	for _, r := range t.controls {
		if r != nil && r.open {
			r.open = false
			r.server.session.Cancel(r.id) // The server answers it all the same.
		}
	}
	switch {
	case err == nil || errors.Is(err, wire.ErrPartial):
	case t.cancelled != nil:
		err = t.cancelled
	case t.explicit || !errors.Is(err, wire.ErrAgain):
	case errors.Is(err, wire.ErrNeedsWitness) && !t.wide:
		t.wide = true
		t.retry(0)
		return
	case t.attempts == 0:
		t.pauses, t.deadline = backoff.Backoff{Min: time.Millisecond, Max: 100 * time.Millisecond}, time.Now().Add(t.client.PeerTimeout)
		fallthrough
	case t.attempts < leastAttempts || time.Now().Before(t.deadline):
		t.attempts++
		t.retry(t.pauses.Next())
		return
	}
	t.end(err)
}

// retry is called within the coordinator, and so leaves the next attempt to a later turn.
func (t *transaction) retry(pause time.Duration) {
	c := t.client
	t.stage, t.call.quarantined = txWaiting, false
	if pause == 0 {
		c.Node.Run(t.resume)
		return
	}
	t.alarm.Ring = t.resume
	t.alarm.Set(time.Now().Add(pause))
}

// resume takes the mutex. If the transaction has been used again since, it does no harm.
func (t *transaction) resume() {
	c := t.client
	c.mu.Lock()
	defer c.mu.Unlock()
	if t.stage == txWaiting {
		t.attempt()
		c.push()
	}
}

func (t *transaction) end(err error) {
	c, unknown := t.client, errors.Is(err, wire.ErrPartial)
	if !unknown || t.plan.Solo { // Otherwise a server may yet need the receipt in it.
		c.freeSlots = append(c.freeSlots, t.slot)
	}
	if back, ok := errors.AsType[*RollbackError](err); ok {
		err = back
	} else if err != nil && t.plan.Writes && !unknown {
		err = errors.Join(err, errNothingApplied)
	}
	t.stage, t.failure = txOver, err
	t.node.Remove()
	if k := t.call; k != nil {
		k.err = err
		k.settle()
	}
}

// stop ends the transaction now. The caller then takes back the memory of its requests.
func (t *transaction) stop(why error) {
	t.cancelled = why
	switch t.stage {
	case txRunning:
		t.GiveUp(why)
	case txQueued, txWaiting:
		t.end(why)
	}
}

// eachTransaction lets f end transactions, and begin others.
func (c *Client) eachTransaction(f func(*transaction)) {
	for _, t := range slices.Collect(c.transactions.All()) {
		if t.stage != txOver {
			f(t)
		}
	}
}
