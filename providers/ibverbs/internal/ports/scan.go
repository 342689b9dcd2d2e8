package ports

import (
	"bytes"
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/Mellanox/rdmamap"
)

const (
	// maxGIDs is as far as a queue pair's one-byte index reaches.
	maxGIDs = 256

	// maxGap ends the reading of a GID table. The kernel fills a table from its
	// start, so it has short holes and a long empty tail.
	maxGap = 32
)

// A Port is one address of an active port.
type Port struct {
	Address
	Device   string
	Number   int
	GIDIndex int
	Netdev   string // may be empty on InfiniBand

	rate float64      // in Gb/s
	ips  []netip.Addr // by which TCP reaches the same port
}

// String names the port and its address.
func (p Port) String() string { return fmt.Sprintf("%s:%d (%s)", p.Device, p.Number, p.Address) }

// Names lists what a user may call the port.
func (p Port) Names() []string {
	names := []string{p.Device, fmt.Sprintf("%s:%d", p.Device, p.Number)}
	if p.Netdev != "" {
		names = append(names, p.Netdev)
	}
	return names
}

// Has tells whether ip leads to this port.
func (p Port) Has(ip netip.Addr) bool { return slices.Contains(p.ips, ip.Unmap().WithZone("")) }

// Devices names the RDMA devices that the kernel has.
func Devices() []string { return slices.Sorted(slices.Values(rdmamap.GetRdmaDeviceList())) }

// Scan lists the usable addresses of the given devices, best first.
func Scan(devices []string) []Port {
	// Without the list, RoCE addresses still work. Only their subnets are unknown.
	interfaces, _ := net.Interfaces()
	return machine{rdmamap.RdmaClassDir, rdmamap.GetPorts, interfaces, prefixes}.scan(devices)
}

// A machine is what the kernel says of its devices and its network.
type machine struct {
	class      string // the devices' directory in sysfs
	ports      func(device string) []string
	interfaces []net.Interface
	prefixes   func(net.Interface) []netip.Prefix
}

func (m machine) scan(devices []string) []Port {
	var found []Port
	for _, device := range devices {
		dir := filepath.Join(m.class, device)
		// Other node types, such as iWARP's, cannot connect a queue pair by hand.
		if !strings.HasSuffix(read(dir, "node_type"), ": CA") {
			continue
		}
		for _, name := range m.ports(device) {
			if number, err := strconv.Atoi(name); err == nil {
				port := Port{Device: device, Number: number}
				found = append(found, m.scanPort(filepath.Join(dir, "ports", name), port)...)
			}
		}
	}
	slices.SortFunc(found, func(a, b Port) int {
		return cmp.Or(b.grade()-a.grade(), cmp.Compare(b.rate, a.rate),
			cmp.Compare(a.Device, b.Device), a.Number-b.Number, a.GIDIndex-b.GIDIndex)
	})
	return slices.DeleteFunc(found, func(p Port) bool { return !p.Valid() })
}

func (m machine) scanPort(dir string, port Port) []Port {
	if !strings.HasSuffix(read(dir, "state"), ": ACTIVE") {
		return nil
	}
	rate, _, _ := strings.Cut(read(dir, "rate"), " ")
	port.rate, _ = strconv.ParseFloat(rate, 64) // An unknown rate sorts last.
	if read(dir, "link_layer") == "InfiniBand" {
		return m.scanInfiniBand(dir, port)
	}
	var found []Port
	for index, last := 0, 0; index < maxGIDs && index-last <= maxGap; index++ {
		name := strconv.Itoa(index)
		gid, err := netip.ParseAddr(read(dir, "gids", name))
		if err != nil || gid.IsUnspecified() {
			continue
		}
		last = index
		p := port
		switch read(dir, "gid_attrs/types", name) {
		case "RoCE v2":
			p.Kind = RoCEv2
		case "IB/RoCE v1":
			p.Kind = RoCEv1
		default:
			continue // It belongs to another network namespace, or was just removed.
		}
		p.GID, p.GIDIndex, p.ips = gid.As16(), index, []netip.Addr{gid.Unmap()}
		p.Netdev = read(dir, "gid_attrs/ndevs", name)
		if i := slices.IndexFunc(m.interfaces, func(i net.Interface) bool { return i.Name == p.Netdev }); i >= 0 {
			for _, prefix := range m.prefixes(m.interfaces[i]) {
				if ip := prefix.Addr(); ip == gid.Unmap() {
					p.SubnetBits = uint8(128 - ip.BitLen() + prefix.Bits())
				}
			}
		}
		found = append(found, p)
	}
	return found
}

func (m machine) scanInfiniBand(dir string, p Port) []Port {
	lid, err := strconv.ParseUint(read(dir, "lid"), 0, 16)
	if err != nil {
		return nil
	}
	gid, err := netip.ParseAddr(read(dir, "gids/0"))
	if err != nil {
		return nil
	}
	p.Address = Address{Kind: InfiniBand, GID: gid.As16(), LID: uint16(lid), SubnetBits: 64}
	for _, i := range m.interfaces {
		// The hardware address of an IPoIB interface ends in its port's GUID.
		if len(i.HardwareAddr) == 20 && bytes.HasSuffix(i.HardwareAddr, p.GID[8:]) {
			p.Netdev = cmp.Or(p.Netdev, i.Name)
			for _, prefix := range m.prefixes(i) {
				p.ips = append(p.ips, prefix.Addr())
			}
		}
	}
	return []Port{p}
}

func prefixes(i net.Interface) []netip.Prefix {
	addrs, _ := i.Addrs() // An interface that has just gone has none.
	var found []netip.Prefix
	for _, addr := range addrs {
		if prefix, err := netip.ParsePrefix(addr.String()); err == nil {
			found = append(found, prefix)
		}
	}
	return found
}

// read gives the text of a sysfs file, or nothing if it is unreadable.
func read(path ...string) string {
	text, _ := os.ReadFile(filepath.Join(path...))
	return string(bytes.TrimSpace(text))
}
