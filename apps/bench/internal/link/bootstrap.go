package link

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv"
)

// maxAddr is the room for one worker's address in the round that swaps them.
const maxAddr = 512

// bootstrap joins the job only to learn the other worker's address, and connects to it directly.
func bootstrap(ctx context.Context, cfg kv.Config) (e *end, err error) {
	e = &end{ctx: ctx, gpu: cfg.GPU}
	e.prepareTransfers()
	if e.pool, err = kv.NewPool(cfg); err != nil {
		return nil, err
	}
	if cfg.GPU != nil {
		gpu, err := e.pool.GPU(*cfg.GPU)
		if err != nil {
			return nil, errors.Join(err, e.pool.Close())
		}
		cfg.Near = strings.Join(gpu.Info().NICs, ",")
	}
	e.node, err = fabric.New(fabric.Config{
		Allocator: e.pool, Providers: cfg.Providers, Job: cfg.Job, Token: cfg.Token, NoAuth: cfg.NoAuth,
		PeerTimeout: cfg.PeerTimeout, Network: cfg.Network, EagerLimit: cfg.EagerLimit, SpinTime: cfg.SpinTime, TLS: cfg.TLS, Logger: cfg.Logger,
	})
	if err != nil {
		return nil, errors.Join(err, e.pool.Close())
	}
	e.node.SetProcesses(2)
	if err = e.connect(cfg); err != nil {
		return nil, errors.Join(err, e.close())
	}
	return e, nil
}

func (e *end) connect(cfg kv.Config) error {
	w, err := kv.Join(e.ctx, cfg)
	if err != nil {
		return err
	}
	addrs, err := e.swapAddrs(w, cfg)
	// Leaving first frees what the job's links have pinned.
	if err = errors.Join(err, w.Close()); err != nil {
		return err
	}
	e.leads = w.Rank() == 0
	dialer := 1
	if addr, err := netip.ParseAddrPort(addrs[0]); err == nil && addr.Addr().IsLoopback() {
		dialer = 0
	}
	if w.Rank() == dialer {
		peer, err := e.node.Dial(e.ctx, addrs[1-dialer], fabric.DialOptions{Handler: e, Name: "the other worker"})
		e.peer.Store(peer)
		if err != nil || e.leads {
			return err
		}
		return e.tell(note{Kind: hello})
	}
	// The listener learns of the connection from its first note.
	ctx, cancel := context.WithTimeoutCause(e.ctx, cfg.JoinTimeout, errors.New("the other worker never connected"))
	defer cancel()
	for !e.noted.Load() {
		if err = e.wait(ctx); err != nil {
			return err
		}
	}
	if e.leads {
		_, err = e.expect(ctx, hello)
	}
	return err
}

func (e *end) swapAddrs(w *kv.Worker, cfg kv.Config) (addrs [2]string, err error) {
	if w.Workers() != len(addrs) {
		return addrs, core.Errorf(core.ErrInvalid, "this test runs between two workers, and the job has %d", w.Workers()).
			Fix("start the scheduler with --workers 2, and run this command twice")
	}
	own, err := e.listen(cfg)
	if err != nil {
		return addrs, err
	}
	letters := make([]int32, 2*maxAddr)
	copy(letters[w.Rank()*maxAddr:][:maxAddr], []rune(own))
	tensors := []kv.Tensor{kv.Wrap("bench addresses", letters)}
	if err = w.PushPull(e.ctx, kv.Sum, tensors, tensors); err != nil {
		return addrs, err
	}
	for i, letter := range letters {
		if letter != 0 {
			addrs[i/maxAddr] += string(letter)
		}
	}
	return addrs, nil
}

// listen listens on the route to the scheduler, and returns the address to give out.
func (e *end) listen(cfg kv.Config) (string, error) {
	host, bind := strings.Trim(cfg.Advertise, "[]"), ""
	if host == "" {
		// A UDP socket learns its route without sending anything.
		route, err := new(net.Dialer).DialContext(e.ctx, "udp", cfg.Scheduler)
		if err != nil {
			return "", err
		}
		host, _, _ = net.SplitHostPort(route.LocalAddr().String())
		bind = host
		_ = route.Close()
	}
	addr, err := e.node.Listen(e.ctx, net.JoinHostPort(bind, "0"), func(fabric.Caller) (fabric.Welcome, error) {
		return fabric.Welcome{Handler: e, Name: "the other worker"}, nil
	})
	return net.JoinHostPort(host, fmt.Sprint(addr.Port())), err
}

func (e *end) close() error {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	return errors.Join(e.node.Close(ctx), e.free(), e.pool.Close())
}
