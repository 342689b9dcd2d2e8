package registry

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A draft is a version that several ranks are publishing.
//
// Rank 0 commits it as the next revision of the index, and only if the answer that gave it the last one also said that the draft was
// open. So once a draft is dead, one more revision decides its fate for good. The registry has a sweep write one, and then tells the ranks.
type draft struct {
	id, tag string
	ranks   int
	state   draftState
	members map[string]*member // by their calls
	byRank  map[int]*member

	finished  int
	diedAt    uint64 // the revision
	why       error
	published wire.Kept
}

type draftState uint8

const (
	forming draftState = iota // some ranks have not come
	open
	dead    // but it may yet turn out to be published
	decided // it is kept until its ranks know why it failed
)

type member struct {
	pending
	call     string
	rank     int
	asked    wire.QueryKind
	finished bool
}

func (n *name) askDraft(p pending, q wire.Query) {
	d := n.draftOf(q)
	m := d.members[q.Member]
	if m == nil {
		m = &member{call: q.Member, rank: q.Rank}
		switch d.members[q.Member] = m; {
		case q.Ranks != d.ranks:
			d.kill(n, core.Errorf(wire.ErrMismatch, "rank %d publishes as one of %d ranks, and another as one of %d", q.Rank, q.Ranks, d.ranks))
		case d.byRank[q.Rank] != nil:
			d.kill(n, core.Errorf(wire.ErrMismatch, "two calls publish as rank %d with the tag %q", q.Rank, q.Tag).Fix("give each process its own rank"))
		default:
			d.byRank[q.Rank] = m
		}
	}
	m.answer(wire.Answer{}, errors.New("the rank has asked again"))
	m.pending, m.asked = p, q.Kind
	switch {
	case q.Kind == wire.QueryEnd && q.Why != nil:
		cause, remedy, _ := strings.Cut(q.Why.Text, "\n")
		why := &wire.Failure{Code: q.Why.Code, Text: strings.TrimSuffix(fmt.Sprintf("rank %d gave up%s: %s\n%s", q.Rank, d.missing(m), cause, remedy), "\n")}
		d.kill(n, why.Err())
	case q.Kind == wire.QueryFinish && !m.finished:
		m.finished = true
		d.finished++
	}
}

// draftOf finds a query's draft, or makes it.
func (n *name) draftOf(q wire.Query) *draft {
	for _, match := range [...]func(*draft) bool{
		func(d *draft) bool { return d.members[q.Member] != nil },
		func(d *draft) bool { return q.Kind == wire.QueryMeet && d.state == forming && d.tag == q.Tag },
		func(d *draft) bool { return q.Kind != wire.QueryMeet && d.id == q.Draft && d.state >= dead },
	} {
		if i := slices.IndexFunc(n.drafts, match); i >= 0 {
			return n.drafts[i]
		}
	}
	d := &draft{id: q.Member, tag: q.Tag, ranks: q.Ranks, members: map[string]*member{}, byRank: map[int]*member{}}
	n.drafts = append(n.drafts, d)
	if q.Draft != "" {
		d.id, d.state = q.Draft, open
		d.kill(n, core.Errorf(core.ErrPeerLost, "the ranks lost their connection to a server").Fix("publish it again from all ranks"))
	}
	return d
}

// missing names the other ranks that the draft waits for.
func (d *draft) missing(asker *member) string {
	var ranks []string
	for rank := range d.ranks {
		if m := d.byRank[rank]; m == nil || d.state == open && asker.finished && !m.finished {
			ranks = append(ranks, strconv.Itoa(rank))
		}
	}
	if ranks == nil {
		return ""
	}
	return " waiting for rank " + wire.Some(ranks)
}

func (d *draft) kill(n *name, why error) {
	switch d.state {
	case forming: // Nothing has been stored.
		d.state, d.why = decided, why
	case open:
		d.state, d.why, d.diedAt = dead, why, n.index.Revision
	}
}

// lose follows when a client has gone.
func (d *draft) lose(n *name, client uint64, why error) {
	for _, m := range d.sorted() {
		if m.Client == client {
			cause, _, _ := strings.Cut(why.Error(), "\n")
			d.kill(n, core.Errorf(core.ErrPeerLost, "rank %d has gone: %s", m.rank, cause).Fix("start it again, and publish from all ranks"))
			d.forget(m)
		}
	}
}

func (d *draft) forget(m *member) {
	if delete(d.members, m.call); d.byRank[m.rank] == m {
		delete(d.byRank, m.rank)
	}
}

func (d *draft) sorted() (members []*member) {
	for _, m := range d.members {
		members = append(members, m)
	}
	slices.SortFunc(members, func(a, b *member) int { return strings.Compare(a.call, b.call) })
	return members
}

// advance reports whether the draft can be forgotten.
func (d *draft) advance(n *name) bool {
	d.decide(&n.index)
	switch {
	case d.state == forming && len(d.members) == d.ranks:
		d.state = open
		for _, m := range d.sorted() {
			m.answer(wire.Answer{Index: n.index, Draft: d.id}, nil)
		}
	case d.state == open && d.finished == d.ranks:
		d.byRank[0].answer(wire.Answer{}, nil)
	case d.state == decided:
		for _, m := range d.sorted() {
			switch {
			case d.why == nil:
				m.answer(wire.Answer{Published: d.published}, nil)
			case m.asked == wire.QueryEnd:
				m.answer(wire.Answer{Index: n.index, Failure: wire.Fail(d.why)}, nil)
			default:
				m.answer(wire.Answer{}, d.why)
				continue // It asks QueryEnd next.
			}
			d.forget(m)
		}
	}
	return d.state == decided && len(d.members) == 0
}

func (d *draft) decide(x *wire.Index) {
	switch i := slices.IndexFunc(x.Versions, func(v wire.Kept) bool { return v.ID == d.id }); {
	case d.state == decided:
	case i >= 0:
		d.state, d.published, d.why = decided, x.Versions[i], nil
	case d.state == dead && x.Revision > d.diedAt:
		d.state = decided
	}
}

func (n *name) needsSweep() bool {
	live := map[string]bool{}
	for _, d := range n.drafts {
		if d.state == dead {
			return true
		}
		live[d.id] = d.state == open
	}
	for owner := range n.shares {
		if id, _, _ := strings.Cut(owner, "."); !live[id] {
			return true
		}
	}
	return false
}
