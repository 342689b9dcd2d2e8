// Package unixsock is a provider for Pinion that joins peers on one host by a Unix socket.
// It is an example, which docs/write-a-provider.md builds step by step.
package unixsock

import (
	"context"

	"github.com/pinion-ps/pinion/core"
)

// New returns the provider named "unix".
func New() core.Provider { return provider{} }

type provider struct{}

func (provider) Name() string { return "unix" }

// Open is where a provider for a device would load its driver and make its queues.
func (provider) Open(core.Env) (core.Endpoint, error) { return endpoint{}, nil }

type endpoint struct{}

func (endpoint) Close() error { return nil }

func (endpoint) Connect(ctx context.Context, m core.Meeting) (core.Link, error) {
	if m.Dialed() {
		return dial(ctx, m)
	}
	return accept(ctx, m)
}
