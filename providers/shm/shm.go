// Package shm is the provider for peers on one host.
//
// Each direction has a ring, which carries messages and memory that is not the
// pool's. Each side also maps the other's pool, so pool memory is used where it
// lies. Rings and pools are memfds, passed over a Unix socket that has no file,
// so nothing is left behind. The socket then wakes a sleeping peer, and its end
// says that the peer has let go of this process's memory.
package shm

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/peerpool"
)

// New returns the provider named "shm".
func New() core.Provider { return provider{} }

type provider struct{}

func (provider) Name() string { return "shm" }

func (provider) Open(env core.Env) (core.Endpoint, error) {
	// Without /proc every peer looks local, and connecting to it decides.
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return &endpoint{pool: env.Allocator.Fd(), boot: boot, detached: map[*os.File]struct{}{}}, nil
}

type endpoint struct {
	pool int
	boot []byte // differs between hosts

	mu       sync.Mutex
	detached map[*os.File]struct{} // sockets of peers that have not let go yet
	watchers sync.WaitGroup
}

func (e *endpoint) Connect(ctx context.Context, m core.Meeting) (core.Link, error) {
	theirs, err := m.Exchange(ctx, e.boot)
	if err != nil {
		return nil, err
	}
	if len(theirs) > 0 && len(e.boot) > 0 && !bytes.Equal(theirs, e.boot) {
		return nil, core.Errorf(core.ErrUnavailable, "the peer is on another host")
	}
	l := &link{endpoint: e, socket: -1, pool: peerpool.Pool{Fd: -1}}
	if err = l.connect(ctx, m); err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

// watch takes over a socket, and calls released when its other end is closed.
func (e *endpoint) watch(socket int, released func()) {
	f := os.NewFile(uintptr(socket), "shm")
	e.mu.Lock()
	e.detached[f] = struct{}{}
	e.mu.Unlock()
	e.watchers.Go(func() {
		if _, err := io.Copy(io.Discard, f); !errors.Is(err, os.ErrDeadlineExceeded) {
			released()
		}
		e.mu.Lock()
		delete(e.detached, f)
		e.mu.Unlock()
		_ = f.Close()
	})
}

// closeGrace is how long Close waits for peers to let go. A running one needs far less.
const closeGrace = 200 * time.Millisecond

func (e *endpoint) Close() error {
	e.mu.Lock()
	for f := range e.detached {
		_ = f.SetReadDeadline(time.Now().Add(closeGrace))
	}
	e.mu.Unlock()
	e.watchers.Wait()
	return nil
}
