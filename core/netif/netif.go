// Package netif lists this host's addresses, and matches them against what users
// give to --interface, so that every provider reads that setting alike.
package netif

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

// netDir is where sysfs describes the network interfaces.
const netDir = "/sys/class/net"

// An Address is one address of a network interface.
type Address struct {
	Prefix    netip.Prefix // the address, and the length of its subnet
	Interface string
	Alias     string   // such as eth0:0, or empty
	Below     []string // the interfaces under a VLAN or a bond
	Down      bool     // the interface has been turned off
}

// Addresses lists those of every interface.
func Addresses() ([]Address, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, fmt.Errorf("list the network interfaces: %w", err)
	}
	// Package net leaves out the aliases.
	dump, err := syscall.NetlinkRIB(syscall.RTM_GETADDR, syscall.AF_UNSPEC)
	var messages []syscall.NetlinkMessage
	if err == nil {
		messages, err = syscall.ParseNetlinkMessage(dump)
	}
	if err != nil {
		return nil, fmt.Errorf("list the network addresses: %w", err)
	}
	var found []Address
	for _, m := range messages {
		a, index := fromMessage(&m)
		if i := slices.IndexFunc(interfaces, func(i net.Interface) bool { return i.Index == index }); i >= 0 && a.Prefix.IsValid() {
			if a.Interface = interfaces[i].Name; a.Alias == a.Interface {
				a.Alias = ""
			}
			a.Below, a.Down = Below(netDir, a.Interface), interfaces[i].Flags&net.FlagUp == 0
			found = append(found, a)
		}
	}
	return found, nil
}

func fromMessage(m *syscall.NetlinkMessage) (a Address, index int) {
	if m.Header.Type != syscall.RTM_NEWADDR || len(m.Data) < syscall.SizeofIfAddrmsg {
		return a, 0
	}
	attributes, _ := syscall.ParseNetlinkRouteAttr(m) // Without them there is no address.
	for _, attribute := range attributes {
		// On a point-to-point link, IFA_ADDRESS is the other end's.
		switch kind := attribute.Attr.Type; {
		case kind == syscall.IFA_LABEL:
			a.Alias = string(bytes.TrimRight(attribute.Value, "\x00"))
		case kind == syscall.IFA_LOCAL || kind == syscall.IFA_ADDRESS && !a.Prefix.IsValid():
			ip, _ := netip.AddrFromSlice(attribute.Value)
			a.Prefix = netip.PrefixFrom(ip, int(m.Data[1]))
		}
	}
	return a, int(binary.NativeEndian.Uint32(m.Data[4:]))
}

// Below lists the interfaces that carry the traffic of the named one, however deep.
func Below(classDir, name string) (below []string) {
	for next := []string{name}; len(next) > 0; next = next[1:] {
		entries, _ := os.ReadDir(filepath.Join(classDir, next[0])) // Without sysfs, none is known.
		for _, e := range entries {
			if lower, ok := strings.CutPrefix(e.Name(), "lower_"); ok && !slices.Contains(below, lower) {
				below, next = append(below, lower), append(next, lower)
			}
		}
	}
	return below
}

// Public is false for loopback, link-local and private addresses, and for those that RFC 6598 shares among a carrier's customers.
func Public(a netip.Addr) bool {
	a, shared := a.Unmap(), netip.PrefixFrom(netip.AddrFrom4([4]byte{100, 64}), 10)
	return !a.IsLoopback() && !a.IsLinkLocalUnicast() && !a.IsPrivate() && !shared.Contains(a)
}

// Terms splits the value of --interface.
func Terms(list string) []string { return strings.Fields(strings.ReplaceAll(list, ",", " ")) }

// Is reports whether a term is a's interface, its alias, the address itself, or a subnet that has it.
func (a Address) Is(term string) bool {
	if subnet, err := netip.ParsePrefix(term); err == nil {
		return subnet.Contains(a.Prefix.Addr())
	}
	if ip, err := netip.ParseAddr(strings.Trim(term, "[]")); err == nil {
		return ip.Unmap().WithZone("") == a.Prefix.Addr()
	}
	return term != "" && (term == a.Interface || term == a.Alias)
}

// Names lists the terms that a user is told of: the interface, the alias and the subnet.
func (a Address) Names() []string {
	names := []string{a.Interface}
	if a.Alias != "" {
		names = append(names, a.Alias)
	}
	if a.Prefix.IsValid() && !a.Prefix.Addr().IsLinkLocalUnicast() {
		names = append(names, a.Prefix.Masked().String())
	}
	return names
}
