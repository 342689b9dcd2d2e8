// Package flow is the flow control of one link. A sender never finds its receiver without a place for a message.
//
// Each side posts a window of receives, each with a small slot. Every message takes one, and its sender spends a credit.
// A short message lands in that slot. A longer one is written to a large slot, which the receiver has lent from a pool
// that all its links share. A link has a few on standing loan if the peers are few, and asks for more when it has bytes waiting.
//
// Credits, loans and requests ride in the [Header] of whatever is sent next. If nothing is, a control message carries them.
// The last credit is kept for a control message that returns credits, so two sides never wait for each other. None is
// sent for one credit alone, so they do not answer each other for ever.
//
// Nothing here is safe for concurrent use. Flows that share a pool share a lock.
package flow

import (
	"errors"
	"slices"

	"github.com/pinion-ps/pinion/providers/ibverbs/internal/slots"
)

// The limits of a window.
const (
	MinWindow = 4
	MaxWindow = 64
)

// worthSplitting is how many small slots a message may take in place of the round trip for a large one.
const worthSplitting = 4

// A Kind says what a message is.
type Kind uint8

// The kinds.
const (
	Small   Kind = iota // bytes of the stream, in its receive's slot
	Large               // bytes of the stream, in the oldest slot that was lent
	Notice              // a remote write, and the stream's next 8 bytes are Extra
	Control             // Extra lent slots come back unused, and its bytes name further slots that are lent
)

// A Header is the immediate data of a message. From the lowest bit up, it has the kind (2 bits), the credits that it returns (7),
// the large slots that its sender still needs (6), whether it has none to lend (1), a slot that it lends plus one (8), and Extra (8).
type Header uint32

const maxNeed, dry = 1<<6 - 1, 1 << 15

// Kind says what the message is.
func (h Header) Kind() Kind { return Kind(h & 3) }

// Extra depends on the kind.
func (h Header) Extra() uint8 { return uint8(h >> 24) }

func (h Header) credits() int { return int(h >> 2 & 127) }
func (h Header) need() int    { return int(h >> 9 & maxNeed) }
func (h Header) loan() int    { return int(h>>16&255) - 1 }

// Terms are what one side can receive.
type Terms struct {
	Window, Small uint16 // receives, and the bytes of each
	Slots         uint8  // large ones in its pool
	Standing      uint8  // of those, what it lends unasked
	Large         uint32 // bytes
}

// Valid is false for terms that no peer would offer.
func (t Terms) Valid() bool {
	return t.Window >= MinWindow && t.Window <= MaxWindow && t.Small >= 8 && t.Large >= uint32(t.Small) && t.Slots > 0
}

// A Flow is one side of a link.
type Flow struct {
	ours, theirs Terms

	// As a receiver.
	pool        *slots.Pool
	holder      *slots.Holder
	peerCredits int     // as far as is known here
	emptied     []uint8 // small slots that have not been posted again
	lent        []uint8 // oldest first
	told        int     // of those, what the peer has been told of
	wanted      int     // what the peer last said that it needs
	toldDry     bool

	// As a sender.
	credits  int
	borrowed []uint8 // oldest first
	need     int
	asked    bool // the last header had a need
	dry      bool // the peer has none to lend, so small slots must do
	large    int  // the most bytes in a Large
}

// New returns a flow whose whole window has been posted. It takes over the holder, and sends up to large bytes at a time.
func New(ours, theirs Terms, pool *slots.Pool, holder *slots.Holder, large int) *Flow {
	return &Flow{
		ours: ours, theirs: theirs, pool: pool, holder: holder, peerCredits: int(ours.Window), credits: int(theirs.Window), large: min(large, int(theirs.Large)),
		emptied: make([]uint8, 0, ours.Window), lent: make([]uint8, 0, ours.Window), borrowed: make([]uint8, 0, theirs.Window),
	}
}

// CanSend reports whether there is a credit for anything but a control message.
func (f *Flow) CanSend() bool { return f.credits > 1 }

// Next says how the start of so many waiting bytes may be sent. A size of 0 means that they wait.
func (f *Flow) Next(waiting int) (kind Kind, size int) {
	small := int(f.theirs.Small)
	switch f.Waiting(waiting); {
	case !f.CanSend():
	case waiting > small && len(f.borrowed) > 0:
		return Large, min(waiting, f.large)
	case f.need == 0 || f.dry || f.peerIsMute():
		return Small, min(waiting, small)
	}
	return Small, 0
}

// peerIsMute is true if the peer could not answer a request. A small message gives it a credit, or one to return.
func (f *Flow) peerIsMute() bool {
	return f.peerCredits == 0 || f.peerCredits == 1 && f.credits == int(f.theirs.Window)
}

// Waiting says how many bytes are left to send, apart from those of the next call of Send.
func (f *Flow) Waiting(n int) {
	if f.need = 0; n > worthSplitting*int(f.theirs.Small) {
		f.need = min((n-1)/f.large+1, maxNeed)
	}
}

// A Message is what to post, after a receive for each slot in Repost. That slice is valid until the next call.
type Message struct {
	Header Header
	Slot   uint8 // of a Large
	Repost []uint8
}

// Send spends a credit.
func (f *Flow) Send(kind Kind, extra uint8) (m Message) {
	f.credits--
	f.asked = f.need > 0
	m.Header = Header(kind) | Header(f.need)<<9 | Header(extra)<<24
	if kind == Large {
		m.Slot = f.borrowed[0]
		f.borrowed = slices.Delete(f.borrowed, 0, 1)
	}
	// Receives are posted a few at a time, which keeps that work out of most messages' way.
	if kind == Control || len(f.emptied) >= int(f.ours.Window/4) || f.peerCredits <= 1 {
		m.Repost, f.emptied = f.emptied, f.emptied[:0]
		m.Header |= Header(len(m.Repost)) << 2
		f.peerCredits += len(m.Repost)
	}
	if f.lend(); f.told < len(f.lent) {
		m.Header |= (Header(f.lent[f.told]) + 1) << 16
		f.told, f.toldDry = f.told+1, false
	} else if f.turnsDry() {
		m.Header |= dry
		f.toldDry = true
	}
	return m
}

func (f *Flow) lend() {
	for last := len(f.lent) - 1; last >= max(f.told, f.wanted) && f.holder.Held() > f.holder.Standing(); last-- {
		f.holder.Put(f.lent[last])
		f.lent = f.lent[:last]
	}
	for f.holder.Held() < f.holder.Standing() || len(f.lent) < min(f.wanted, int(f.ours.Window)-1) {
		slot, ok := f.holder.Take()
		if !ok {
			return
		}
		f.lent = append(f.lent, slot)
	}
	f.holder.Leave()
}

func (f *Flow) turnsDry() bool {
	return !f.toldDry && f.wanted > 0 && f.holder.Held() == 0 && f.pool.Stalled()
}

func (f *Flow) surplus() int {
	if f.need > 0 {
		return 0
	}
	return max(len(f.borrowed)-int(f.theirs.Standing), 0)
}

// ControlDue reports whether a control message should be sent now, and can be.
func (f *Flow) ControlDue() bool {
	f.lend()
	untold := len(f.lent) - f.told
	return (f.credits > 1 || f.credits == 1 && len(f.emptied) > 0) &&
		(len(f.emptied) >= int(f.ours.Window/2) || untold > f.told && (untold > 1 || f.wanted > 0) || f.turnsDry() ||
			f.need > 0 && !f.asked && len(f.borrowed) == 0 || f.surplus() > 0)
}

// Control is Send for a control message of up to room bytes. Its payload is valid until the next call.
func (f *Flow) Control(room int) (m Message, payload []uint8) {
	surplus := f.surplus()
	f.borrowed = slices.Delete(f.borrowed, 0, surplus)
	m = f.Send(Control, uint8(surplus))
	payload = f.lent[f.told:][:min(len(f.lent)-f.told, room, int(f.theirs.Small))]
	f.told += len(payload)
	return m, payload
}

var errBreach = errors.New("a message that its credits and loans do not allow")

// Arrive takes a message of size bytes, which has used the receive of a small slot with the given contents.
// For a Large, it returns that one's slot. Unless the message is a Control, the caller later calls Emptied.
func (f *Flow) Arrive(h Header, small uint8, contents []byte, size int) (large uint8, err error) {
	returned, most := 0, int(f.ours.Small)
	switch h.Kind() {
	case Large:
		returned, most = 1, int(f.ours.Large)
	case Control:
		returned = int(h.Extra())
	case Notice:
		most = size
	}
	if f.peerCredits == 0 || returned > f.told || size > most || f.credits+h.credits() > int(f.theirs.Window) {
		return 0, errBreach
	}
	f.peerCredits, f.credits, f.wanted, f.dry = f.peerCredits-1, f.credits+h.credits(), h.need(), f.dry || h&dry != 0
	ok := h.loan() < 0 || f.borrow(uint8(h.loan()))
	for i := 0; h.Kind() == Control && i < size; i++ {
		ok = ok && f.borrow(contents[i])
	}
	if !ok {
		return 0, errBreach
	}
	if h.Kind() == Control {
		f.emptied = append(f.emptied, small)
		for _, slot := range f.lent[:returned] {
			f.holder.Put(slot)
		}
	} else if returned > 0 {
		large = f.lent[0]
	}
	if returned > 0 {
		f.lent, f.told = slices.Delete(f.lent, 0, returned), f.told-returned
	}
	return large, nil
}

func (f *Flow) borrow(slot uint8) bool {
	if slot >= f.theirs.Slots || len(f.borrowed) == int(f.theirs.Window) {
		return false
	}
	f.borrowed, f.dry = append(f.borrowed, slot), false
	return true
}

// Emptied says that a message has been read.
func (f *Flow) Emptied(kind Kind, small, large uint8) {
	if f.emptied = append(f.emptied, small); kind == Large {
		f.holder.Put(large)
	}
}

// Close gives the lent slots back, once the peer can no longer write to them and every message has been emptied.
func (f *Flow) Close() {
	for _, slot := range f.lent {
		f.holder.Put(slot)
	}
	f.lent = nil
	f.holder.Close()
}
