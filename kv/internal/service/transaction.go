package service

import (
	"encoding/binary"

	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/commit"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/storage"
	"github.com/pinion-ps/pinion/kv/internal/storage/journal"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A Transaction ties a client's requests to this server's share of one transaction. It implements [commit.Work].
type Transaction struct {
	storage.Batch
	conn *Conn

	reads    []Read
	stagings container.Queue[staging] // that are being fetched
	unplaced container.Queue[staging] // that wait for memory, in order

	// The Lock or the Commit that the client waits for. It goes to the participant once all before it has been staged.
	asked   wire.Op // or 0
	passed  bool
	id      uint32
	wait    bool
	stamp   wire.Stamp
	carrier *Request // is answered in place of id, if the last request carries the commit
	reply   commit.Reply

	age             wire.Stamp
	refusal         error // for which it waits for room
	node, needsRoom container.Node[Transaction]
}

// A Read is a pull within a transaction.
type Read interface {
	// Pin takes hold of the values, and says how far the log must be synced before they are sent. Unpin lets them go.
	Pin() (journal.Position, error)
	Unpin()

	// Send is the last call. It sends the values, or the refusal if there is one.
	Send(after journal.Position, refusal error)
}

func (c *Conn) txID(r *wire.Request) wire.TxID {
	return wire.TxID{Client: c.Client, Slot: r.Slot, Seq: r.Seq}
}

// find returns nil unless a transaction came over this connection, and has not ended.
func (c *Conn) find(r *wire.Request) *Transaction {
	if tx := c.Host.Storage.Store.Commits.Find(c.txID(r)); tx != nil {
		if t, ok := tx.Work.(*Transaction); ok && t.conn == c {
			return t
		}
	}
	return nil
}

// join returns the transaction of an accepted request, which it begins if this is the first. If that
// has ended, it answers the request and returns nil. An error is a breach of the protocol.
func (c *Conn) join(r *wire.Request, q *Request) (*Transaction, error) {
	h, t := c.Host, c.find(r)
	if t == nil {
		t = h.transactions.Get()
		if t.reply == nil { // It is made once, so that later transactions allocate nothing.
			t.reply = t.answer
		}
		t.ID, t.Solo, t.Writes, t.Work, t.conn, t.age = c.txID(r), r.Flags.Has(wire.FlagSolo), r.Op.Writes(), t, c, r.Stamp
		if began := h.Storage.Store.Commits.Begin(&t.Tx); !began {
			h.transactions.Put(t)
			q.Answer(nil, commit.ErrAborted)
			return nil, nil
		}
		h.Storage.Store.Begin(&t.Batch)
		h.open.Push(&t.node, t)
	}
	if t.asked != 0 || !t.Abortable() || t.Writes != r.Op.Writes() || r.Flags.Has(wire.FlagLast) && !t.Solo {
		q.Answer(nil, commit.ErrAborted)
		return nil, wire.Malformed("transaction")
	}
	q.Task = t
	return t, nil
}

// AddRead makes an accepted pull part of its transaction. It reports false if it has answered the request instead.
func (c *Conn) AddRead(r *wire.Request, q *Request, key string, read Read) (bool, error) {
	t, err := c.join(r, q)
	if t == nil {
		return false, err
	}
	t.reads, t.Keys = append(t.reads, read), append(t.Keys, key)
	if r.Flags.Has(wire.FlagLast) {
		c.Host.Storage.Store.Commits.Commit(t.ID, 0, nil)
	}
	return true, nil
}

// Control is the [Handler] of Lock, Unlock, Commit and Abort.
func Control(c *Conn, r *wire.Request, _ *fabric.Delivery) error {
	store, t, id := c.Host.Storage.Store, c.find(r), r.ID
	switch {
	case t == nil && r.Op == wire.Commit:
		store.Commits.Commit(c.txID(r), r.Stamp, func(stamp wire.Stamp, err error) {
			store.WhenSynced(store.Appended(), func() { c.replyStamp(id, stamp, err) })
		})
	case t == nil && r.Op == wire.Lock:
		c.Reply(id, nil, commit.ErrAborted)
	case t == nil:
	case r.Op == wire.Abort:
		store.Commits.Abort(&t.Tx, commit.ErrAborted)
	case t.asked != 0:
		return wire.Malformed("transaction")
	case r.Op == wire.Unlock:
		store.Commits.Unlock(&t.Tx)
	default:
		t.asked, t.id, t.wait, t.stamp = r.Op, id, r.Flags.Has(wire.FlagWait), r.Stamp
		t.pass()
	}
	return nil
}

// pass gives the participant the client's Lock or Commit, if its time has come. The transaction may end within the call.
func (t *Transaction) pass() {
	if t.asked == 0 || t.passed || t.stagings.First() != nil || t.unplaced.First() != nil {
		return
	}
	t.passed = true
	if commits := t.conn.Host.Storage.Store.Commits; t.asked == wire.Lock {
		commits.Lock(&t.Tx, t.wait, t.reply)
	} else {
		commits.Commit(t.ID, t.stamp, t.reply)
	}
}

func (t *Transaction) answer(stamp wire.Stamp, err error) {
	c, id, carrier := t.conn, t.id, t.carrier
	t.asked, t.passed, t.carrier = 0, false, nil
	switch store := c.Host.Storage.Store; {
	case carrier != nil:
		carrier.AnswerAfter(t.Logged, nil, err)
	case store.Synced(t.Logged):
		c.replyStamp(id, stamp, err)
	default:
		store.WhenSynced(t.Logged, func() { c.replyStamp(id, stamp, err) })
	}
}

func (c *Conn) replyStamp(id uint32, stamp wire.Stamp, err error) {
	c.Host.payload = binary.LittleEndian.AppendUint64(c.Host.payload[:0], uint64(stamp))
	c.Reply(id, c.Host.payload, err)
}

// AnswerAfter answers once the log is synced up to a position. The request can no longer be cancelled.
func (q *Request) AnswerAfter(position journal.Position, result []byte, err error) {
	if store := q.Conn.Host.Storage.Store; store.Synced(position) {
		q.Answer(result, err)
	} else {
		q.Task = tooLate{}
		store.WhenSynced(position, func() { q.Answer(result, err) })
	}
}

type tooLate struct{}

func (tooLate) Abort(error) {}

// Abort follows when one of the transaction's requests has failed, or has been cancelled.
func (t *Transaction) Abort(why error) {
	if t.Abortable() || !t.Writes {
		t.conn.Host.Storage.Store.Commits.Abort(&t.Tx, why)
	}
}

// Check implements [commit.Work].
func (t *Transaction) Check() error {
	if t.Writes {
		return t.Batch.Check()
	}
	for _, read := range t.reads {
		logged, err := read.Pin()
		if t.Logged = max(t.Logged, logged); err != nil {
			t.Uncheck()
			return err
		}
	}
	return nil
}

// Uncheck implements [commit.Work].
func (t *Transaction) Uncheck() {
	t.Batch.Uncheck()
	for _, read := range t.reads {
		read.Unpin()
	}
}

// Apply implements [commit.Work].
func (t *Transaction) Apply() {
	if t.Writes {
		t.Batch.Apply()
		return
	}
	for _, read := range t.reads {
		read.Send(t.Logged, nil)
	}
	t.reads = container.Emptied(t.reads)
	t.conn.Host.Storage.Store.Commits.Applied(&t.Tx)
}

// End implements [commit.Work].
func (t *Transaction) End(err error) {
	h := t.conn.Host
	for _, read := range t.reads {
		read.Send(t.Logged, err)
	}
	for _, queue := range [...]*container.Queue[staging]{&t.stagings, &t.unplaced} {
		for s := queue.First(); s != nil; s = queue.First() {
			h.Pipeline.Stop(&s.Task)
			s.end(0, err)
		}
	}
	if t.asked != 0 {
		t.answer(0, err)
	}
	t.Batch.End(err)
	t.node.Remove()
	t.needsRoom.Remove()
	t.reads, t.conn = container.Emptied(t.reads), nil
	h.transactions.Put(t)
}
