package host

import (
	"context"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/socket"
	"github.com/pinion-ps/pinion/providers/plugin/internal/protocol"
)

// overtime is how long past its deadline a provider may go on exchanging, to tell the peer how it went.
const overtime = time.Second

// handshakes are those for which the plugin is making links.
type handshakes struct {
	last atomic.Uint64
	open sync.Map // of *bootstrap, by number
}

type bootstrap struct {
	mu sync.Mutex
	core.Meeting
	over    bool
	failure error // of an exchange
}

func (hs *handshakes) with(id uint64, f func(*bootstrap) error) error {
	if found, ok := hs.open.Load(id); ok {
		m := found.(*bootstrap)
		m.mu.Lock()
		defer m.mu.Unlock()
		if !m.over {
			return f(m)
		}
	}
	return core.Errorf(core.ErrClosed, "the handshake is over")
}

func (hs *handshakes) exchange(ctx context.Context, ours protocol.Bytes) (theirs protocol.Bytes, err error) {
	err = hs.with(ours.Meeting, func(m *bootstrap) error {
		theirs.Data, m.failure = m.Exchange(ctx, ours.Data)
		return m.failure
	})
	return theirs, err
}

func (r *process) hijack(_ context.Context, which protocol.Ref) (protocol.None, error) {
	return protocol.None{}, r.handshakes.with(which.ID, func(m *bootstrap) error {
		fd, err := m.Hijack()
		if err != nil {
			return err
		}
		defer socket.CloseAll(fd)
		return os.NewSyscallError("pass the socket", unix.Sendmsg(r.lifeline, []byte{0}, unix.UnixRights(fd), nil, unix.MSG_NOSIGNAL|unix.MSG_DONTWAIT))
	})
}

func (r *process) connect(ctx context.Context, with core.Meeting, relay bool) (core.Link, error) {
	m, request := &bootstrap{Meeting: with}, protocol.Meeting{
		ID: r.handshakes.last.Add(1), Dialed: with.Dialed(), Secret: with.Secret(), Within: protocol.Within(ctx), Relay: relay,
	}
	request.Local, request.Remote = with.Addrs()
	if e, ok := with.(core.Encrypter); ok {
		request.Encrypted = e.Encrypted()
	}
	r.handshakes.open.Store(request.ID, m)
	made, err := r.await(ctx, request)
	r.handshakes.open.Delete(request.ID)
	// An exchange may still be under way, and the caller is about to use the bootstrap connection.
	m.mu.Lock()
	m.over = true
	m.mu.Unlock()
	switch {
	case err == nil:
		return r.adopt(made.List)
	case m.failure != nil && r.err() == nil:
		return nil, &core.Error{Kind: m.failure, Cause: err}
	}
	return nil, err
}

// await calls Connect. Even after ctx has ended it waits for the answer, which may name links that must be closed.
func (r *process) await(ctx context.Context, request protocol.Meeting) (protocol.Links, error) {
	waiting, giveUp := context.WithCancel(context.Background())
	defer giveUp()
	answered := make(chan struct{})
	var watcher sync.WaitGroup
	pause := func(d time.Duration) bool {
		select {
		case <-answered:
			return false
		case <-time.After(d):
			return true
		}
	}
	watcher.Go(func() {
		defer giveUp()
		select {
		case <-answered:
			return
		case <-ctx.Done():
		}
		if errors.Is(ctx.Err(), context.DeadlineExceeded) && !pause(overtime) {
			return
		}
		if _, _ = call(r, protocol.Abandon, protocol.Ref{ID: request.ID}); pause(r.patience) {
			_ = r.condemn(r.hung(protocol.Connect.Name()))
		}
	})
	made, err := protocol.Connect.Call(waiting, r.conn, request)
	close(answered)
	if watcher.Wait(); errors.Is(err, protocol.ErrBroken) {
		err = r.broke(err)
	}
	return made, err
}
