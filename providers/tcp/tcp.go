// Package tcp is the provider that works everywhere.
//
// It keeps the connection on which the peers met, so it needs no further port.
// That also makes it the last provider that a pair can try.
package tcp

import (
	"context"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/socket"
)

// New returns the provider named "tcp".
func New() core.Provider { return provider{} }

type provider struct{}

func (provider) Name() string { return "tcp" }

func (provider) Open(core.Env) (core.Endpoint, error) { return endpoint{}, nil }

type endpoint struct{}

func (endpoint) Close() error { return nil }

func (endpoint) Connect(_ context.Context, m core.Meeting) (core.Link, error) {
	fd, err := m.Hijack()
	if err != nil {
		return nil, err
	}
	return socket.NewLink(fd), nil
}
