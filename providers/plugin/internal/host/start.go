package host

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os/exec"
	"strconv"
	"time"

	"github.com/hashicorp/go-hclog"
	goplugin "github.com/hashicorp/go-plugin"
	"github.com/hashicorp/go-plugin/runner"
	"google.golang.org/grpc"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/providers/plugin/internal/protocol"
	"github.com/pinion-ps/pinion/providers/plugin/internal/trust"
)

const (
	// A call may hold up the host's other peers, so it gets a quarter of their timeout, or at least leastPatience.
	leastPatience = 2 * time.Second

	// loadTime is added for the start, in which the program is read from a disk.
	loadTime = 3 * time.Second

	// maxCalls limits those of a plugin that the host works on at once.
	maxCalls = 1024
)

func peerTimeout(env core.Env) time.Duration {
	return cmp.Or(env.PeerTimeout, fabric.DefaultPeerTimeout)
}

// start returns a process that has answered its probe.
func (p *provider) start(env core.Env) (*process, error) {
	running, err := p.launch(env)
	if err != nil {
		return nil, fmt.Errorf("start the plugin %q: %w", p.path, err)
	}
	if err = running.greet(); err != nil {
		running.stop()
		return nil, err
	}
	return running, nil
}

func (p *provider) launch(env core.Env) (*process, error) {
	if env.Allocator == nil {
		return nil, core.Errorf(core.ErrInvalid, "it needs an allocator")
	}
	file, err := trust.Check(p.path, p.checksums)
	if err != nil {
		return nil, err
	}
	env.Logger = cmp.Or(env.Logger, slog.New(slog.DiscardHandler)).With("plugin", p.name)
	r := &process{
		provider: p, env: env, patience: max(peerTimeout(env)/4, leastPatience),
		program: program{file: file, name: p.path, output: &output{logger: env.Logger}},
		users:   1, ended: make(chan struct{}), freed: make(chan struct{}),
	}
	r.pool.process = r
	if err = r.open(&r.program.inherited, env.Allocator.Fd()); err != nil {
		r.close()
		return nil, err
	}
	r.client = goplugin.NewClient(&goplugin.ClientConfig{
		HandshakeConfig: protocol.Handshake, Plugins: goplugin.PluginSet{}, AllowedProtocols: []goplugin.Protocol{goplugin.ProtocolGRPC},
		Logger: hclog.NewNullLogger(), SkipHostEnv: true, StartTimeout: r.patience + loadTime,
		// An idle connection would be dropped, and there is no socket to dial again.
		GRPCDialOptions: []grpc.DialOption{grpc.WithIdleTimeout(0)},
		RunnerFunc: func(_ hclog.Logger, cmd *exec.Cmd, socketDir string) (runner.Runner, error) {
			return &r.program, r.program.prepare(cmd.Env, socketDir)
		},
	})
	began := time.Now()
	_, r.unstarted = r.client.Start()
	if r.program.exited == nil {
		r.program.output.close()
		r.program.forgetSocket()
		r.close()
		return nil, core.Errorf(errors.Join(core.ErrInvalid, r.unstarted), "%w", r.unstarted).
			Fix("check that it is a program for this machine that you may run, and that TMPDIR is a folder that you may write to")
	}
	r.judgeStart(time.Since(began))
	r.closeTheirs()
	r.callbacks = grpc.NewServer(grpc.WaitForHandlers(true), grpc.MaxRecvMsgSize(protocol.MaxMessage), grpc.MaxConcurrentStreams(maxCalls))
	protocol.Offer(r.callbacks, protocol.Host,
		protocol.Exchange.Handle(r.handshakes.exchange), protocol.Hijack.Handle(r.hijack), protocol.Log.Handle(r.log),
		protocol.Budget.Handle(r.pool.budget), protocol.Reserve.Handle(r.pool.reserve), protocol.Charge.Handle(r.pool.charge),
		protocol.Release.Handle(r.pool.release), protocol.Unpin.Handle(r.pool.unpin))
	r.serving.Go(func() { _ = r.callbacks.Serve(listenFor(r.calls)) })
	go r.watch()
	return r, nil
}

// judgeStart says why go-plugin gave up, if the program's own end does not.
func (r *process) judgeStart(took time.Duration) {
	const remedy = "check that its main calls plugin.Serve"
	switch version := r.program.output.spoken(); {
	case r.unstarted == nil:
	case version == "" && took >= r.patience+loadTime:
		r.blame(core.Errorf(core.ErrPeerLost, "did not shake hands within %v", r.patience+loadTime).Fix(remedy))
	case version == "":
	case version != strconv.Itoa(protocol.Version):
		r.blame(core.Errorf(core.ErrVersion, "speaks version %.10s of the plugin protocol, and this process speaks version %d", version, protocol.Version).
			Fix("build it with this release of Pinion"))
	default:
		r.blame(core.Errorf(core.ErrPeerLost, "failed its handshake: %w", r.unstarted).Fix(remedy))
	}
}

// greet connects, and has the plugin say who it is.
func (r *process) greet() error {
	defer r.program.forgetSocket()
	if r.unstarted != nil {
		return r.condemn(nil)
	}
	late := time.AfterFunc(r.patience, func() { _ = r.condemn(r.hung("its first call")) })
	client, err := r.client.Client()
	if late.Stop(); err != nil {
		return r.broke(err)
	}
	r.conn = client.(*goplugin.GRPCClient).Conn
	level := slog.LevelDebug
	for level < slog.LevelError && !r.env.Logger.Enabled(context.Background(), level) {
		level++
	}
	n := r.env.Network
	identity, err := call(r, protocol.Probe, protocol.Env{
		Interface: n.Interface, Near: n.Near, TrafficClass: n.TrafficClass, ServiceLevel: n.ServiceLevel, Streams: n.Streams,
		Peers: r.env.Peers, PeerTimeout: r.env.PeerTimeout, LogLevel: level,
	})
	if err == nil && (identity.Name != r.provider.name || identity.Process <= 0) {
		return r.condemn(core.Errorf(core.ErrInvalid, "says that it is the provider %.40q", identity.Name).
			Fix("name the file pinion-provider-NAME, with the provider's own name"))
	}
	r.pid.Store(int64(identity.Process))
	return err
}

func (r *process) log(ctx context.Context, record protocol.Record) (none protocol.None, _ error) {
	var attrs []slog.Attr
	for a := record.Attrs; len(a) >= 2; a = a[2:] {
		attrs = append(attrs, slog.String(a[0], a[1]))
	}
	r.env.Logger.LogAttrs(ctx, record.Level, record.Message, attrs...)
	return none, nil
}
