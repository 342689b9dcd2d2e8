package server

import (
	"context"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/control"
	"github.com/pinion-ps/pinion/kv/internal/process"
)

// Addresses say where a server listens, and how others reach it. Package kv documents them.
type Addresses struct{ Listen, Advertise, Interface string }

// Listen returns the address that the server got, and the one to give to clients; see [wire.ServerState].
func (s *Server) Listen(ctx context.Context, a Addresses, scheduler control.Transport, accept fabric.Accept) (at netip.AddrPort, advertised string, err error) {
	host, err := process.InterfaceAddr(a.Interface)
	if err != nil {
		return at, "", err
	}
	route, _, everywhere := scheduler.Route()
	if !host.IsValid() {
		host = route.Addr()
	}
	listen := s.Reachable(ctx, a.Listen)
	switch {
	case listen != "":
	case a.Advertise != "" || host.IsLoopback() && everywhere:
		// A server beside its scheduler must be within reach of whoever reaches that.
		listen = ":0"
	default:
		listen = netip.AddrPortFrom(host, 0).String()
	}
	if at, err = s.Node.Listen(ctx, listen, accept); err != nil {
		return at, "", err
	}
	port := strconv.Itoa(int(at.Port()))
	switch _, _, noPort := net.SplitHostPort(a.Advertise); {
	case noPort == nil:
		return at, a.Advertise, nil
	case a.Advertise != "":
		return at, net.JoinHostPort(strings.Trim(a.Advertise, "[]"), port), nil
	case !at.Addr().IsUnspecified():
		return at, at.String(), nil
	case host.IsLoopback():
		return at, ":" + port, nil
	}
	return at, net.JoinHostPort(host.String(), port), nil
}
