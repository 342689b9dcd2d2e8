//go:build verbs

package ibverbs

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"regexp"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
)

// patience turns a hang into a failure. It allows for an emulated machine.
const patience = time.Minute

// memory is an allocator with one buffer, data, which is pinned on first use.
// Once that is done it makes no Go allocation. Only the kernel limits its pins.
type memory struct {
	core.Allocator // The provider and the fabric call nothing else.
	budget         int64
	data           []byte

	mu            sync.Mutex
	pin           *lease
	registrations int
}

type lease struct {
	core.Registration
	reserve []byte // nil for the lease on data
}

func (l *lease) Release() {
	if l.reserve != nil {
		_ = errors.Join(l.Close(), unix.Munmap(l.reserve))
	}
}

func mapBytes(n int) ([]byte, error) {
	return unix.Mmap(-1, 0, n, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_ANON)
}

func newMemory(t *testing.T, budget int64) *memory {
	data, err := mapBytes(core.MaxPin + 64<<10)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, unix.Munmap(data)) })
	return &memory{budget: budget, data: data}
}

func (m *memory) Budget() core.Budget {
	return core.Budget{Bytes: m.budget, PageSize: os.Getpagesize(), Node: core.NoNode}
}

func (m *memory) Charge(_ context.Context, _ core.Registrar, _ int64, create func() error) (core.Charge, error) {
	return noCharge{}, create()
}

func (m *memory) Pooled() bool { return true }

func (m *memory) Reserve(_ context.Context, r core.Registrar, n int) ([]byte, core.Lease, error) {
	mem, err := mapBytes(n)
	if err != nil {
		return nil, nil, err
	}
	registration, err := r.Register(mem)
	if err != nil {
		return nil, nil, errors.Join(core.ErrPinLimit, err, unix.Munmap(mem))
	}
	return mem, &lease{registration, mem}, nil
}

func (m *memory) Unpin(core.Registrar) {
	if m.pin != nil {
		_ = m.pin.Close()
	}
}

func (m *memory) Hold([]byte) (core.Hold, error) { return m, nil }

func (m *memory) Place([]byte) core.Place { return core.Place{} }

func (m *memory) Release() {}

func (m *memory) Pinned(core.Registrar, []byte) core.Lease { return nil }

func (m *memory) Lease(core.Registrar, []byte) (core.Lease, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.pin == nil {
		return nil, true
	}
	return m.pin, true
}

func (*memory) Locate([]byte) (core.Place, bool) { return core.Place{}, false }

func (m *memory) Pin(r core.Registrar, _ []byte) core.Lease {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.pin == nil {
		registration, err := r.Register(m.data)
		if err != nil {
			return nil
		}
		m.pin = &lease{Registration: registration}
		m.registrations++
	}
	return m.pin
}

// pinned is what the kernel charges this process, in bytes.
func pinned(t *testing.T) int {
	status, err := os.ReadFile("/proc/self/status")
	require.NoError(t, err)
	kib, err := strconv.Atoi(string(regexp.MustCompile(`VmPin:\s*(\d+)`).FindSubmatch(status)[1]))
	require.NoError(t, err)
	return kib << 10
}

// A side is an endpoint that is used without the fabric.
type side struct {
	core.Endpoint
	*memory
}

func openSide(t *testing.T, device string, budget int64) side {
	m := newMemory(t, budget)
	e, err := New().Open(core.Env{Allocator: m, Network: core.Network{Interface: device}})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, e.Close()) })
	return side{e, m}
}

// A meeting is one end of a pair of channels.
type meeting struct {
	core.Meeting // The provider calls nothing else.
	dialed       bool
	to, from     chan []byte
}

func (m meeting) Dialed() bool { return m.dialed }

func (m meeting) Addrs() (local, remote netip.AddrPort) { return local, remote }

// Trial leaves the links untouched, so that tests can count from their first message.
func (m meeting) Trial(context.Context, core.Link) error { return nil }

func (m meeting) Exchange(_ context.Context, ours []byte) ([]byte, error) {
	m.to <- ours
	if theirs, ok := <-m.from; ok {
		return theirs, nil
	}
	return nil, errors.New("the peer gave up")
}

func meet(ctx context.Context, sides [2]side) (links [2]*link, err error) {
	channels := [2]chan []byte{make(chan []byte, 2), make(chan []byte, 2)}
	var errs [2]error
	var wg sync.WaitGroup
	for i, s := range sides {
		wg.Go(func() {
			defer close(channels[i])
			var l core.Link
			l, errs[i] = s.Connect(ctx, meeting{dialed: i == 0, to: channels[i], from: channels[1-i]})
			links[i], _ = l.(*link)
		})
	}
	wg.Wait()
	return links, errors.Join(errs[:]...)
}

func connect(t *testing.T, a, b side) (*link, *link) {
	links, err := meet(t.Context(), [2]side{a, b})
	require.NoError(t, err)
	return links[0], links[1]
}

// until polls the links until done says so.
func until(t *testing.T, what string, done func() bool, links ...*link) {
	t.Helper()
	for start := time.Now(); !done(); time.Sleep(100 * time.Microsecond) {
		require.Less(t, time.Since(start), patience, "waiting for %s", what)
		for _, l := range links {
			l.Poll()
		}
	}
}

func pattern(n int) []byte {
	p := make([]byte, n)
	for i := range p {
		p[i] = byte(i % 251)
	}
	return p
}

// pass sends n bytes over a link, and checks them.
func pass(t *testing.T, from, to *link, n int) {
	t.Helper()
	want, got := pattern(n), make([]byte, n)
	sent, read := 0, 0
	until(t, "the bytes to arrive", func() bool {
		w, err := from.Write([][]byte{nil, want[sent:]})
		require.NoError(t, err)
		r, err := to.Read(got[read:])
		require.NoError(t, err)
		sent, read = sent+w, read+r
		return read == n
	}, from, to)
	require.Equal(t, want, got)
}

// brokenBy reads a link until it fails.
func brokenBy(t *testing.T, l *link) (err error) {
	t.Helper()
	until(t, "the link to fail", func() bool {
		_, err = l.Read(make([]byte, 4096))
		return err != nil
	}, l)
	return err
}

// withMemlock lowers the soft limit for the rest of the test.
func withMemlock(t *testing.T, limit uint64) {
	var old unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &old))
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: limit, Max: old.Max}))
	t.Cleanup(func() { assert.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &old)) })
}
