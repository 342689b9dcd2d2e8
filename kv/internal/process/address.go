package process

import (
	"context"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/netif"
)

// Reachable widens an address to listen on to all of the host's, if it has the host's own name and
// that name leads only to loopback here. Debian sets hosts up that way, and others could not connect.
func (p *Process) Reachable(ctx context.Context, listen string) string {
	host, port, _ := net.SplitHostPort(listen)
	own, _ := os.Hostname()
	short := func(name string) string { name, _, _ = strings.Cut(strings.ToLower(name), "."); return name }
	if host == "" || short(host) != short(own) || short(own) == "localhost" || net.ParseIP(host) != nil {
		return listen
	}
	addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	if err != nil || slices.ContainsFunc(addrs, func(a netip.Addr) bool { return !a.IsLoopback() }) {
		return listen
	}
	p.Logger.Info("this host's name leads to loopback here, so it listens on all addresses", "name", host)
	return ":" + port
}

const rdmaClassDir = "/sys/class/infiniband"

// InterfaceAddr checks the value of --interface, and returns the first address that it
// names, IPv4 if it can. That is invalid if it names none, but only RDMA devices.
func InterfaceAddr(list string) (found netip.Addr, err error) {
	terms := netif.Terms(list)
	if len(terms) == 0 {
		return found, nil
	}
	addresses, err := netif.Addresses()
	if err != nil {
		return found, err
	}
	names := rdmaNames()
	for _, term := range terms {
		addr, known := choose(addresses, term)
		if !known && !slices.Contains(names, term) {
			for _, a := range addresses {
				names = append(names, a.Names()...)
			}
			slices.Sort(names)
			return found, core.Errorf(core.ErrInvalid, "this host has no RDMA device %q, and no such interface, alias or subnet with an address", term).
				Fix("give --interface one of: %s", strings.Join(slices.Compact(names), ", "))
		}
		if !found.IsValid() {
			found = addr
		}
	}
	return found, nil
}

// choose prefers an interface's own address to that of a VLAN or bond above it, and to
// an alias's. A term with only link-local addresses is known, and gives none.
func choose(addresses []netif.Address, term string) (best netip.Addr, known bool) {
	bestScore := -1
	for _, a := range addresses {
		if !a.Is(term) && !slices.Contains(a.Below, term) {
			continue
		}
		ip, score := a.Prefix.Addr(), 0
		for _, good := range []bool{a.Is(term), ip.Is4(), a.Alias == ""} {
			if score *= 2; good {
				score++
			}
		}
		if known = true; score > bestScore && !ip.IsLinkLocalUnicast() {
			best, bestScore = ip, score
		}
	}
	return best, known
}

// rdmaNames lists the RDMA devices, and their ports as mlx5_0:1.
func rdmaNames() (names []string) {
	devices, _ := os.ReadDir(rdmaClassDir) // A kernel without RDMA has none.
	for _, device := range devices {
		names = append(names, device.Name())
		ports, _ := os.ReadDir(filepath.Join(rdmaClassDir, device.Name(), "ports"))
		for _, port := range ports {
			names = append(names, device.Name()+":"+port.Name())
		}
	}
	return names
}
