// Package tcp is the provider that works everywhere.
//
// It keeps the connection on which the peers met, so it needs no further port.
// That also makes it the last provider that a pair can try.
package tcp

import (
	"context"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/socket"
)

// New returns the provider named "tcp".
func New() core.Provider { return provider{} }

type provider struct{}

func (provider) Name() string { return "tcp" }

func (provider) Open(env core.Env) (core.Endpoint, error) {
	return endpoint{int(env.TrafficClass)}, nil
}

type endpoint struct{ trafficClass int }

func (endpoint) Close() error { return nil }

func (e endpoint) Connect(_ context.Context, m core.Meeting) (core.Link, error) {
	local, remote := m.Addrs()
	fd, err := m.Hijack()
	if err != nil {
		return nil, err
	}
	if local.Addr() == remote.Addr() || remote.Addr().IsLoopback() {
		// Within a host there is no network to congest, and a default that paces, such as
		// BBR, slows a round by a third. Any user may choose Reno; a refusal costs only speed.
		_ = unix.SetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno")
	}
	if e.trafficClass != 0 {
		// A socket may be of either family, whatever its addresses, and one of these fits it.
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_TOS, e.trafficClass)
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_TCLASS, e.trafficClass)
	}
	return socket.NewLink(fd), nil
}
