// Package host is the provider that stands for a plugin, in the process that loads it.
package host

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/plugin/internal/protocol"
	"github.com/pinion-ps/pinion/providers/plugin/internal/trust"
)

type provider struct {
	name, path string
	checksums  *trust.Checksums

	mu      sync.Mutex
	failure error // of the last process
	retryAt time.Time
}

// New returns the provider of the plugin at an absolute path. checksums may be nil.
func New(name, path string, checksums *trust.Checksums) core.Provider {
	return &provider{name: name, path: path, checksums: checksums}
}

func (p *provider) Name() string { return p.name }

func (p *provider) Inspect(_ context.Context, env core.Env) []core.Finding {
	found := []core.Finding{{Subject: p.name, Text: fmt.Sprintf("the plugin %q", p.path)}}
	running, err := p.start(env)
	if err != nil {
		return found // The trial transfer says why.
	}
	defer running.stop()
	findings, _ := call(running, protocol.Inspect, protocol.None{})
	for _, f := range findings.List {
		found = append(found, core.Finding(f))
	}
	return found
}

func (p *provider) Open(env core.Env) (core.Endpoint, error) {
	running, err := p.open(env)
	if err != nil {
		return nil, err
	}
	return &endpoint{provider: p, env: env, running: running}, nil
}

// open starts the plugin, unless it failed a moment ago.
func (p *provider) open(env core.Env) (*process, error) {
	p.mu.Lock()
	failure, due := p.failure, time.Now().After(p.retryAt)
	p.mu.Unlock()
	if !due {
		return nil, failure
	}
	running, err := p.start(env)
	if err == nil {
		if _, err = call(running, protocol.Open, protocol.None{}); err != nil {
			running.stop()
		}
	}
	if err != nil {
		p.failed(env, err)
		return nil, err
	}
	return running, nil
}

// failed keeps the plugin from starting for a peer timeout. Its peers then fail over
// to another provider, and do not each wait for it to fail again.
func (p *provider) failed(env core.Env, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.failure, p.retryAt = err, time.Now().Add(peerTimeout(env))
}

type endpoint struct {
	provider *provider
	env      core.Env

	mu      sync.Mutex
	running *process // nil if the last one failed
}

var _ core.Relay = (*endpoint)(nil)

func (e *endpoint) Connect(ctx context.Context, m core.Meeting) (core.Link, error) {
	return e.connect(ctx, m, false)
}

func (e *endpoint) ConnectRelay(ctx context.Context, m core.Meeting) (core.Link, error) {
	return e.connect(ctx, m, true)
}

func (e *endpoint) connect(ctx context.Context, m core.Meeting, relay bool) (core.Link, error) {
	running, err := e.process()
	if err != nil {
		return nil, err
	}
	defer running.release()
	return running.connect(ctx, m, relay)
}

func (e *endpoint) Check(context.Context) error {
	running, err := e.process()
	if err != nil {
		return err
	}
	defer running.release()
	_, err = call(running, protocol.Check, protocol.None{})
	return err
}

// process returns one that runs, which the caller releases.
func (e *endpoint) process() (_ *process, err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.running == nil || !e.running.hold() {
		if e.running, err = e.provider.open(e.env); err != nil {
			return nil, err
		}
		if !e.running.hold() {
			return nil, e.running.err()
		}
	}
	return e.running, nil
}

func (e *endpoint) Close() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.running == nil {
		return nil
	}
	defer e.running.stop()
	return undo(e.running, protocol.Close, protocol.None{})
}
