package channel

import (
	"encoding/binary"

	"github.com/pinion-ps/pinion/core"
)

// A Kind says what a frame is. Numbers are little-endian, and each frame starts with
//
//	kind uint8, grants uint8, header length uint16, body length uint32
//
// The grants, the header and the body follow. The header of a message is its sender's.
// The header of any other frame is the 64-bit fields that are named below.
type Kind uint8

// The kinds of frame. Those from Release on, but for Placed and After, belong to package transfer.
const (
	Message Kind = iota + 1
	Ping
	Pong
	Goodbye
	Ack // position: so many bytes of reliable frames have arrived

	Release // slot: the window is closed, and the grant is over
	Revoke  // slot: close the window now

	// A fetch asks for one piece at a time. The answers come in the same order.
	Fetch     // slot, offset, length, address, key; address is 0 unless the destination is pinned
	Data      // the body is the piece
	Written   // the piece was written to the address
	GPUHandle // the body is a handle on the piece, which lies on a GPU of this host
	Refused   // the grant was revoked

	// A write streams a piece, or first has the owner pin its destination.
	Put        // slot, offset; the body is the piece
	KeyRequest // slot, offset, length
	Key        // address, key; address is 0 if it cannot be pinned
	KeyReturn  // the oldest key has been used
	PutAck     // the oldest Put or KeyReturn has arrived

	// Within a host, a write may have the owner of the destination copy the piece.
	CopyGPU  // slot, offset, length; the body is a handle on the source
	CopyPool // slot, offset, length, and the source as the three fields of a core.Place
	Copied   // 1 if the oldest copy was done, and 0 if its source is out of reach
	Returned // the oldest handle on GPU memory has been used

	// A grant that is pinned carries its key, and the borrower's device then moves its pieces unasked.
	RailKey // slot, rail, address, key: for a rail on another device than the first
	Placed  // such a write has landed, on a rail other than the first
	After   // rail, count: the frames that follow must wait for so many Placed on that rail

	FetchPool // as CopyPool, for a Fetch whose destination lies in the sender's pool

	kinds
)

// Fields holds the header of any frame but a message.
type Fields [6]uint64

var fieldCounts = [kinds]int{Ack: 1, Release: 1, Revoke: 1, Fetch: 5, Put: 2, KeyRequest: 3, Key: 2, CopyGPU: 3, CopyPool: 6, Copied: 1, RailKey: 4, After: 2, FetchPool: 6}

// reliable is true of the frames that are replayed after a failover. The others concern
// one link, or pieces, which are moved again from their start.
func (k Kind) reliable() bool { return k == Message || k == Goodbye || k == Release || k == Revoke }

// streamed is true if the body goes from the link straight to its destination.
func (k Kind) streamed() bool { return k == Data || k == Put }

// headerSize is for any frame but a message.
func (k Kind) headerSize() int {
	if k.streamed() {
		return bodyLead - headSize
	}
	return 8 * fieldCounts[k]
}

const (
	// MaxMessage limits a message's header and payload together.
	MaxMessage = 60 << 10

	// MaxGrants limits the grants of one message.
	MaxGrants = 64

	// GrantSize is the length of one grant in a frame.
	GrantSize = 40

	// MaxPiece is the longest streamed body, and so the most that a small message waits behind.
	MaxPiece = core.MaxPin

	headSize = 8
	maxFrame = headSize + MaxGrants*GrantSize + MaxMessage

	// Zeros fill a frame out to bodyLead bytes before a streamed body. The kernel often starts a write
	// on a fresh page, and a tensor starts on one too. AMD's Zen 4 copies up to 15 times as slowly
	// when the destination lies less than 32 bytes further into its page than the source.
	bodyLead = 64
)

var le = binary.LittleEndian

type head struct {
	kind         Kind
	grants       int
	header, body int
}

func (h head) append(b []byte) []byte {
	return le.AppendUint64(b, uint64(h.kind)|uint64(h.grants)<<8|uint64(h.header)<<16|uint64(h.body)<<32)
}

func parseHead(b []byte) head {
	word := le.Uint64(b)
	return head{kind: Kind(word), grants: int(uint8(word >> 8)), header: int(uint16(word >> 16)), body: int(word >> 32)}
}

func (h head) validMessage() bool {
	return h.kind == Message && h.grants <= MaxGrants && h.header+h.body <= MaxMessage
}

func (h head) validOther() bool {
	switch {
	case h.kind <= Message || h.kind >= kinds || h.grants != 0 || h.header != h.kind.headerSize():
		return false
	case h.kind.streamed():
		return h.body > 0 && h.body <= MaxPiece
	case h.kind == GPUHandle || h.kind == CopyGPU:
		return h.body <= core.MaxShare
	}
	return h.body == 0
}

// buffered is how much of the frame must be at hand before it is handled.
func (h head) buffered() int {
	if h.kind.streamed() {
		return headSize + h.header
	}
	return headSize + h.grants*GrantSize + h.header + h.body
}

// Violation is the error for something that the peer must not have sent.
func Violation(format string, args ...any) error {
	return core.Errorf(core.ErrProtocol, "it sent "+format, args...)
}
