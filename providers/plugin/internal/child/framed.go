package child

import (
	"encoding/binary"
	"fmt"
	"io"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/bulk"
)

// If a link has no remote writes and both its ends are plugins, they emulate them, so that pool memory
// goes from one pool to the other with no copy through the rings. The link then carries frames.
// Each starts with a kind and a length of 32 bits, and fields of 64, all little-endian.
const (
	frameBytes  = iota + 1 // that many bytes of the host's stream follow
	framePut               // address, key; that many bytes follow, and land there
	frameCopy              // address, key, and a core.Place: a link that maps copies them from the sender's pool
	frameCopied            // that many copies are done
	frameKinds

	framesVersion = 1
	frameHead     = 8
	maxHead       = frameHead + 5*8
)

var (
	frameFields = [frameKinds]int{framePut: 2, frameCopy: 5}
	le          = binary.LittleEndian
)

// A framer is the device of every framed link. It has nothing to pin.
type framer struct{}

func (framer) Device() core.Device {
	return core.Device{Name: "the plugin's frames", Node: core.NoNode, Free: true}
}
func (framer) Register([]byte) (core.Registration, error) { return framer{}, nil }
func (framer) Keys() core.Keys                            { return core.Keys{} }
func (framer) Close() error                               { return nil }

// A framed link belongs to the loop, whose pump offers the same bytes until they are taken.
type framed struct {
	gate     *gate
	mapper   core.Mapper // the same link, or nil
	registry *registry

	headSpace       [maxHead]byte
	head, body      []byte // what is left to write of a frame
	owed            int    // bytes of the stream that a head has announced
	parts           [2][]byte
	copying, copied uint64 // ours that are unanswered, and theirs
	written         uint64

	inbox   [4 << 10]byte
	unread  []byte // of the inbox
	left    uint64 // of the body that is arriving
	put     bool
	at, key uint64 // where the rest of a put lands

	runStart, runEnd uint64 // of the last copies, as far as each began where the one before ended
}

func (*framed) Registrar() core.Registrar { return framer{} }
func (f *framed) Written() uint64         { return f.written }

// Halt is called once the loop no longer pumps the link. The peer may still have copies to make
// from this side's pool. Closing the link tells it to discard them.
func (f *framed) Halt() {
	if f.copying > 0 {
		_ = f.gate.Close() // The host's own Close reports a failure.
	}
}

func (f *framed) begin(kind uint32, n uint64, fields ...uint64) {
	f.head = le.AppendUint32(le.AppendUint32(f.headSpace[:0], kind), uint32(n))
	for _, field := range fields {
		f.head = le.AppendUint64(f.head, field)
	}
}

// offer writes what is left of the head, and then body. It returns how much of that went.
func (f *framed) offer(body []byte) (int, error) {
	f.parts = [2][]byte{f.head, body}
	n, err := f.gate.Write(f.parts[:])
	ofHead := min(n, len(f.head))
	f.head = f.head[ofHead:]
	return n - ofHead, err
}

// flush reports whether a new frame can begin.
func (f *framed) flush() (bool, error) {
	for f.owed == 0 {
		if len(f.head)+len(f.body) == 0 {
			if f.copied == 0 {
				return true, nil
			}
			f.begin(frameCopied, f.copied)
			f.copied = 0
		}
		n, err := f.offer(f.body)
		if f.body = f.body[n:]; n > 0 && len(f.body) == 0 {
			f.written++
		}
		if err != nil || len(f.head)+len(f.body) > 0 {
			return false, err
		}
	}
	return false, nil
}

// Write takes only the first part.
func (f *framed) Write(parts [][]byte) (int, error) {
	if f.owed == 0 {
		if free, err := f.flush(); !free {
			return 0, err
		}
		f.owed = len(parts[0])
		f.begin(frameBytes, uint64(f.owed))
	}
	n, err := f.offer(parts[0][:min(f.owed, len(parts[0]))])
	f.owed -= n
	return n, err
}

func (f *framed) WriteRemote(src []byte, local, addr, remote uint64) (bool, error) {
	if free, err := f.flush(); !free {
		return false, err
	}
	if e := f.registry.entries[local]; f.mapper != nil {
		f.begin(frameCopy, uint64(len(src)), addr, remote, e.place.Segment, e.place.Size, e.place.Offset+address(src)-address(e.mem))
		f.copying++
	} else {
		f.begin(framePut, uint64(len(src)), addr, remote)
		f.body = src
	}
	return true, nil
}

var errFrame = core.Errorf(core.ErrProtocol, "the peer's plugin sent a malformed frame, or wrote to memory that is not registered")

// Read lands about one piece at most.
func (f *framed) Read(p []byte) (n int, err error) {
	for landed, got := uint64(0), 1; n < len(p) && got > 0 && err == nil; {
		switch {
		case f.left == 0 && landed >= core.MaxPin:
			f.gate.moved = true // More may wait in the inbox.
			return n, nil
		case f.left == 0:
			var copied uint64
			got, copied, err = f.readHead()
			landed += copied
		case !f.put:
			got, err = f.readBody(p[n:][:min(uint64(len(p)-n), f.left)])
			n += got
		default:
			dst := f.registry.entries[f.key].slice(f.at, f.left)
			if dst == nil {
				return n, errFrame
			}
			got, err = f.readBody(dst)
			f.at, landed = f.at+uint64(got), landed+uint64(got)
		}
	}
	return n, err
}

func (f *framed) readBody(dst []byte) (n int, err error) {
	if len(f.unread) > 0 {
		n = copy(dst, f.unread)
		f.unread = f.unread[n:]
	} else {
		n, err = f.gate.Read(dst)
	}
	f.left -= uint64(n)
	return n, err
}

// readHead handles a head, or reads more of one. got is 0 if it could do neither.
func (f *framed) readHead() (got int, copied uint64, err error) {
	size, kind := frameHead, uint32(0)
	if len(f.unread) >= frameHead {
		if kind = le.Uint32(f.unread); kind == 0 || kind >= frameKinds {
			return 0, 0, errFrame
		}
		size += 8 * frameFields[kind]
	}
	if len(f.unread) < size {
		kept := copy(f.inbox[:], f.unread)
		got, err = f.gate.Read(f.inbox[kept:])
		f.unread = f.inbox[:kept+got]
		return got, 0, err
	}
	head, n := f.unread[:size], uint64(le.Uint32(f.unread[4:]))
	field := func(i int) uint64 { return le.Uint64(head[frameHead+8*i:]) }
	switch f.unread = f.unread[size:]; {
	case kind == frameBytes:
		f.left, f.put = n, false
	case kind == framePut:
		f.left, f.put, f.at, f.key = n, true, field(0), field(1)
	case kind == frameCopied && n <= f.copying:
		f.copying, f.written = f.copying-n, f.written+n
	case kind == frameCopy && f.mapper != nil:
		return size, n, f.copyIn(f.registry.entries[field(1)].slice(field(0), n), core.Place{Segment: field(2), Size: field(3), Offset: field(4)})
	default:
		err = errFrame
	}
	return size, 0, err
}

var errAbandoned = fmt.Errorf("the peer closed the link while its memory was copied: %w", io.ErrUnexpectedEOF)

// follows counts the bytes that were copied to the addresses just before dst. A plugin sees only
// pieces, so that is its one way to tell that a transfer is large.
func (f *framed) follows(dst []byte) uint64 {
	at := address(dst)
	if at != f.runEnd {
		f.runStart = at
	}
	f.runEnd = at + uint64(len(dst))
	return at - f.runStart
}

func (f *framed) copyIn(dst []byte, from core.Place) error {
	if dst == nil {
		return errFrame
	}
	src, err := f.mapper.Map(from, len(dst))
	if err != nil {
		return err
	}
	// A sender that has closed the link may have reused the memory. It closes first,
	// so a copy that ends before the hang-up has the right bytes.
	if bulk.Piece(dst, src, f.follows(dst) >= bulk.Large/2); f.gate.hungUp() {
		return errAbandoned
	}
	f.copied++
	return nil
}
