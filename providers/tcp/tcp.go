// Package tcp is the provider that works everywhere.
//
// It takes over the bootstrap connection, so with one stream it needs no further port.
// That also makes it the last provider that a pair can try.
package tcp

import (
	"context"
	"log/slog"
	"sync"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/socket"
)

// New returns the provider named "tcp".
func New() core.Provider { return provider{} }

type provider struct{}

func (provider) Name() string { return "tcp" }

func (provider) Open(env core.Env) (core.Endpoint, error) {
	return &endpoint{trafficClass: env.TrafficClass, streams: max(env.Streams, 1), logger: env.Logger}, nil
}

type endpoint struct {
	trafficClass uint8
	streams      int
	logger       *slog.Logger
	warned       sync.Once
}

func (*endpoint) Close() error { return nil }

func (e *endpoint) Connect(ctx context.Context, m core.Meeting) (core.Link, error) {
	rails, err := e.moreStreams(ctx, m)
	if err != nil {
		return nil, err
	}
	fd, err := m.Hijack()
	if err != nil {
		closeAll(rails)
		return nil, err
	}
	first := e.link(fd)
	if len(rails) == 0 {
		return first, nil
	}
	return striped{first, rails}, nil
}

func (e *endpoint) link(fd int) core.Link {
	socket.SetTrafficClass(fd, e.trafficClass)
	return socket.NewLink(fd)
}
