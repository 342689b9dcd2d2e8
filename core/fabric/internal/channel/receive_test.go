package channel

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
)

// A sink is a link that has its bytes ready, and the layers above it, which count what they get.
type sink struct {
	core.Link
	Receiver
	Transfers
	ready bytes.Buffer
	got   int
}

func (s *sink) Read(p []byte) (int, error) { return copy(p, s.ready.Next(len(p))), nil }

func (s *sink) Message(_, _, payload []byte) error {
	s.got += len(payload)
	return nil
}

func (*sink) Frame(*Rail, Kind, Fields, []byte, int) error { return nil }

func (s *sink) Land(_ *Rail, buffered []byte, left int) (int, error) {
	if buffered == nil {
		buffered = s.ready.Next(left)
	}
	s.got += len(buffered)
	return len(buffered), nil
}

func TestAnInboxGrowsForAStreamOfMessagesAndNotForPieces(t *testing.T) {
	message, piece := head{kind: Message, body: 100}, head{kind: Data, header: Data.headerSize(), body: 64 << 10}
	for want, burst := range map[int][]head{minInbox: {message, piece}, maxInbox: {message}} {
		var s sink
		r := Rail{Link: &s, conn: &Conn{receiver: &s, transfers: &s}, inbox: inbox{bytes: make([]byte, minInbox)}}
		sent := 0
		for s.ready.Len() < 1<<20 {
			for _, h := range burst {
				s.ready.Write(append(h.append(nil), make([]byte, h.header+h.body)...))
				sent += h.body
			}
		}
		for r.receive() {
			require.LessOrEqual(t, len(r.inbox.bytes), want)
		}
		require.Equal(t, sent, s.got)
		require.Len(t, r.inbox.bytes, want)
	}
}
