package channel

// Everything in this file is called by the driver, without the connection's lock.

const (
	minInbox = 4 << 10
	maxInbox = 2 * maxFrame

	// peekSize is how much is read after a streamed piece. Another is likely to follow,
	// and whatever is read along with its head has to be copied a second time.
	peekSize = 256

	// maxReads bounds one visit to a rail.
	maxReads = 64
)

// An inbox holds bytes that were read and not yet handled.
type inbox struct {
	bytes      []byte
	start, end int
	need       int  // the size of the frame at start, if it is incomplete
	bodyLeft   int  // what has not yet arrived of a streamed body
	peek       bool // the last frame was a streamed piece
	held       bool // the frame at start is an After that must wait
	exact      bool // reads cost so little that none goes past the end of a frame
}

// room returns where the next read goes.
func (in *inbox) room() []byte {
	if in.end == 0 && !in.exact && !in.peek {
		return in.bytes
	}
	return in.makeRoom()
}

func (in *inbox) makeRoom() []byte {
	if in.start > 0 {
		in.end = copy(in.bytes, in.bytes[in.start:in.end])
		in.start = 0
	}
	if in.need > len(in.bytes) {
		in.grow(in.need)
	}
	if in.exact {
		return in.bytes[in.end:max(in.need, headSize)]
	}
	if in.peek {
		return in.bytes[in.end:max(in.need, peekSize)]
	}
	return in.bytes[in.end:]
}

func (in *inbox) grow(least int) {
	grown := make([]byte, min(max(least, 2*len(in.bytes)), maxInbox))
	copy(grown, in.bytes[:in.end])
	in.bytes = grown
}

// receive reads the link and handles what came. It reports whether anything did.
func (r *Rail) receive() bool {
	n := r.read()
	r.readable = n > 0
	if n == 0 {
		return false
	}
	// Taking all the pieces that have come lets one write answer them all.
	for i, all := 1, n; (r.inbox.exact || r.inbox.peek) && n > 0 && i < maxReads && all < MaxPiece; i, all = i+1, all+n {
		n = r.read()
	}
	c := r.conn
	c.heard |= 1 << uint(r.Index)
	if c.Replaceable && c.machine.Log.AckDue() {
		c.Lock()
		c.Delivered()
		c.First.Queue(Ack, c.machine.Log.Report())
		c.Unlock()
	}
	return true
}

// read returns 0 if there is nothing more to read for now.
func (r *Rail) read() (n int) {
	c, in := r.conn, &r.inbox
	var err error
	filled := false
	switch {
	case in.held && r.waits(in.bytes[in.start+headSize:]):
	case in.held:
		in.held, n = false, in.end-in.start
	case in.bodyLeft > 0:
		n, err = r.land(nil)
	default:
		n, err = r.Link.Read(in.room())
		in.end += n
		filled = in.end == len(in.bytes)
	}
	if err != nil {
		c.Lock()
		c.LinkFailed(err)
		c.Unlock()
		return 0
	}
	if n == 0 {
		return 0
	}
	if err = r.dispatch(); err != nil {
		in.start = in.end
		c.Lock()
		c.Abort(err)
		c.Unlock()
		return 0
	}
	// More room saves reads of messages. A streamed piece is better read straight to where it lands.
	if filled && !in.peek && len(in.bytes) < maxInbox {
		in.grow(0)
	}
	return n
}

// dispatch handles every whole frame in the inbox.
func (r *Rail) dispatch() error {
	c, in := r.conn, &r.inbox
	for in.need = 0; in.start < in.end; {
		b := in.bytes[in.start:in.end]
		if in.bodyLeft > 0 {
			n, err := r.land(b[:min(len(b), in.bodyLeft)])
			if err != nil {
				return err
			}
			in.start += n
			continue
		}
		if len(b) < headSize {
			break
		}
		h := parseHead(b)
		if !h.validMessage() && !h.validOther() {
			return Violation("a malformed frame (%016x)", le.Uint64(b))
		}
		size := h.buffered()
		if len(b) < size {
			in.need = size
			return nil
		}
		if in.held = h.kind == After && r.waits(b[headSize:]); in.held {
			return nil
		}
		in.start += size
		in.peek = h.kind.streamed()
		if h.kind.reliable() {
			if r.Index != 0 {
				return Violation("a frame that only the first rail may carry")
			}
			c.machine.Log.Received(size)
		}
		var err error
		header := headSize + h.grants*GrantSize
		body := header + h.header
		if h.kind == Message {
			err = c.receiver.Message(b[headSize:header], b[header:body:body], b[body:size:size])
		} else {
			err = r.handle(h, b[header:body], b[body:size])
		}
		if err != nil {
			return err
		}
	}
	if in.start == in.end {
		in.start, in.end = 0, 0
	}
	return nil
}

// waits reports whether the fields of an After frame name a write that has not landed.
func (r *Rail) waits(fields []byte) bool {
	rails, i := r.conn.Rails, le.Uint64(fields)
	return i < uint64(len(rails)) && rails[i].placed < le.Uint64(fields[8:])
}

// handle acts on a frame that is not a message.
func (r *Rail) handle(h head, header, body []byte) (err error) {
	var fields Fields
	for i := range fieldCounts[h.kind] {
		fields[i] = le.Uint64(header[8*i:])
	}
	c := r.conn
	c.Lock()
	defer c.Unlock()
	switch h.kind {
	case Ping:
		r.Queue(Pong)
	case Pong, After:
	case Placed:
		r.placed++
	case Goodbye:
		c.apply(c.machine.Goodbye())
	case Ack:
		err = c.machine.Log.Ack(fields[0])
	default:
		err = c.transfers.Frame(r, h.kind, fields, body, h.body)
		if err == nil && h.kind.streamed() {
			r.inbox.bodyLeft = h.body
		}
	}
	return err
}

// land holds the lock throughout, so that memory which was revoked or cancelled is not written afterwards.
func (r *Rail) land(buffered []byte) (int, error) {
	r.conn.Lock()
	defer r.conn.Unlock()
	n, err := r.conn.transfers.Land(r, buffered, r.inbox.bodyLeft)
	if err == nil {
		r.inbox.bodyLeft -= n
	}
	return n, err
}

// Discard is for [Transfers.Land]. It reads bytes of a streamed body that nobody wants any longer.
func (r *Rail) Discard() (int, error) {
	return r.Link.Read(r.inbox.bytes[:min(r.inbox.bodyLeft, len(r.inbox.bytes))])
}
