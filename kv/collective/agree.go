package collective

import (
	"errors"
	"strings"
	"sync/atomic"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// Every collective starts with a vote of each rank, which is its signature and perhaps a small tensor. In a small group,
// each sends its vote to all others. In a large one the votes go up the tree. A rank compares its children's with its
// own, and passes on either a veto or all their tensors. What rank 0 comes to goes back down.

// An agreement is a call's share of that.
type agreement struct {
	state   agreementState
	decided atomic.Bool // for the ticker
	awaited []int       // the ranks whose votes it waits for

	// tensors has each rank's small tensor, once they have agreed.
	tensors [][]byte
	entries []byte // the same as they travel in the tree: each is a rank and a length of 16 bits, and the bytes
	parent  [1]int
}

type agreementState uint8

const (
	notVoted agreementState = iota
	voting
	agreed
	rejected // all ranks know that the call fails, and nothing has been written
)

const entryHead = 4

func (a *agreement) forgetVotes() {
	a.state, a.awaited, a.tensors = notVoted, nil, container.Emptied(a.tensors)
	a.decided.Store(false)
}

// vote starts the agreement, unless that has been done. The tensor must last until it has ended.
func (c *call) vote(tensor []byte) (err error) {
	if c.state != notVoted {
		return nil
	}
	g, l := c.group, c.group.layout
	c.state, c.awaited, c.tensors = voting, l.children, container.Zeroed(c.tensors, g.Size())
	c.tensors[g.rank] = tensor
	for _, rank := range l.children {
		c.node.mesh.Connect(g.members[rank])
	}
	if !l.direct {
		return nil
	}
	what, payload := c.ballot(tensor)
	for i := 0; i < len(l.children) && err == nil; i++ {
		err = c.post(l.children[i], what, payload, nil)
	}
	return err
}

func (c *call) ballot(tensors []byte) (subject, []byte) {
	if c.refusal != nil {
		return refusal, wire.Fail(c.refusal).AppendCause(nil)
	}
	return vote, tensors
}

// agree returns when all ranks have made the same call.
func (c *call) agree() (err error) {
	if c.state == agreed {
		return nil
	}
	if err = c.vote(nil); err != nil {
		return err
	}
	var verdict error
	if c.group.layout.direct {
		verdict, err = c.count(c.group.layout.children, func(rank int, m *message) { c.tensors[rank] = m.payload })
	} else {
		verdict, err = c.agreeInTree()
	}
	if err != nil {
		return err
	}
	c.decided.Store(true)
	if verdict == nil && c.refusal == nil {
		c.state = agreed
		return nil
	}
	c.state = rejected
	if verdict == nil {
		return c.refusal
	}
	if c.refusal != nil {
		return core.Errorf(core.ErrInvalid, "%w", verdict)
	}
	return verdict
}

// count waits for the votes of some ranks, and gives those that fit this rank's to take. The verdict is nil if all do.
func (c *call) count(ranks []int, take func(rank int, m *message)) (verdict, err error) {
	g := c.group
	c.awaited = ranks
	err = c.await(func() (all bool, err error) {
		all = true
		for i := 0; i < len(ranks) && err == nil; i++ {
			if member := g.members[ranks[i]]; g.peer(member).votes.First() == nil {
				all, err = false, c.node.mesh.Gone(member)
			}
		}
		for i := 0; i < len(ranks) && all; i++ {
			m := c.hold(g.peer(g.members[ranks[i]]).votes.First())
			switch {
			case m.number != c.number:
				return false, errMalformed
			case verdict != nil:
			case m.what == veto:
				verdict = wire.ParseCause(m.payload)
			case m.signature != c.signature || (m.what == refusal) != (c.refusal != nil):
				verdict = c.mismatch(m)
			case m.what == vote:
				take(ranks[i], m)
			}
		}
		return all, err
	})
	return verdict, err
}

func (c *call) mismatch(m *message) error {
	say := func(s signature, refusal error) string {
		text := s.describe(c.group.members)
		if refusal != nil {
			cause, _, _ := strings.Cut(refusal.Error(), "\n")
			text += " (which is invalid: " + cause + ")"
		}
		return text
	}
	var theirRefusal error
	if m.what == refusal {
		theirRefusal = wire.ParseCause(m.payload)
	}
	ours, theirs := say(c.signature, c.refusal), say(m.signature, theirRefusal)
	if ours == theirs {
		theirs += ", cut into other parts"
	}
	return core.Errorf(kv.ErrMismatch, "rank %d has called %s, and rank %d %s", c.node.mesh.Self, ours, m.from, theirs).
		Fix("have all ranks of a group make the same calls in the same order, on tensors of the same type and size")
}

func (c *call) agreeInTree() (verdict, err error) {
	g, l := c.group, c.group.layout
	c.entries = c.entries[:0]
	if own := c.tensors[g.rank]; len(own) > 0 {
		c.entries = append(le.AppendUint16(le.AppendUint16(c.entries, uint16(g.rank)), uint16(len(own))), own...)
	}
	tell := func(rank int) error {
		what, payload := c.ballot(c.entries)
		if verdict != nil {
			what, payload = veto, wire.Fail(verdict).AppendCause(nil)
		}
		return c.post(rank, what, payload, nil)
	}
	if l.parent >= 0 {
		c.node.mesh.Connect(g.members[l.parent])
	}
	verdict, err = c.count(l.children, func(_ int, m *message) { c.entries = append(c.entries, m.payload...) })
	if c.parent[0] = l.parent; err == nil && l.parent >= 0 {
		if err = tell(l.parent); err == nil {
			verdict, err = c.count(c.parent[:], func(_ int, m *message) { c.entries = append(c.entries[:0], m.payload...) })
		}
	}
	for i := len(l.children) - 1; i >= 0 && err == nil; i-- { // The last have the most ranks below them.
		err = tell(l.children[i])
	}
	if err != nil || verdict != nil {
		return verdict, err
	}
	return nil, parseEntries(c.tensors, c.entries)
}

func parseEntries(tensors [][]byte, entries []byte) error {
	for len(entries) > 0 {
		if len(entries) < entryHead {
			return errMalformed
		}
		rank, end := int(le.Uint16(entries)), entryHead+int(le.Uint16(entries[2:]))
		if rank >= len(tensors) || end > len(entries) {
			return errMalformed
		}
		tensors[rank], entries = entries[entryHead:end], entries[end:]
	}
	return nil
}

// share has the ranks agree, and each give all others a small tensor.
func (c *call) share(tensor []byte) error {
	tensor, err := c.onHost(tensor)
	if err == nil {
		err = c.vote(tensor)
	}
	if err != nil {
		return err
	}
	return c.agree()
}

// place copies a rank's small tensor to where it belongs.
func (c *call) place(dst []byte, rank int) error {
	if len(c.tensors[rank]) != len(dst) {
		return errMalformed
	}
	return c.copy(dst, c.tensors[rank])
}

// explain is for a failure before the ranks have agreed. If they differ, that may be why a peer has gone.
func (c *call) explain(err error) error {
	if c.state == voting && (errors.Is(err, core.ErrPeerLeft) || errors.Is(err, core.ErrPeerLost)) {
		if verdict := c.agree(); verdict != nil {
			return verdict
		}
	}
	return err
}
