package ports

import (
	"bytes"
	"cmp"
	"fmt"
	"math"
	"net/netip"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/Mellanox/rdmamap"
	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/netif"
)

const (
	// maxGIDs is as far as a queue pair's one-byte index reaches.
	maxGIDs = 256

	// spreadFrom is the rate from which one flow over Ethernet is likely to share a path with another, in Gb/s.
	// A second queue pair gets a path of its own through the switches.
	spreadFrom = 100

	// localDistance is the kernel's figure for a NUMA node's distance from itself.
	localDistance = 10
)

// A Port is one address of an active port.
type Port struct {
	Address
	DeviceName     string
	Number         int
	GIDIndex       int
	PartitionIndex int
	Netdev         string // may be empty on InfiniBand
	Members        int    // how many queue pairs keep it busy, such as one for each member of the bond under Netdev

	addresses []netif.Address // by which TCP reaches the same port
	below     []string        // see [netif.Below]
}

// String names the port and its address.
func (p Port) String() string { return fmt.Sprintf("%s:%d (%s)", p.DeviceName, p.Number, p.Address) }

// Has tells whether ip leads to this port.
func (p Port) Has(ip netip.Addr) bool { return ip.IsValid() && p.is(ip.String()) }

// Devices names the RDMA devices that the kernel has.
func Devices() []string { return slices.Sorted(slices.Values(rdmamap.GetRdmaDeviceList())) }

// A Machine is what the kernel says of its devices and its network.
type Machine struct {
	sysfs     string
	ports     func(device string) []string
	addresses []netif.Address
}

// Hardware is Host without the network's addresses, which only Scan needs.
func Hardware() Machine { return Machine{sysfs: "/sys", ports: rdmamap.GetPorts} }

// Host describes this machine as it is now.
func Host() Machine {
	m := Hardware()
	// Without the list, RoCE addresses still work. Only their subnets are unknown.
	m.addresses, _ = netif.Addresses()
	return m
}

func (m Machine) deviceDir(device string) string {
	return filepath.Join(m.sysfs, "class/infiniband", device)
}
func (m Machine) netDir() string { return filepath.Join(m.sysfs, "class/net") }

// Node is the NUMA node that a device is attached to, or [core.NoNode].
func (m Machine) Node(device string) int {
	node, err := strconv.Atoi(read(m.deviceDir(device), "device/numa_node"))
	if err != nil || node < 0 {
		return core.NoNode
	}
	return node
}

// Emulated is true for a device that the kernel makes of a network interface.
func (m Machine) Emulated(device string) bool { return read(m.deviceDir(device), "parent") != "" }

// States gives the state of each of a device's ports, by the port's number.
func (m Machine) States(device string) map[string]string {
	states := map[string]string{}
	for _, name := range m.ports(device) {
		_, states[name], _ = strings.Cut(read(m.deviceDir(device), "ports", name, "state"), ": ")
	}
	return states
}

// distance is how much further a node is from the memory than the memory's own.
func (m Machine) distance(memory, node int) uint8 {
	if memory == core.NoNode || node == core.NoNode || memory == node {
		return 0
	}
	if row := strings.Fields(read(m.sysfs, fmt.Sprintf("devices/system/node/node%d/distance", memory))); node < len(row) {
		if distance, err := strconv.ParseUint(row[node], 10, 8); err == nil && distance > localDistance {
			return uint8(distance - localDistance)
		}
	}
	return localDistance
}

// Scan lists the usable addresses of the given devices, best first, for a process
// whose memory is on the given NUMA node.
func (m Machine) Scan(devices []string, memory int) []Port {
	var found []Port
	for index, device := range slices.Sorted(slices.Values(devices)) {
		dir := m.deviceDir(device)
		if m.Card(device).Unsupported != nil || index > math.MaxUint8 {
			continue
		}
		port := Port{DeviceName: device, Members: 1, Address: Address{Device: uint8(index), Distance: m.distance(memory, m.Node(device))}}
		for _, name := range m.ports(device) {
			var err error
			if port.Number, err = strconv.Atoi(name); err == nil {
				found = append(found, m.scanPort(filepath.Join(dir, "ports", name), port)...)
			}
		}
	}
	slices.SortStableFunc(found, func(a, b Port) int {
		return cmp.Or(b.grade()-a.grade(), int(a.Distance)-int(b.Distance), int(b.Rate)-int(a.Rate),
			cmp.Compare(a.DeviceName, b.DeviceName), a.Number-b.Number, a.GIDIndex-b.GIDIndex)
	})
	return slices.DeleteFunc(found, func(p Port) bool { return !p.Valid() })
}

func (m Machine) scanPort(dir string, port Port) []Port {
	if !strings.HasSuffix(read(dir, "state"), ": ACTIVE") {
		return nil
	}
	text, _, _ := strings.Cut(read(dir, "rate"), " ")
	if rate, err := strconv.ParseFloat(text, 64); err == nil && rate > 0 { // An unknown rate sorts last.
		port.Rate = uint16(min(rate, math.MaxUint16))
	}
	if read(dir, "link_layer") == "InfiniBand" {
		return m.scanInfiniBand(dir, port)
	}
	var found []Port
	// A table may have long holes, where other containers have or had their addresses.
	for index := range maxGIDs {
		name := strconv.Itoa(index)
		gid, err := netip.ParseAddr(read(dir, "gids", name))
		if err != nil || gid.IsUnspecified() {
			continue
		}
		p := port
		switch read(dir, "gid_attrs/types", name) {
		case "RoCE v2":
			if p.Kind = RoCEv2; p.Rate >= spreadFrom {
				p.Members = 2
			}
		case "IB/RoCE v1":
			p.Kind = RoCEv1
		default:
			continue // It belongs to another network namespace, or was just removed.
		}
		p.GID, p.GIDIndex, p.Netdev = gid.As16(), index, read(dir, "gid_attrs/ndevs", name)
		found = append(found, m.withInterface(p))
	}
	return found
}

// withInterface completes a RoCE address from its network interface.
func (m Machine) withInterface(p Port) Port {
	ip := p.ip().Unmap()
	p.addresses = []netif.Address{{Prefix: netip.PrefixFrom(ip, ip.BitLen()), Interface: p.Netdev}}
	for _, a := range m.addresses {
		if a.Interface == p.Netdev && a.Prefix.Addr() == ip {
			p.addresses[0], p.SubnetBits = a, uint8(128-ip.BitLen()+a.Prefix.Bits())
		}
	}
	p.below = netif.Below(m.netDir(), p.Netdev)
	for _, name := range append([]string{p.Netdev}, p.below...) {
		// A bond that keeps its other members in reserve is no faster than one of them.
		if !strings.HasPrefix(read(m.netDir(), name, "bonding/mode"), "active-backup") {
			p.Members = max(p.Members, len(strings.Fields(read(m.netDir(), name, "bonding/slaves"))))
		}
	}
	return p
}

// read gives the text of a sysfs file, or nothing if it is unreadable.
func read(path ...string) string {
	// A port has hundreds, and package os would make twice the system calls.
	fd, err := unix.Open(filepath.Join(path...), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return ""
	}
	defer unix.Close(fd)
	var text [4096]byte
	n, _ := unix.Read(fd, text[:])
	return string(bytes.TrimSpace(text[:max(n, 0)]))
}
