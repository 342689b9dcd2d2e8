package ports

import (
	"net"

	"github.com/vishvananda/netlink"
)

// Routes reports whether the kernel would send from this port's address to the
// peer's through this port's interface, as RoCE requires.
func (p Port) Routes(to Address) bool {
	nic, err := net.InterfaceByName(p.Netdev)
	if err != nil {
		return false
	}
	// Hosts with several cards often route by source.
	routes, err := netlink.RouteGetWithOptions(to.ip().Unmap().AsSlice(), &netlink.RouteGetOptions{SrcAddr: p.ip().Unmap().AsSlice()})
	return err == nil && len(routes) > 0 && routes[0].LinkIndex == nic.Index
}
