package providertest

import (
	"context"
	"errors"
	"log/slog"
	"runtime"
	"sync"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/internal/testmem"
)

// A site stands for a process that has a provider and no fabric.
type site struct {
	rig      *rig
	memory   *testmem.Allocator
	env      core.Env
	endpoint core.Endpoint
}

func (r *rig) site(side int) *site {
	memory := r.allocator()
	return &site{rig: r, memory: memory, env: core.Env{
		Allocator: memory, Logger: slog.New(slog.DiscardHandler), Network: core.Network{Interface: r.interfaces[side]},
		Peers: 1, PeerTimeout: r.peerTimeout,
	}}
}

// openSites returns the dialer's and the listener's.
func (r *rig) openSites() (sites [2]*site) {
	for side := range sites {
		s := r.site(side)
		var err error
		s.endpoint, err = r.guard.Open(s.env)
		require.NoError(r, err, "Provider.Open")
		r.later(func() { assert.NoError(r, s.endpoint.Close(), "Endpoint.Close") })
		sites[side] = s
	}
	return sites
}

// alloc returns n zeros of the pool.
func (s *site) alloc(n int) []byte {
	b, err := s.memory.Alloc(n)
	require.NoError(s.rig, err)
	s.rig.later(func() { assert.NoError(s.rig, b.Free()) })
	return b.Bytes()
}

// A bare is one end of a link that a check calls by itself, all on one goroutine.
type bare struct {
	*site
	core.Link
	hijacked bool
	closed   bool
	rails    []*bare
	epoll    int
}

// connectSites has both sites connect. An end is nil if its side failed.
func (r *rig) connectSites(ctx context.Context, sites [2]*site, bootstraps [2]*bootstrap) (ends [2]*bare, err error) {
	var links [2]core.Link
	var errs [2]error
	var wg sync.WaitGroup
	for i, s := range sites {
		connect := s.endpoint.Connect
		_, peerRelays := sites[1-i].endpoint.(core.Relay)
		if relay, ok := s.endpoint.(core.Relay); ok && peerRelays {
			connect = relay.ConnectRelay
		}
		wg.Go(func() {
			defer close(bootstraps[i].over)
			links[i], errs[i] = connect(ctx, bootstraps[i])
		})
	}
	wg.Wait()
	for i, s := range sites {
		if errs[i] == nil {
			ends[i] = s.adopt(links[i])
			ends[i].hijacked = bootstraps[i].hijacked
		}
	}
	return ends, errors.Join(errs[:]...)
}

func (s *site) adopt(link core.Link) *bare {
	e := &bare{site: s, Link: link, epoll: -1}
	s.rig.later(e.close)
	for _, rail := range link.(core.Striped).Rails() {
		e.rails = append(e.rails, s.adopt(rail))
	}
	return e
}

// links connects two new sites.
func (r *rig) links() (dialer, listener *bare) { return r.link(r.openSites()) }

func (r *rig) link(sites [2]*site) (dialer, listener *bare) {
	ends, err := r.connectSites(r.ctx, sites, r.bootstraps())
	require.NoError(r, err, "Endpoint.Connect")
	return ends[0], ends[1]
}

func (e *bare) close() {
	if e.epoll >= 0 {
		assert.NoError(e.rig, unix.Close(e.epoll))
	}
	if !e.closed {
		assert.NoError(e.rig, e.Close(), "Link.Close")
	}
	e.closed, e.epoll = true, -1
}

func (e *bare) poll() {
	if polled, ok := e.Link.(core.Polled); ok {
		polled.Poll()
	}
}

// collect is what a process does for a link that it has no bytes to expect from.
func (e *bare) collect() {
	e.rig.must(e.read(make([]byte, 1)) == 0, "Read gave a byte that was never written")
}

func (e *bare) read(p []byte) int {
	e.poll()
	n, err := e.Read(p)
	e.rig.must(err == nil, "Read failed on a sound link: %w", err)
	return n
}

func (e *bare) write(parts ...[]byte) int {
	e.poll()
	n, err := e.Write(parts)
	e.rig.must(err == nil, "Write failed on a sound link, where a full queue must give a short count: %w", err)
	return n
}

// until calls done again and again, and fails with the complaint if that is not soon true.
func (r *rig) until(complaint string, done func() bool) {
	const spins = 200
	deadline := time.Now().Add(r.prompt)
	for tries := 0; ; tries++ {
		late := time.Now().After(deadline)
		if done() {
			return
		}
		r.must(r.ctx.Err() == nil, "the check was cut short: %w", r.ctx.Err())
		r.must(!late, "%s within %v", complaint, r.prompt)
		if tries < spins {
			runtime.Gosched()
		} else {
			time.Sleep(50 * time.Microsecond)
		}
	}
}

// linger calls f for long enough that something which must not happen would show.
func linger(f func()) {
	for range 20 {
		f()
		time.Sleep(time.Millisecond)
	}
}

// sleep uses the link as an idle process does: it calls done only after the descriptor
// has signalled. The peer acts in meanwhile, and so only while this side is asleep.
func (e *bare) sleep(event string, done func() bool, meanwhile func()) {
	polled, _ := e.Link.(core.Polled)
	if e.epoll < 0 {
		var err error
		e.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC)
		require.NoError(e.rig, err)
		watch := unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLET}
		if polled == nil {
			watch.Events |= unix.EPOLLOUT
		}
		require.NoError(e.rig, unix.EpollCtl(e.epoll, unix.EPOLL_CTL_ADD, e.Fd(), &watch), "watching Link.Fd")
	}
	for {
		if polled != nil {
			polled.Arm()
			polled.Poll()
		}
		if done() {
			return
		}
		e.rig.must(e.rig.ctx.Err() == nil, "the descriptor signals, but never for %s", event)
		e.rig.until("the descriptor did not signal "+event, func() bool {
			meanwhile()
			n, _ := unix.EpollWait(e.epoll, make([]unix.EpollEvent, 1), 0)
			return n > 0
		})
		if polled != nil {
			polled.Ack()
		}
	}
}
