package kv

import (
	"context"
	"encoding/json"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// listenAsServer listens, and returns the address to give to clients; see [wire.Join].
func (s *Service) listenAsServer(ctx context.Context, scheduler *fabric.Peer) (string, error) {
	route, _ := scheduler.Addrs()
	host := route.Addr()
	if addr, err := interfaceAddr(s.cfg.Interface); err != nil {
		return "", err
	} else if addr.IsValid() {
		host = addr
	}
	var greeting wire.Greeting
	_ = json.Unmarshal(scheduler.Info(), &greeting) // Without it, the server listens on less.

	listen := s.cfg.Listen
	switch {
	case listen != "":
	case s.cfg.Advertise != "" || host.IsLoopback() && greeting.Everywhere:
		// A server beside its scheduler must be within reach of whoever reaches that.
		listen = ":0"
	default:
		listen = netip.AddrPortFrom(host, 0).String()
	}
	var err error
	if s.addr, err = s.node.Listen(ctx, listen, s.accept); err != nil {
		return "", err
	}
	port := strconv.Itoa(int(s.addr.Port()))
	switch _, _, err = net.SplitHostPort(s.cfg.Advertise); {
	case err == nil:
		return s.cfg.Advertise, nil
	case s.cfg.Advertise != "":
		return net.JoinHostPort(strings.Trim(s.cfg.Advertise, "[]"), port), nil
	case !s.addr.Addr().IsUnspecified():
		return s.addr.String(), nil
	case host.IsLoopback():
		return ":" + port, nil
	}
	return net.JoinHostPort(host.String(), port), nil
}

// interfaceAddr returns the address of a network interface, IPv4 if it has one.
// It is invalid if name is empty or an RDMA device's, which is left to the provider.
func interfaceAddr(name string) (found netip.Addr, err error) {
	if name == "" {
		return found, nil
	}
	if _, err = os.Stat(filepath.Join("/sys/class/infiniband", name)); err == nil {
		return found, nil
	}
	interfaces, err := net.Interfaces()
	if err != nil {
		return found, err
	}
	var usable []string
	for _, nic := range interfaces {
		addrs, _ := nic.Addrs()
		var best netip.Addr
		for _, a := range addrs {
			prefix, err := netip.ParsePrefix(a.String())
			if addr := prefix.Addr(); err == nil && !addr.IsLinkLocalUnicast() && (!best.IsValid() || addr.Is4() && !best.Is4()) {
				best = addr
			}
		}
		if best.IsValid() && nic.Name == name {
			return best, nil
		}
		if best.IsValid() {
			usable = append(usable, nic.Name)
		}
	}
	return found, core.Errorf(core.ErrInvalid, "this host has no RDMA device %q, and no such interface with an address", name).
		Fix("give --interface one of: %s", strings.Join(usable, ", "))
}
