package collective

import (
	"encoding/binary"
	"fmt"

	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

var le = binary.LittleEndian

// A subject says what a message is. Those whose payload is a cause have that of [wire.Failure.AppendCause].
type subject uint8

const (
	vote    subject = iota + 1 // the sender has made this call; the payload is small tensors
	refusal                    // the same, for a call that is invalid there; a cause
	veto                       // some ranks' calls differ; a cause
	loan                       // the grants are a source, and perhaps a destination; a payload says that they are not copies
	abort                      // the group is broken from this number on; a cause
	leave                      // the same, and the sender has closed the group

	offer    // a send, whose tensor is the payload or a grant
	receipt  // that send has been received, or has failed with a cause
	withdraw // that send has been cancelled

	subjects
)

// A signature is what the ranks must agree on.
type signature struct {
	kind  Kind
	op    Op
	dtype dtype.Type
	root  int32
	size  int64  // in bytes; of all parts together in an all-gather or a reduce-scatter
	extra uint64 // a digest of those parts' sizes, or the tag of a send
}

type header struct {
	what          subject
	group, number uint64 // number counts a group's collectives, or a rank's sends
	signature
}

// headerSize lets a message with 8 bytes of payload lie in one cell of a shared ring.
const headerSize = 40

func (h *header) encode(b *[headerSize]byte) []byte {
	b[0], b[1], b[2], b[3] = byte(h.what), byte(h.kind), byte(h.op), byte(h.dtype)
	le.PutUint32(b[4:], uint32(h.root))
	le.PutUint64(b[8:], h.group)
	le.PutUint64(b[16:], h.number)
	le.PutUint64(b[24:], uint64(h.size))
	le.PutUint64(b[32:], h.extra)
	return b[:]
}

var errMalformed = wire.Malformed("collective's message")

// parse checks all that can be checked without the call that the message is for.
func (h *header) parse(d *fabric.Delivery) error {
	b := d.Header
	if len(b) != headerSize {
		return errMalformed
	}
	h.what, h.group, h.number = subject(b[0]), le.Uint64(b[8:]), le.Uint64(b[16:])
	h.signature = signature{Kind(b[1]), Op(b[2]), dtype.Type(b[3]), int32(le.Uint32(b[4:])), int64(le.Uint64(b[24:])), le.Uint64(b[32:])}
	windows := 0
	switch h.what {
	case loan:
		windows = 2
	case offer:
		windows = 1
	case refusal, veto, abort, leave:
		if len(d.Payload) == 0 {
			return errMalformed
		}
	}
	if h.what == 0 || h.what >= subjects || len(d.Windows) > windows {
		return errMalformed
	}
	return nil
}

// A message is one that waits for its call.
type message struct {
	header
	from    int // the rank in the job
	payload []byte
	windows [2]fabric.Window
	node    container.Node[message]
}

func (m *message) release() {
	m.windows[0].Release()
	m.windows[1].Release()
}

// describe gives a call as errors and logs name it. members are those of its group.
func (s signature) describe(members []int) string {
	text := s.kind.String()
	if s.kind.reduces() {
		text += " (" + s.op.String() + ")"
	}
	switch bits := int64(s.dtype.Bits()); {
	case bits == 0:
	case s.kind == AllToAll:
		text += fmt.Sprintf(" of %v", s.dtype)
	default:
		text += fmt.Sprintf(" of %v[%d]", s.dtype, s.size*8/bits)
	}
	switch {
	case s.kind == Send || s.kind == Receive:
		text += fmt.Sprint(" with tag ", int64(s.extra))
	case s.kind == AllGather || s.kind == ReduceScatter:
		text += " in all"
	case s.kind.rooted() && s.root >= 0 && int(s.root) < len(members):
		text += fmt.Sprint(" with rank ", members[s.root], " as the root")
	}
	return text
}
