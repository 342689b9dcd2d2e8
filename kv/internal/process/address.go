package process

import (
	"cmp"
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

// Host is the same for the processes that can share memory: those of one kernel and one network namespace.
func Host() string {
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // Without /proc, the name has to do.
	namespace, _ := os.Readlink("/proc/self/ns/net")
	if len(boot) == 0 {
		namespace, _ = os.Hostname()
	}
	return strings.TrimSpace(string(boot)) + namespace
}

const rdmaClassDir = "/sys/class/infiniband"

// HostAddrs lists the addresses at which other hosts may reach this one. The first is route, unless that is
// loopback, and the second is of the other family, so that a list that must be cut short still has both.
func HostAddrs(route netip.Addr) (found []netip.Addr) {
	if route.IsValid() && !route.IsLoopback() {
		found = append(found, route)
	}
	addresses, _ := netif.Addresses() // Where netlink is forbidden, the route has to do.
	for _, a := range addresses {
		if ip := a.Prefix.Addr(); ip.IsGlobalUnicast() && !a.Down && !slices.Contains(found, ip) {
			found = append(found, ip)
		}
	}
	if i := slices.IndexFunc(found, func(ip netip.Addr) bool { return ip.Is4() != found[0].Is4() }); i > 1 {
		found[1], found[i] = found[i], found[1]
	}
	return found
}

// InterfaceAddrs checks the value of --interface, and returns the addresses that it names, best first.
// There are none if it names only RDMA devices.
func InterfaceAddrs(list string) (found []netip.Addr, err error) {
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
		addrs, known := choose(addresses, term)
		if !known && !slices.Contains(names, term) {
			for _, a := range addresses {
				names = append(names, a.Names()...)
			}
			slices.Sort(names)
			return found, core.Errorf(core.ErrInvalid, "this host has no RDMA device %q, and no such interface, alias or subnet with an address", term).
				Fix("give --interface one of: %s", strings.Join(slices.Compact(names), ", "))
		}
		found = append(found, slices.DeleteFunc(addrs, func(ip netip.Addr) bool { return slices.Contains(found, ip) })...)
	}
	return found, nil
}

// choose gives a term's own addresses, or if it has none those of a VLAN or bond above it. IPv4 comes first,
// and an alias's after its interface's. A term with only link-local addresses is known, and gives none.
func choose(addresses []netif.Address, term string) (found []netip.Addr, known bool) {
	var own, above []netif.Address
	for _, a := range addresses {
		known = known || a.Is(term) || slices.Contains(a.Below, term)
		switch {
		case a.Prefix.Addr().IsLinkLocalUnicast():
		case a.Is(term):
			own = append(own, a)
		case slices.Contains(a.Below, term):
			above = append(above, a)
		}
	}
	if own == nil {
		own = above
	}
	slices.SortStableFunc(own, func(a, b netif.Address) int {
		return cmp.Or(cmp.Compare(a.Prefix.Addr().BitLen(), b.Prefix.Addr().BitLen()), cmp.Compare(a.Alias, b.Alias))
	})
	for _, a := range own {
		found = append(found, a.Prefix.Addr())
	}
	return found, known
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
