package fabric

import (
	"github.com/pinion-ps/pinion/core"
)

// A Delivery is a [Message] as it arrives. Its slices are a private copy, which
// the sender cannot change.
type Delivery struct {
	Header  []byte
	Payload []byte
	Windows []Window // one for each grant, in order
}

const (
	minInbox = 4 << 10
	maxInbox = 2 * maxFrame

	// peekSize is how much is read after a streamed piece. Another is likely to
	// follow, and what is read along with its head must be copied again.
	peekSize = 256
)

// An inbox holds bytes that were read and not yet handled. It belongs to the driver.
type inbox struct {
	bytes      []byte
	start, end int
	need       int  // the size of the frame at start, if it is incomplete
	peek       bool // the last frame was a streamed piece
	streaming  bool // the body of one is arriving
	delivery   Delivery
}

// room returns where the next read goes.
func (in *inbox) room() []byte {
	if in.start > 0 {
		in.end = copy(in.bytes, in.bytes[in.start:in.end])
		in.start = 0
	}
	if in.need > len(in.bytes) || len(in.bytes) == 0 {
		in.grow(in.need)
	}
	if in.peek {
		return in.bytes[in.end:max(in.need, peekSize)]
	}
	return in.bytes[in.end:]
}

func (in *inbox) grow(least int) {
	grown := make([]byte, min(max(minInbox, least, 2*len(in.bytes)), maxInbox))
	copy(grown, in.bytes[:in.end])
	in.bytes = grown
}

// A landing is where the body of a streamed piece goes.
type landing struct {
	left  int
	mem   []byte // nil if it is no longer wanted
	fetch bool   // it answers the oldest want; otherwise it is a put
	slot  uint32 // the grant of a put
}

// receive reads the link once and handles what came. It reports whether anything did.
func (p *Peer) receive() bool {
	in := &p.inbox
	var n int
	var err error
	if in.streaming {
		n, err = p.land(nil)
	} else {
		n, err = p.link.Read(in.room())
		in.end += n
		if n > 0 && in.end == len(in.bytes) && in.end < maxInbox {
			in.grow(0)
		}
	}
	if n > 0 {
		p.heard = true
		if err == nil {
			err = p.dispatch()
		}
	}
	if err != nil {
		p.Abort(err)
	}
	p.readable = n > 0
	return n > 0
}

// dispatch handles every whole frame in the inbox.
func (p *Peer) dispatch() error {
	in := &p.inbox
	for in.need = 0; in.start < in.end; {
		b := in.bytes[in.start:in.end]
		if in.streaming {
			n, _ := p.land(b)
			in.start += n
			continue
		}
		if len(b) < frameHead {
			break
		}
		h, err := parseHead(b)
		if err != nil {
			return err
		}
		size := h.buffered()
		if len(b) < size {
			in.need = size
			return nil
		}
		in.start += size
		in.peek = h.streamed()
		if h.kind == frameMessage {
			err = p.deliver(h, b[frameHead:size:size])
		} else {
			err = p.handle(h, b[frameHead:size])
		}
		if err != nil {
			in.start = in.end
			return err
		}
	}
	if in.start == in.end {
		in.start, in.end = 0, 0
	}
	return nil
}

func (p *Peer) deliver(h head, b []byte) error {
	d := &p.inbox.delivery
	d.Windows = d.Windows[:0]
	if h.grants > 0 {
		if err := p.openWindows(d, b[:h.grants*grantSize]); err != nil {
			return err
		}
		b = b[h.grants*grantSize:]
	}
	d.Header, d.Payload = b[:h.header:h.header], b[h.header:]
	p.handler.Message(p, d)
	return nil
}

// handle acts on a frame that is not a message.
func (p *Peer) handle(h head, b []byte) error {
	var f [5]uint64
	for i := range len(b) / 8 {
		f[i] = le.Uint64(b[8*i:])
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	switch h.kind {
	case framePing:
		p.queue(framePong)
	case frameGoodbye:
		p.letGo = true
		p.fail(core.Errorf(core.ErrPeerLeft, "%s has left", p))
	case frameRelease:
		return p.onRelease(f[0])
	case frameRevoke:
		p.onRevoke(f[0])
	case frameWant:
		return p.onWant(want{slot: f[0], offset: f[1], size: f[2], addr: f[3], key: f[4]})
	case frameData, framePlaced, frameRefused:
		return p.onAnswer(h)
	case framePut:
		return p.onPut(f[0], f[1], h.body)
	case frameAsk:
		return p.onAsk(f[0], f[1], f[2])
	case frameKey:
		return p.onKey(f[0], f[1])
	case frameUnkey:
		return p.onUnkey()
	}
	return nil
}

// startLanding is called by the driver with mu held.
func (p *Peer) startLanding(l landing) {
	p.landing, p.inbox.streaming = l, true
	p.node.counters.streamed.Add(int64(l.left))
}

// land moves bytes of a streamed body to their place: those of buffered, or if
// that is nil, new ones from the link. It holds mu throughout, so that memory
// which was revoked or cancelled is not written afterwards.
func (p *Peer) land(buffered []byte) (n int, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	l := &p.landing
	switch {
	case buffered != nil:
		n = min(len(buffered), l.left)
		copy(l.mem, buffered[:n])
	case l.mem != nil:
		n, err = p.link.Read(l.mem)
		p.node.driver.heavy = p.node.driver.heavy || n > 0
	default:
		n, err = p.link.Read(p.inbox.bytes[:min(l.left, len(p.inbox.bytes))])
	}
	if l.mem != nil {
		l.mem = l.mem[n:]
	}
	if l.left -= n; l.left == 0 {
		if l.fetch {
			p.endPiece(p.moves.fetches.pop(), nil)
		}
		*l, p.inbox.streaming = landing{}, false
	}
	return n, err
}
