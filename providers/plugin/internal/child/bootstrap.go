package child

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"sync"

	"google.golang.org/grpc"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/core/socket"
	"github.com/pinion-ps/pinion/providers/plugin/internal/protocol"
)

// handshakes are those whose Connect is running.
type handshakes struct {
	abandons  sync.Map   // of context.CancelFunc, by number
	hijacking sync.Mutex // so that each takes its own socket from the lifeline
}

func (hs *handshakes) abandon(_ context.Context, which protocol.Ref) (none protocol.None, _ error) {
	// The call may have overtaken its Connect, which then finds the entry taken.
	if abandon, found := hs.abandons.LoadOrStore(which.ID, context.CancelFunc(func() {})); found {
		abandon.(context.CancelFunc)()
	}
	return none, nil
}

func (s *server) connect(ctx context.Context, request protocol.Meeting) (made protocol.Links, err error) {
	endpoint, err := s.opened()
	if err != nil {
		return made, err
	}
	ctx, abandon := context.WithCancel(ctx)
	defer abandon()
	defer s.handshakes.abandons.Delete(request.ID)
	if _, abandoned := s.handshakes.abandons.LoadOrStore(request.ID, abandon); abandoned {
		return made, context.Canceled
	}
	m := &bootstrap{request: request, all: &s.handshakes, host: s.host, life: ctx}
	ctx, cancel := protocol.Limit(ctx, request.Within)
	defer cancel()
	frames := false
	if request.Relay {
		theirs, err := m.Exchange(ctx, []byte{framesVersion})
		if err != nil {
			return made, err
		}
		frames = bytes.Equal(theirs, []byte{framesVersion})
	}
	first, err := endpoint.Connect(ctx, m)
	if err != nil {
		return made, err
	}
	return s.adopt(first, frames)
}

// A bootstrap implements [core.Meeting] by calls to the host, which has the bootstrap connection.
type bootstrap struct {
	request protocol.Meeting
	all     *handshakes
	host    *grpc.ClientConn
	life    context.Context // as in the host, an exchange outlasts its caller's deadline
}

func (m *bootstrap) Dialed() bool                          { return m.request.Dialed }
func (m *bootstrap) Secret() []byte                        { return m.request.Secret }
func (m *bootstrap) Addrs() (local, remote netip.AddrPort) { return m.request.Local, m.request.Remote }

func (m *bootstrap) Encrypted() bool { return m.request.Encrypted }

func (m *bootstrap) Encrypt(_ context.Context, conn core.Socket) (core.Socket, error) {
	_ = conn.Close()
	return nil, core.Errorf(core.ErrUnavailable, "the connection to this peer is encrypted, and a plugin cannot encrypt further ones")
}

func (m *bootstrap) Trial(ctx context.Context, link core.Link) error {
	return fabric.Trial(ctx, m, link)
}

func (m *bootstrap) Exchange(_ context.Context, ours []byte) ([]byte, error) {
	theirs, err := protocol.Exchange.Call(m.life, m.host, protocol.Bytes{Meeting: m.request.ID, Data: ours})
	if err != nil && m.life.Err() != nil {
		err = errors.New("the peer did not answer in the time allowed")
	}
	return theirs.Data, err
}

func (m *bootstrap) Hijack() (int, error) {
	m.all.hijacking.Lock()
	defer m.all.hijacking.Unlock()
	if _, err := protocol.Hijack.Call(context.Background(), m.host, protocol.Ref{ID: m.request.ID}); err != nil {
		return -1, err
	}
	fds, err := socket.ReceiveFds(protocol.FdLifeline, make([]byte, 1), 1)
	if err != nil {
		return -1, err
	}
	return fds[0], nil
}
