package failover

import "github.com/pinion-ps/pinion/core"

const (
	// AckEvery is how many bytes of reliable frames are acknowledged at once. Fewer would
	// cost more acknowledgements, and more would make each sender's log longer.
	AckEvery = 16 << 10

	// keepLog is the largest storage that a nearly empty log keeps.
	keepLog = 4 << 20
)

// A Replay keeps the frames that must arrive exactly once, until the peer acknowledges them.
// Positions are counts of those frames' bytes since the connection began, across all its links.
// The sending half and the receiving half share no field, so different goroutines may own them.
type Replay struct {
	log   []byte
	head  int    // log[:head] has been acknowledged
	acked uint64 // the position of head

	received, reported uint64
}

// Append logs a frame that is being sent, given in two parts.
func (r *Replay) Append(frame, payload []byte) { r.log = append(append(r.log, frame...), payload...) }

// Unacked returns the frames that the peer may not have. The slice is valid until the log changes.
func (r *Replay) Unacked() []byte { return r.log[r.head:] }

// Ack forgets the frames up to the position that the peer has reported.
func (r *Replay) Ack(position uint64) error {
	if end := r.acked + uint64(len(r.Unacked())); position < r.acked || position > end {
		return core.Errorf(core.ErrProtocol, "it acknowledged %d bytes of frames, which is not between %d and %d", position, r.acked, end)
	}
	r.head += int(position - r.acked)
	r.acked = position
	switch left := r.Unacked(); {
	case cap(r.log) > keepLog && len(left) < AckEvery:
		r.log, r.head = append([]byte(nil), left...), 0
	case len(left) <= r.head:
		r.log, r.head = append(r.log[:0], left...), 0
	}
	return nil
}

// Received counts a whole frame that has arrived.
func (r *Replay) Received(size int) { r.received += uint64(size) }

// AckDue reports whether enough has arrived to be worth an acknowledgement.
func (r *Replay) AckDue() bool { return r.received-r.reported >= AckEvery }

// Report returns the position to acknowledge.
func (r *Replay) Report() uint64 {
	r.reported = r.received
	return r.received
}
