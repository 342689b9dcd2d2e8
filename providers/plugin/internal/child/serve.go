// Package child serves a provider to the host that started this process.
package child

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"sync"
	"sync/atomic"

	"github.com/hashicorp/go-hclog"
	goplugin "github.com/hashicorp/go-plugin"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/socket"
	"github.com/pinion-ps/pinion/providers/plugin/internal/protocol"
)

type server struct {
	goplugin.NetRPCUnsupportedPlugin
	provider       core.Provider
	host           *grpc.ClientConn
	stdout, stderr *os.File
	pool           *pool
	loop           *loop
	links          links
	handshakes     handshakes

	mu       sync.Mutex
	env      core.Env
	endpoint core.Endpoint
}

// Serve returns the process's exit status, when the host has ended or has closed the plugin.
func Serve(p core.Provider) int {
	if h := protocol.Handshake; os.Getenv(h.MagicCookieKey) != h.MagicCookieValue {
		fmt.Fprintf(os.Stderr, "This is a plugin for Pinion. Put it in a folder as pinion-provider-%s, and give that folder to --plugin-dir.\n", p.Name())
		return 2
	}
	s, err := newServer(p)
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	ended := make(chan error, 3)
	go func() { ended <- s.loop.run() }()
	go func() { ended <- awaitHost() }()
	go func() {
		goplugin.Serve(&goplugin.ServeConfig{
			HandshakeConfig: protocol.Handshake, Plugins: goplugin.PluginSet{"provider": s}, GRPCServer: goplugin.DefaultGRPCServer,
			Logger: hclog.New(&hclog.LoggerOptions{Level: hclog.Error, Output: s.stderr, DisableTime: true}),
		})
		ended <- nil
	}()
	if err = <-ended; err != nil {
		_, _ = fmt.Fprintln(s.stderr, err)
		return 1
	}
	return 0
}

func newServer(p core.Provider) (s *server, err error) {
	for fd := protocol.FdSocketDir; fd < protocol.FdEnd; fd++ {
		unix.CloseOnExec(fd)
	}
	conn, err := socket.Conn(protocol.FdHost)
	if err != nil {
		return nil, fmt.Errorf("take the host's socket: %w", err)
	}
	s = &server{provider: p, stdout: os.Stdout, stderr: os.Stderr}
	var dialed atomic.Bool
	s.host, err = grpc.NewClient("passthrough:host", grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithIdleTimeout(0),
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) {
			if dialed.Swap(true) {
				return nil, net.ErrClosed
			}
			return conn, nil
		}))
	if err != nil {
		return nil, err
	}
	s.host.Connect() // The host waits only so long for the first bytes.
	s.pool = newPool(s.host)
	s.loop, err = newLoop(&s.pool.registry)
	return s, err
}

// awaitHost returns when the host has gone. The kernel kills a plugin then,
// but not one behind a script, nor one with capabilities of its own.
func awaitHost() (err error) {
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		_, err = unix.Poll([]unix.PollFd{{Fd: protocol.FdLifeline, Events: unix.POLLRDHUP}}, -1)
	}
	return err
}

func (s *server) GRPCServer(_ *goplugin.GRPCBroker, to *grpc.Server) error {
	protocol.Offer(to, protocol.Plugin,
		protocol.Probe.Handle(s.probe), protocol.Inspect.Handle(s.inspect), protocol.Open.Handle(s.open), protocol.Close.Handle(s.close),
		protocol.Check.Handle(s.check), protocol.Connect.Handle(s.connect), protocol.Abandon.Handle(s.handshakes.abandon),
		protocol.Halt.Handle(s.halt), protocol.CloseLink.Handle(s.closeLink),
		protocol.Register.Handle(s.pool.register), protocol.Deregister.Handle(s.pool.deregister), protocol.Run.Handle(s.pool.run))
	return nil
}

func (*server) GRPCClient(context.Context, *goplugin.GRPCBroker, *grpc.ClientConn) (any, error) {
	return nil, errors.ErrUnsupported
}

func (s *server) probe(_ context.Context, env protocol.Env) (protocol.Identity, error) {
	// go-plugin has put gRPC in their place, which would lose a plugin's last words.
	os.Stdout, os.Stderr = s.stdout, s.stderr
	s.mu.Lock()
	defer s.mu.Unlock()
	s.env = core.Env{
		Allocator: s.pool, Logger: slog.New(logHandler{host: s.host, level: env.LogLevel}), Peers: env.Peers, PeerTimeout: env.PeerTimeout,
		Network: core.Network{Interface: env.Interface, Near: env.Near, TrafficClass: env.TrafficClass, ServiceLevel: env.ServiceLevel, Streams: env.Streams},
	}
	return protocol.Identity{Name: s.provider.Name(), Process: os.Getpid()}, nil
}

func (s *server) inspect(ctx context.Context, _ protocol.None) (findings protocol.Findings, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if inspector, ok := s.provider.(core.Inspector); ok {
		for _, f := range inspector.Inspect(ctx, s.env) {
			findings.List = append(findings.List, protocol.Finding(f))
		}
	}
	return findings, nil
}

func (s *server) open(context.Context, protocol.None) (none protocol.None, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.endpoint, err = s.provider.Open(s.env)
	return none, err
}

func (s *server) opened() (core.Endpoint, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.endpoint == nil {
		return nil, core.Errorf(core.ErrClosed, "the provider is not open")
	}
	return s.endpoint, nil
}

func (s *server) check(ctx context.Context, none protocol.None) (protocol.None, error) {
	endpoint, err := s.opened()
	if checker, ok := endpoint.(core.Checker); ok {
		err = checker.Check(ctx)
	}
	return none, err
}

func (s *server) close(context.Context, protocol.None) (none protocol.None, _ error) {
	endpoint, err := s.opened()
	if err != nil {
		return none, err
	}
	return none, endpoint.Close()
}
