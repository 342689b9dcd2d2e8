package failover

import (
	"encoding/binary"

	"github.com/pinion-ps/pinion/core"
)

// A Kind says what a [Message] is. It is the first byte of the message, and all of a ping or a pong.
type Kind byte

// The kinds of message. The zero Kind means that there is none.
const (
	Ping     Kind = 'p' // asks for a sign of life
	Pong     Kind = 'o' // gives it
	Announce Kind = 'f' // the sender has closed its links, and is ready for a handshake
)

// A Message crosses the bootstrap connection while no handshake uses it.
type Message struct {
	Kind Kind

	// The rest is for an announcement.
	Received uint64 // the position of the sender's [Replay]
	Epoch    uint64 // the sender's; both go on with the greater
	Planned  bool   // the sender closed links that were sound
	Skip     uint8  // so many of the providers are not to be tried, because the last of them keeps failing
	Cause    string
}

// An announcement is its kind, Planned and Skip (8 bits each), Received and Epoch (64), and Cause behind its length (16).
const (
	announceHead = 21
	maxCause     = 2000

	// MaxMessage is the length of the longest message.
	MaxMessage = announceHead + maxCause
)

var le = binary.LittleEndian

// Append adds the message's bytes to b. A long cause is cut short.
func (m Message) Append(b []byte) []byte {
	b = append(b, byte(m.Kind))
	if m.Kind != Announce {
		return b
	}
	var planned byte
	if m.Planned {
		planned = 1
	}
	cause := m.Cause[:min(len(m.Cause), maxCause)]
	b = le.AppendUint64(le.AppendUint64(append(b, planned, m.Skip), m.Received), m.Epoch)
	return append(le.AppendUint16(b, uint16(len(cause))), cause...)
}

// Parse returns the message at the start of b and its size, which is 0 if b has only part of it.
func Parse(b []byte) (m Message, size int, err error) {
	switch {
	case len(b) == 0 || Kind(b[0]) == Announce && len(b) < announceHead:
		return m, 0, nil
	case Kind(b[0]) == Ping || Kind(b[0]) == Pong:
		return Message{Kind: Kind(b[0])}, 1, nil
	case Kind(b[0]) != Announce || b[1] > 1 || le.Uint16(b[19:]) > maxCause:
		return m, 0, core.Errorf(core.ErrProtocol, "it sent a malformed message on the bootstrap connection (%.12x)", b)
	}
	size = announceHead + int(le.Uint16(b[19:]))
	if len(b) < size {
		return m, 0, nil
	}
	return Message{Announce, le.Uint64(b[3:]), le.Uint64(b[11:]), b[1] == 1, b[2], string(b[announceHead:size])}, size, nil
}
