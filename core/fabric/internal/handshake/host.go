// Package handshake turns a TCP connection into an authenticated [Session] with links.
//
// That connection is the bootstrap connection. Follow one handshake, from [Host.Dial] to a host that listens:
//
//  1. Each side sends a greeting with its protocol version. If both ask for TLS, or either sees a public address, the rest is encrypted.
//  2. They check that the listener is the process that the dialer wants, which may be trying several addresses
//     at once. They compare job names, and each proves that it knows the job's token, the dialer first.
//  3. They introduce themselves, and the listener's [Accept] decides whether to take the caller.
//  4. The caller waits until the listener admits it, because making links is slow.
//  5. They try the providers that both allow, in the dialer's order. Each provider opens, connects
//     and carries a trial transfer, and after each of those the two sides agree on how it went.
//
// The result is a [Route]. The bootstrap connection stays open beside its links, unless the provider
// took it over. After a link has failed, [Session.Reconnect] takes steps 4 and 5 again on it.
// If it has broken too, [Session.Redial] makes another.
package handshake

import (
	"context"
	"crypto/rand"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric/internal/progress"
)

// Config is what a host's handshakes need of the node's settings.
type Config struct {
	Job, Token string
	NoAuth     bool
	TLS        *TLS
	Providers  []core.Provider
	Env        core.Env
}

// A Host makes the handshakes of one node, and owns its listeners and its providers' endpoints.
type Host struct {
	// Identity is random, and differs each time a node starts.
	Identity string

	// Fallbacks counts the handshakes in which a better provider than the chosen one failed.
	Fallbacks atomic.Int64

	// Plugged is set once a plugin has been opened.
	Plugged atomic.Bool

	// Deaf has the listeners accept no more connections.
	Deaf atomic.Bool

	cfg       Config
	providers []string      // their names
	timeout   time.Duration // of one handshake, apart from its wait for admission
	admitted  chan struct{} // has an element for each caller whose links are being made
	logged    sync.Map      // the topics that are logged only once
	tunnels   tunnels
	sessions  sync.Map // those that a dialer may rejoin: a func(Rejoin) for each id

	life    context.Context // ends at Stop
	end     context.CancelCauseFunc
	running sync.WaitGroup

	mu        sync.Mutex // orders additions to running and to listeners before Stop
	listeners []net.Listener

	openMu    sync.Mutex
	endpoints map[string]core.Endpoint
	expected  int
}

// minTimeout keeps a short peer timeout from ending a handshake while a busy machine opens a device.
const minTimeout = 15 * time.Second

// silenceLimit leaves the last eighth of the peer timeout for telling the callers.
func (cfg *Config) silenceLimit() time.Duration { return cfg.Env.PeerTimeout / 8 * 7 }

// NewHost starts nothing. A host that has been used needs Stop and then Close.
func NewHost(cfg Config) (*Host, error) {
	h := &Host{
		Identity: rand.Text(), cfg: cfg, timeout: max(cfg.silenceLimit(), minTimeout),
		admitted: make(chan struct{}, MaxAdmitted), endpoints: map[string]core.Endpoint{},
	}
	for _, p := range cfg.Providers {
		h.providers = append(h.providers, p.Name())
	}
	h.life, h.end = context.WithCancelCause(context.Background())
	return h, h.tunnels.configure(cfg.TLS)
}

// Expect sets [core.Env.Peers] for the providers that are opened from now on.
func (h *Host) Expect(peers int) {
	h.openMu.Lock()
	defer h.openMu.Unlock()
	h.expected = peers
}

// endpoint opens a provider on first use. A failure is not remembered, because a device may appear.
func (h *Host) endpoint(p core.Provider) (core.Endpoint, error) {
	h.openMu.Lock()
	defer h.openMu.Unlock()
	if e := h.endpoints[p.Name()]; e != nil {
		return e, nil
	}
	env := h.cfg.Env
	env.Peers = h.expected
	e, err := p.Open(env)
	if err == nil {
		h.endpoints[p.Name()] = e
	}
	return e, err
}

// enter adds a handshake to running, unless the host has been stopped.
func (h *Host) enter() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	err := context.Cause(h.life)
	if err == nil {
		h.running.Add(1)
	}
	return err
}

func (h *Host) firstTime(topic string) bool {
	_, logged := h.logged.LoadOrStore(topic, true)
	return !logged
}

// Stop closes the listeners, ends every handshake and waits for them. No session begins afterwards.
func (h *Host) Stop() (err error) {
	h.mu.Lock()
	h.end(progress.ErrClosed)
	h.mu.Unlock()
	for _, l := range h.listeners {
		err = errors.Join(err, l.Close())
	}
	h.running.Wait()
	return err
}

// Close is called when every link has been closed. What TLS has not sent yet may go until ctx ends.
func (h *Host) Close(ctx context.Context) (err error) {
	h.tunnels.close(ctx)
	for _, e := range h.endpoints {
		err = errors.Join(err, e.Close())
	}
	return err
}
