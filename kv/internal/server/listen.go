package server

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/core/netif"
	"github.com/pinion-ps/pinion/kv/internal/control"
	"github.com/pinion-ps/pinion/kv/internal/process"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// Addresses say where a server listens, and how others reach it. Package kv documents them.
type Addresses struct{ Listen, Advertise, Interface string }

// Listen returns the address that the server got, and its offer to clients; see [wire.ServerState].
func (s *Server) Listen(ctx context.Context, a Addresses, scheduler control.Transport, accept fabric.Accept) (at netip.AddrPort, offer string, err error) {
	named, err := process.InterfaceAddrs(a.Interface)
	if err != nil {
		return at, "", err
	}
	route, remote, everywhere := scheduler.Route()
	listen := s.Reachable(ctx, a.Listen)
	switch {
	case listen != "":
	case a.Advertise == "" && len(named) > 0:
		return s.listenOnEach(ctx, named, accept)
	case a.Advertise == "" && route.Addr().IsLoopback() && !everywhere:
		// The scheduler is out of other hosts' reach, so the server has no cause to be within it.
		return s.listenOnEach(ctx, []netip.Addr{route.Addr()}, accept)
	case a.Advertise == "" && s.Member.Token == "" && route.IsValid() && !everywhere:
		// With no token to guard it, it opens no port to the internet that the job does not already use.
		exposed := func(ip netip.Addr) bool { return ip != route.Addr() && netif.Public(ip) }
		return s.listenOnEach(ctx, slices.DeleteFunc(process.HostAddrs(route.Addr()), exposed), accept)
	default:
		listen = ":0"
	}
	if at, err = s.Node.Listen(ctx, listen, accept); err != nil {
		return at, "", err
	}
	addrs := a.chosen(at, named)
	if addrs == nil {
		addrs = everyAddr(at, route.Addr(), route.Addr() == remote.Addr())
	}
	if a.Listen == "" && a.Advertise == "" && route.IsValid() && !route.Addr().IsLoopback() {
		at = netip.AddrPortFrom(route.Addr(), at.Port()) // A script can pass this on, which it cannot do with [::].
	}
	return at, wire.Offer(addrs...), nil
}

// Shared is the offer of a server that listens at its scheduler's address, which every member has already reached.
func (a Addresses) Shared(at netip.AddrPort) (string, error) {
	named, err := process.InterfaceAddrs(a.Interface)
	if a.Advertise == "" && !at.Addr().IsUnspecified() {
		return wire.SchedulersAddr, err
	}
	return wire.Offer(append(a.chosen(at, named), wire.SchedulersAddr)...), err
}

// listenOnEach passes over an address after the first that cannot be used, as one of IPv6 cannot for its first seconds.
func (s *Server) listenOnEach(ctx context.Context, hosts []netip.Addr, accept fabric.Accept) (first netip.AddrPort, offer string, err error) {
	var addrs []string
	for i, host := range hosts[:min(len(hosts), wire.MaxOffered)] {
		at, err := s.Node.Listen(ctx, netip.AddrPortFrom(host, 0).String(), accept)
		if i == 0 && err != nil {
			return at, "", err
		}
		if i == 0 {
			first = at
		}
		if err == nil {
			addrs = append(addrs, at.String())
		}
	}
	return first, wire.Offer(addrs...), nil
}

// chosen gives the addresses to which the settings narrow a listener, or nil if they leave it all.
func (a Addresses) chosen(at netip.AddrPort, named []netip.Addr) []string {
	switch _, _, noPort := net.SplitHostPort(a.Advertise); {
	case noPort == nil:
		return []string{a.Advertise}
	case a.Advertise != "":
		return []string{net.JoinHostPort(strings.Trim(a.Advertise, "[]"), strconv.Itoa(int(at.Port())))}
	case !at.Addr().IsUnspecified():
		return []string{at.String()}
	}
	return withPort(named, at.Port())
}

// everyAddr starts with the address on the route to the scheduler. A server beside its scheduler is also
// wherever a client has found that, which may be an address that only a NAT knows.
func everyAddr(at netip.AddrPort, route netip.Addr, besideScheduler bool) []string {
	addrs := withPort(process.HostAddrs(route), at.Port())
	onSchedulersHost := ":" + strconv.Itoa(int(at.Port()))
	switch {
	case route.IsLoopback() || len(addrs) == 0:
		return slices.Insert(addrs, 0, onSchedulersHost)
	case besideScheduler:
		return slices.Insert(addrs, 1, onSchedulersHost)
	}
	return addrs
}

func withPort(hosts []netip.Addr, port uint16) (addrs []string) {
	for _, host := range hosts {
		addrs = append(addrs, netip.AddrPortFrom(host, port).String())
	}
	return addrs
}
