package transfer

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric/internal/channel"
	"github.com/pinion-ps/pinion/core/fabric/internal/progress"
)

// maxGrants limits the grants that are open to one peer.
const maxGrants = 1 << 18

// A Grant lends memory to a peer, from when its message is sent until the peer
// releases its window, the grant is revoked, or the connection ends. Until then
// the caller must not change the memory, nor read it if it is writable.
// A grant that has ended can be sent again.
type Grant struct {
	// Memory is the pool's or the caller's own, on the host or on a GPU; the fabric finds out which.
	Memory []byte

	// Writable makes it a destination for the peer. Otherwise it is a source.
	Writable bool

	// Private keeps a peer on this host from mapping the memory, so that Revoke ends its access at once.
	Private bool

	// Landed, if set on a destination, has the bytes added that the peer writes, unless it has mapped them. The
	// others stay as they were, even if the peer is lost half-way. Over RDMA that costs a copy. Read it when the grant has ended.
	Landed *Spans

	// Ended, if set, is fired when the grant ends, for a caller that waits for several things at once.
	Ended *progress.Signal

	engine      *Engine
	slot        uint32
	open        atomic.Bool
	err         error
	quarantined bool
	signal      progress.Signal
}

// Wait returns when the grant has ended: with nil if the peer released it.
// If ctx ends first, it revokes the grant. The error then also matches
// [core.ErrQuarantined] if Revoke would have returned true.
func (g *Grant) Wait(ctx context.Context) error {
	var err error
	for err == nil && g.open.Load() {
		err = g.engine.node.Loop.Wait(ctx, &g.signal)
	}
	if err != nil {
		g.revoke(err)
	}
	if g.quarantined {
		return errors.Join(g.err, core.ErrQuarantined)
	}
	return g.err
}

// Active reports whether it has been sent, and has not ended.
func (g *Grant) Active() bool { return g.open.Load() }

// Revoke ends the grant now, if it has not ended. The caller's own memory is then
// out of the peer's reach. Pool memory may not be, and the result is then true:
// its contents are not to be trusted, and once freed it is not reused until the
// peer acknowledges or exits.
func (g *Grant) Revoke() (quarantined bool) {
	g.revoke(errRevokedHere)
	return g.quarantined
}

var errRevokedHere = core.Errorf(core.ErrRevoked, "the grant was revoked")

func (g *Grant) revoke(why error) {
	if !g.open.Load() {
		return
	}
	e := g.engine
	e.conn.Lock()
	defer e.conn.Unlock()
	if g.open.Load() {
		entry := &e.grants[g.slot]
		if entry.exposed && !pooled(entry.hold) {
			e.conn.Halt()
			entry.exposed = false
		}
		g.quarantined = entry.exposed
		e.withdraw(g.slot, why)
		e.conn.First.Queue(channel.Revoke, uint64(g.slot))
	}
}

// A grant is the table entry behind a Grant. After a revocation it stays until the peer answers.
type grant struct {
	user     *Grant // nil once revoked
	mem      []byte // nil once revoked
	gpu      core.GPU
	size     uint64
	used     bool
	writable bool
	exposed  bool // the peer can reach it without this process
	hold     core.Hold
	leases   [core.MaxRails]core.Lease // for each rail whose key the peer has been given
}

func (g *grant) endLeases() {
	for i := 0; i < len(g.leases) && g.leases[i] != nil; i++ {
		g.leases[i].Release()
		g.leases[i] = nil
	}
}

// A descriptor is a grant as it crosses the link.
type descriptor struct {
	slot  uint32
	flags uint32
	size  uint64
	where [3]uint64 // a core.Place if it is mapped; the address, key and epoch if it is keyed
}

const (
	flagWritable = 1 << iota
	flagPinnable // pool or GPU memory, so worth asking a key for
	flagMapped
	flagKeyed
	flagGPU
	flagSameKey // shifted by a rail's index less one: the key holds on that rail too
)

var le = binary.LittleEndian

func (d descriptor) append(b []byte) []byte {
	b = le.AppendUint64(b, uint64(d.slot)|uint64(d.flags)<<32)
	b = le.AppendUint64(b, d.size)
	for _, w := range d.where {
		b = le.AppendUint64(b, w)
	}
	return b
}

func parseDescriptor(b []byte) descriptor {
	return descriptor{
		slot: le.Uint32(b), flags: le.Uint32(b[4:]), size: le.Uint64(b[8:]),
		where: [3]uint64{le.Uint64(b[16:]), le.Uint64(b[24:]), le.Uint64(b[32:])},
	}
}

// Enqueue is [channel.Conn.Enqueue] for a message with grants. It opens all of them, or none.
func (e *Engine) Enqueue(header, payload []byte, grants []*Grant) error {
	if err := e.conn.Check(len(header)+len(payload), len(grants)); err != nil {
		return err
	}
	e.scratch = e.scratch[:0]
	for i, g := range grants {
		d, err := e.openGrant(g)
		if err != nil {
			for _, opened := range grants[:i] {
				e.endGrant(opened.slot, err)
			}
			return err
		}
		e.scratch = d.append(e.scratch)
	}
	err := e.conn.Enqueue(header, payload, e.scratch)
	for _, g := range grants {
		entry := &e.grants[g.slot]
		for i := 1; i < len(entry.leases) && entry.leases[i] != nil; i++ {
			if at := entry.target(i); at != entry.target(0) {
				e.conn.First.Queue(channel.RailKey, uint64(g.slot), uint64(i), at.addr, at.key)
			}
		}
	}
	return err
}

func (g *grant) target(rail int) target { return pin{lease: g.leases[rail]}.target(g.mem) }

// giveKeys lets the peer's device reach a grant unasked, on the rails where its memory is pinned already.
func (e *Engine) giveKeys(g *grant, d *descriptor) {
	c := e.conn
	if c.First.Writer == nil || c.First.Remote == nil && (!g.writable || !g.hold.Pooled()) {
		return
	}
	for i, r := range c.Rails {
		if i > 0 && (r.Remote == nil || g.size < stripeFrom) {
			break
		}
		if g.leases[i] = g.hold.Pinned(r.Writer.Registrar(), g.mem); g.leases[i] == nil {
			break
		}
		switch at := g.target(i); {
		case i == 0:
			d.flags, d.where, g.exposed = d.flags|flagKeyed, [3]uint64{at.addr, at.key, c.Epoch()}, true
		case at == g.target(0):
			d.flags |= flagSameKey << (i - 1)
		}
	}
}

func (e *Engine) openGrant(g *Grant) (descriptor, error) {
	c := e.conn
	if g == nil || g.open.Load() {
		return descriptor{}, core.Errorf(core.ErrInvalid, "a grant to %s is nil or still in use", c.Session)
	}
	if len(e.freeSlots) == 0 && len(e.grants) == maxGrants {
		return descriptor{}, core.Errorf(core.ErrLimit, "%d grants are open to %s, which is the limit", maxGrants, c.Session).
			Fix("wait for earlier ones first")
	}
	hold, err := e.node.Allocator.Hold(g.Memory)
	if err != nil {
		return descriptor{}, fmt.Errorf("lend %d bytes to %s: %w", len(g.Memory), c.Session, err)
	}
	entry := grant{user: g, mem: g.Memory, gpu: core.GPUOf(hold), size: uint64(len(g.Memory)), used: true, writable: g.Writable, hold: hold}
	d := descriptor{size: entry.size}
	if g.Writable {
		d.flags |= flagWritable
	}
	if entry.gpu != nil {
		d.flags |= flagGPU
	}
	switch {
	case hold == nil:
	case c.Mapper != nil && hold.Pooled() && entry.gpu == nil && !g.Private:
		at := hold.Place(entry.mem)
		d.flags |= flagMapped
		d.where, entry.exposed = [3]uint64{at.Segment, at.Size, at.Offset}, true
	case g.Writable:
		d.flags |= flagPinnable
		if g.Landed == nil {
			e.giveKeys(&entry, &d)
		}
	default:
		e.giveKeys(&entry, &d)
	}
	if last := len(e.freeSlots) - 1; last >= 0 {
		d.slot, e.freeSlots = e.freeSlots[last], e.freeSlots[:last]
		e.grants[d.slot] = entry
	} else {
		d.slot = uint32(len(e.grants))
		e.grants = append(e.grants, entry)
	}
	g.engine, g.slot, g.err, g.quarantined = e, d.slot, nil, false
	g.open.Store(true)
	return d, nil
}

// withdraw stops this process from touching a grant's memory, and tells its user.
func (e *Engine) withdraw(slot uint32, err error) {
	for _, l := range e.lanes {
		if l.body == bodyOfGrant && l.bodySlot == slot {
			l.rail.Spill()
			l.body = noBody
		}
		if in := &l.landing; !in.fetch && in.slot == slot {
			in.mem = nil
		}
		for i := range l.keys.len() {
			if k := l.keys.at(i); k.slot == slot {
				k.mem = nil
			}
		}
	}
	entry := &e.grants[slot]
	if g := entry.user; g != nil {
		ended := g.Ended
		g.err = err
		g.open.Store(false)
		g.signal.Fire()
		if ended != nil {
			ended.Fire()
		}
	}
	entry.user, entry.mem = nil, nil
}

// records reports whether a grant has its writes recorded.
func (e *Engine) records(slot uint64) bool {
	g := e.grants[slot].user
	return g != nil && g.Landed != nil
}

func (e *Engine) endGrant(slot uint32, err error) {
	e.grants[slot].endLeases()
	pin{hold: e.grants[slot].hold}.release()
	e.withdraw(slot, err)
	e.grants[slot] = grant{}
	e.freeSlots = append(e.freeSlots, slot)
}

// TakeMapped implements [channel.Transfers].
func (e *Engine) TakeMapped() (holds []func()) {
	for loans := &e.first.loans; loans.len() > 0; {
		holds = append(holds, loans.pop().Release)
	}
	for _, q := range e.first.pieces() {
		for i := range q.len() {
			if pc := q.at(i); pc.mapped() {
				holds, pc.hold = append(holds, pc.hold.Release), nil
				if pc.transfer != nil {
					pc.transfer.quarantined = !e.conn.PeerClosed()
				}
			}
		}
	}
	for i := range e.grants {
		if g := &e.grants[i]; g.exposed && e.conn.Mapper != nil {
			holds = append(holds, g.hold.Release)
			g.hold = nil
			if g.user != nil {
				g.user.quarantined = !e.conn.PeerClosed()
			}
		}
	}
	return holds
}

func (e *Engine) onRelease(slot uint64) error {
	if slot >= uint64(len(e.grants)) || !e.grants[slot].used {
		return channel.Violation("a release of grant %d, which is not open", slot)
	}
	// If the descriptor had a key, the peer's device has written pieces that no frame announced.
	if g := &e.grants[slot]; g.writable && g.leases[0] != nil {
		if err := e.completeWrite(pin{}, g.mem, g.gpu); err != nil {
			return err
		}
	}
	e.endGrant(uint32(slot), nil)
	return nil
}
