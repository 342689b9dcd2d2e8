package providertest

import (
	"bytes"
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core/internal/testmem"
)

// maxBuffered is the most that a link may take while its peer reads nothing.
const maxBuffered = 128 << 20

// A stream is known bytes on their way from one end to the other.
type stream struct {
	from, to       *bare
	bytes          []byte
	sent, received int
	buffer         []byte
}

// stream has contents whose period shares no factor with any likely size of slot or ring.
// However long it is, it takes the memory of one period.
func (r *rig) stream(from, to *bare, size int) *stream {
	mem, period, unmap, err := testmem.Repeated(size)
	require.NoError(r, err)
	r.later(func() { require.NoError(r, unmap()) })
	fill(mem[:min(size, period)], size)
	// The race detector would take longer over each byte of a buffer on Go's heap than the link does.
	return &stream{from: from, to: to, bytes: mem, buffer: to.alloc(256 << 10)}
}

// send offers all bytes up to end, and reports whether the link took any.
func (s *stream) send(end int) bool {
	n := s.from.write(s.bytes[s.sent:end])
	s.sent += n
	return n > 0
}

// receive reads at most n bytes, and reports whether there were any.
func (s *stream) receive(n int) bool { return s.arrived(s.buffer[:s.to.read(s.buffer[:n])]) }

func (s *stream) arrived(got []byte) bool {
	r := s.to.rig
	r.must(s.received+len(got) <= s.sent, "wrong bytes: %d were written, and %d were read", s.sent, s.received+len(got))
	if want := s.bytes[s.received:][:len(got)]; !bytes.Equal(want, got) {
		r.must(false, "wrong bytes: the stream differs from byte %d on", s.received+firstDifference(want, got))
	}
	s.received += len(got)
	return len(got) > 0
}

// finish moves the bytes up to end.
func (s *stream) finish(end int) {
	for s.received < end {
		s.to.rig.until("no more bytes arrived", func() bool {
			if s.sent < end {
				s.send(end)
			} else {
				s.from.collect()
			}
			return s.receive(len(s.buffer))
		})
	}
}

// clog writes until the link has taken nothing for a while.
func (s *stream) clog() {
	for before := -1; s.sent > before; {
		before = s.sent
		linger(func() {
			for s.send(s.sent + 64<<10) {
				s.from.rig.must(s.sent < maxBuffered, "the link takes bytes without end from a sender whose peer reads none")
			}
		})
	}
}

// checkLinkOrder writes and reads in uneven slices, and reuses them at once.
func checkLinkOrder(r *rig) {
	a, b := r.links()
	random := rand.New(rand.NewPCG(1, 2))
	size := func() int { return random.IntN(1 << random.IntN(16)) }
	for _, ends := range [][2]*bare{{a, b}, {b, a}} {
		s := r.stream(ends[0], ends[1], 1<<20)
		s.to.collect()
		s.from.write()
		s.from.write(nil, []byte{})
		for s.sent < len(s.bytes) {
			r.until("no more bytes arrived", func() bool {
				parts, at := make([][]byte, 1+random.IntN(12)), s.sent
				for i := range parts {
					parts[i] = bytes.Clone(s.bytes[at:min(at+size(), len(s.bytes))])
					at += len(parts[i])
				}
				n := s.from.write(slices.Clone(parts)...)
				s.sent += n
				for _, part := range parts {
					clear(part)
				}
				return s.receive(1+size()) || n > 0
			})
		}
		s.finish(len(s.bytes))
		linger(s.to.collect)
	}
}

func checkLinkSignals(r *rig) {
	a, b := r.links()
	for _, ends := range [][2]*bare{{a, b}, {b, a}} {
		s := r.stream(ends[0], ends[1], 5)
		for end := 1; end <= len(s.bytes); end++ {
			s.to.sleep("that a byte had arrived", func() bool {
				for s.receive(len(s.buffer)) {
				}
				return s.received == end
			}, func() { s.send(end) })
		}
	}
}

func checkLinkBackPressure(r *rig) {
	a, b := r.links()
	s := r.stream(a, b, 3*maxBuffered)
	s.clog()
	end := 2*s.sent + 1<<20
	a.sleep("that there was room again", func() bool {
		a.collect()
		// Only a short Write promises a signal.
		return s.send(end) && s.sent == end
	}, func() { s.receive(len(s.buffer)) })
	s.finish(end)
}

// checkLongSlices gives Write and Read lengths that are 0 or negative in 32 bits.
func checkLongSlices(r *rig) {
	sites := r.openSites()
	for _, size := range []int{1 << 32, 1 << 31} {
		a, b := r.link(sites)
		s, room := r.stream(a, b, size), r.stream(b, a, size).bytes
		r.until("Write took nothing of a slice of 2 GiB or more", func() bool { return s.send(size) })
		clear(room[:len(s.buffer)])
		r.until("Read gave nothing for a slice of 2 GiB or more", func() bool {
			a.poll()
			n := b.read(room)
			// Beyond its first period, room overwrites itself.
			return s.arrived(room[:min(n, len(s.buffer))])
		})
		a.close()
		b.close()
	}
}

func checkHuge(r *rig) {
	a, b := r.links()
	s := r.stream(a, b, 2<<30+1<<20+1)
	s.finish(len(s.bytes))
}

// checkLinkCloses closes a link that is full, first at its sending and then at its receiving end.
func checkLinkCloses(r *rig) {
	sites := r.openSites()
	a, b := r.link(sites)
	s := r.stream(a, b, 2*maxBuffered)
	s.clog()
	a.close()
	var failure error
	drain := func() bool {
		for n := 1; n > 0 && failure == nil; s.arrived(s.buffer[:n]) {
			b.poll()
			n, failure = b.Read(s.buffer)
		}
		return failure != nil
	}
	if b.hijacked {
		// Any other link may leave it to the bootstrap connection to tell.
		b.sleep("that the peer had gone", drain, func() {})
	}
	linger(func() { drain() })
	b.close()

	a, b = r.link(sites)
	s = r.stream(a, b, 2*maxBuffered)
	s.clog()
	b.close()
	failure = nil
	linger(func() {
		if failure == nil {
			a.poll()
			_, failure = a.Write([][]byte{s.bytes[:1000]})
		}
	})
}

// checkConnectCancelled ends the context at each exchange in turn.
func checkConnectCancelled(r *rig) {
	const mostExchanges = 12
	sites := r.openSites()
	for at := range mostExchanges {
		ctx, cancel := context.WithCancel(r.ctx)
		bootstraps, exchanges := r.bootstraps(), 0
		overdue := time.AfterFunc(patience, func() {
			r.Errorf("Endpoint.Connect had not returned %v after its context ended", r.prompt)
		})
		bootstraps[at%2].beforeExchange = func() {
			if exchanges++; exchanges == at/2+1 {
				cancel()
				overdue.Reset(r.prompt)
			}
		}
		ends, err := r.connectSites(ctx, sites, bootstraps)
		overdue.Stop()
		cut := ctx.Err() != nil
		cancel()
		for _, e := range ends {
			if e != nil {
				e.close()
				for _, rail := range e.rails {
					rail.close()
				}
			}
		}
		if !cut {
			require.NoError(r, err, "Endpoint.Connect")
			break
		}
	}
	a, b := r.link(sites)
	r.stream(a, b, 100).finish(100)
}
