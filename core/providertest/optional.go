package providertest

import (
	"bytes"
	"reflect"
	"sync/atomic"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/internal/testmem"
)

// These are the checks of a link's optional interfaces.

// checkPolled looks at Ack. The checks that sleep depend on Poll and Arm.
func checkPolled(r *rig) {
	a, b := r.links()
	s := r.stream(a, b, 1)
	b.sleep("that a byte had arrived", func() bool { return s.receive(1) }, func() { s.send(1) })
	r.until("Ack did not clear the descriptor", func() bool {
		b.Link.(core.Polled).Ack()
		b.collect()
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(b.Fd()), Events: unix.POLLIN}}, 0)
		return n == 0 && err == nil
	})
}

func checkMap(r *rig) {
	a, b := r.links()
	for _, ends := range [][2]*bare{{a, b}, {b, a}} {
		mem, mapper := fill(ends[0].alloc(10_000)[1:], 1), ends[1].Link.(core.Mapper)
		at, _ := ends[0].memory.Locate(mem)
		mapped, err := mapper.Map(at, len(mem))
		require.NoError(r, err, "Mapper.Map")
		r.same(mem, mapped, "mapped memory")
		r.same(fill(mapped, 2), mem, "memory that was written through a mapping")

		for _, bad := range []core.Place{
			{Size: 4096, Offset: 4090}, {Size: at.Size, Offset: at.Size - 1}, {Size: 4096, Offset: 1 << 63}, {Size: 4096, Offset: 1<<64 - 50},
			{Size: 2 * at.Size, Offset: at.Size}, {Segment: 1 << 50, Size: 4096}, {Size: 1 << 50},
		} {
			_, err = mapper.Map(bad, 100)
			r.must(err != nil, "Map gave 100 bytes at %+v, which lie outside the segment or the pool", bad)
		}
	}
}

func checkDetach(r *rig) {
	a, b := r.links()
	var released atomic.Int32
	a.closed = true
	require.NoError(r, a.Link.(core.Mapper).Detach(func() { released.Add(1) }), "Mapper.Detach")
	linger(func() { r.must(released.Load() == 0, "Detach called released while the peer's link was open") })
	b.close()
	r.until("Detach did not call released", func() bool { return released.Load() > 0 })
	linger(func() { r.must(released.Load() == 1, "Detach called released twice") })
}

// A pinned is pool memory under a lease.
type pinned struct {
	mem []byte
	core.Keys
}

// pin returns n zeros, which stay pinned until the link is closed.
func (e *bare) pin(n int) pinned {
	r, mem, writer := e.rig, e.alloc(n), e.Link.(core.RemoteWriter)
	registrar := writer.Registrar()
	r.must(reflect.ValueOf(registrar).Comparable() && registrar == writer.Registrar(), "Registrar gives values that are not equal")
	hold, err := e.memory.Hold(mem)
	require.NoError(r, err)
	defer hold.Release()
	lease := hold.Pin(registrar, mem)
	r.must(lease != nil, "%d bytes could not be pinned on %q", n, registrar.Device().Name)
	r.later(func() { e.close(); lease.Release() })
	return pinned{mem, lease.Keys()}
}

// writeRemote starts to copy n bytes at an offset of src to the same offset of dst.
func (e *bare) writeRemote(src, dst pinned, at, n int) (bool, error) {
	e.poll()
	return e.Link.(core.RemoteWriter).WriteRemote(src.mem[at:][:n], src.Local, testmem.Address(dst.mem[at:])+dst.Shift, dst.Remote)
}

func checkWriteRemote(r *rig) {
	const parts, size = 200, 1001
	a, b := r.links()
	src, dst, writer := a.pin(parts*size), b.pin(parts*size+1), a.Link.(core.RemoteWriter)
	want := append(bytes.Clone(fill(src.mem, 1)), 0)
	started, finished := 0, 0
	// A source is reused as soon as Written allows.
	reuse := func() {
		a.poll()
		written := writer.Written()
		r.must(written >= uint64(finished) && written <= uint64(started), "Written went from %d to %d, with %d writes started", finished, written, started)
		for ; finished < int(written); finished++ {
			clear(src.mem[finished*size:][:size])
		}
	}
	startAll := func(end int) bool {
		for a.collect(); started < end; started++ {
			ok, err := a.writeRemote(src, dst, started*size, size)
			r.must(err == nil, "WriteRemote failed on a sound link, where a full queue must give false: %w", err)
			if !ok {
				break
			}
		}
		reuse()
		return started == end
	}
	a.sleep("that there was room for a remote write", func() bool { return startAll(parts - 1) }, b.collect)
	a.sleep("that a remote write had finished", func() bool { return startAll(parts-1) && finished == started }, b.collect)

	r.until("WriteRemote did not start", func() bool { return startAll(parts) })
	s := r.stream(a, b, 1)
	s.finish(1)
	r.same(want, dst.mem, "remote writes, whose sources were reused once Written counted them, and which a byte from Write followed")
	r.until("Written did not count the last write", func() bool { reuse(); b.collect(); return finished == parts })
}

// checkQueue reads every other part, and writes the rest with a notice.
func checkQueue(r *rig) {
	const parts, size = 200, 1001
	a, b := r.links()
	here, there, queue := a.pin(parts*size), b.pin(parts*size), a.Link.(core.RemoteQueue)
	r.must(queue.Registrar().Device().Acks, "the device of a RemoteQueue lacks Acks")
	ours, theirs := bytes.Clone(fill(here.mem, 1)), bytes.Clone(fill(there.mem, 2))
	part := func(mem []byte, i int) []byte { return mem[i*size:][:size] }
	var notices []byte
	queued, finished, noticed := 0, 0, 0
	r.until("queued operations did not finish, or their notices did not arrive", func() bool {
		for a.collect(); queued < parts; queued++ {
			ok, err := queue.Queue(core.Remote{
				Mem: part(here.mem, queued), Local: here.Local, Addr: testmem.Address(part(there.mem, queued)) + there.Shift, Remote: there.Remote,
				Read: queued%2 == 0, Notice: uint8(queued % 2 * queued),
			})
			r.must(err == nil, "Queue failed on a sound link, where a full queue must give false: %w", err)
			if !ok {
				break
			}
		}
		queue.Post()
		for ; finished < min(int(queue.Written()), parts); finished++ {
			if finished%2 == 0 {
				r.same(part(theirs, finished), part(here.mem, finished), "a read that Written had counted")
			}
		}
		var some [5]byte
		for notices = append(notices, some[:b.read(some[:])]...); len(notices) >= 8; notices, noticed = notices[8:], noticed+1 {
			i := 2*noticed + 1
			r.same([]byte{byte(i), 7: 0}, notices[:8], "a notice")
			r.same(part(ours, i), part(there.mem, i), "a write whose notice had arrived")
		}
		return finished == parts && noticed == parts/2
	})
}

// checkLinkHalts halts each end in turn, with a remote write under way.
func checkLinkHalts(r *rig) {
	const size = 64 << 10
	sites := r.openSites()
	for _, atSource := range []bool{false, true} {
		a, b := r.link(sites)
		src, dst := a.pin(size), b.pin(size)
		r.until("WriteRemote did not start", func() bool {
			started, err := a.writeRemote(src, dst, 0, size)
			require.NoError(r, err, "RemoteWriter.WriteRemote")
			return started
		})
		halted, other, taken := b, a, dst.mem
		if atSource {
			halted, other, taken = a, b, src.mem
		}
		halted.Link.(core.RemoteWriter).Halt()
		poison(taken)
		if !atSource {
			_, _ = a.writeRemote(src, dst, 0, size) // It may know of the halt, or not yet.
		}
		failed := map[*bare]bool{}
		look := func() bool {
			for _, e := range []*bare{other, halted} {
				if !failed[e] {
					e.poll()
					_, err := e.Read(make([]byte, 1))
					failed[e] = err != nil
				}
			}
			if atSource {
				r.must(bytes.IndexByte(dst.mem, poisonByte) < 0, "memory was read after Halt had returned")
			} else {
				r.must(bytes.Count(taken, []byte{poisonByte}) == size, "memory was written after Halt had returned")
			}
			return failed[halted]
		}
		linger(func() { look() })
		r.until("Read did not fail after Halt", look)
		for _, e := range append(append(a.rails, b.rails...), a, b) {
			e.close()
		}
	}
}

func checkRails(r *rig) {
	a, b := r.links()
	r.must(len(a.rails) == len(b.rails) && len(a.rails) < core.MaxRails,
		"the two sides have %d and %d rails, and the limit is %d", 1+len(a.rails), 1+len(b.rails), core.MaxRails)
	var streams []*stream
	for i, rail := range a.rails {
		// A guard's type follows from the optional interfaces of what it guards.
		assert.Equal(r, reflect.TypeOf(a.Link), reflect.TypeOf(rail.Link), "rail %d is of another kind than the first", i+1)
		s := r.stream(rail, b.rails[i], 100+i)
		r.until("a rail took no bytes", func() bool { return s.send(len(s.bytes)) })
		streams = append(streams, s)
	}
	for _, s := range streams {
		s.finish(len(s.bytes))
	}
	b.collect()
}
