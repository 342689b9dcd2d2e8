package ports

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/netif"
)

// A fake is a machine whose sysfs is a temporary directory.
type fake struct {
	Machine
	t *testing.T
}

func newFake(t *testing.T) *fake {
	f := &fake{t: t}
	f.sysfs = t.TempDir()
	f.ports = func(device string) (names []string) {
		entries, _ := os.ReadDir(filepath.Join(f.deviceDir(device), "ports"))
		for _, e := range entries {
			names = append(names, e.Name())
		}
		return names
	}
	return f
}

func (f *fake) scan(devices []string) []Port { return f.Scan(devices, core.NoNode) }

// write takes a path from the directory of the RDMA devices.
func (f *fake) write(path, text string) {
	path = f.deviceDir(path)
	require.NoError(f.t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(f.t, os.WriteFile(path, []byte(text+"\n"), 0o600))
}

func (f *fake) port(device, layer string, rate int) {
	f.write(device+"/node_type", "1: CA")
	f.write(device+"/ports/1/state", "4: ACTIVE")
	f.write(device+"/ports/1/link_layer", layer)
	f.write(device+"/ports/1/rate", fmt.Sprintf("%d Gb/sec (4X HDR)", rate))
}

func (f *fake) gid(device string, index int, gid, kind, netdev string) {
	for dir, text := range map[string]string{"gids": gid, "gid_attrs/types": kind, "gid_attrs/ndevs": netdev} {
		f.write(fmt.Sprintf("%s/ports/1/%s/%d", device, dir, index), text)
	}
}

// netdev takes a name such as eth0:0 for an alias.
func (f *fake) netdev(name string, hardware net.HardwareAddr, prefix string) {
	a := netif.Address{Prefix: netip.MustParsePrefix(prefix)}
	if a.Interface, _, _ = strings.Cut(name, ":"); a.Interface != name {
		a.Alias = name
	}
	f.addresses = append(f.addresses, a)
	f.write("../net/"+a.Interface+"/address", hardware.String())
}

func (f *fake) stack(upper string, lowers ...string) {
	for _, lower := range lowers {
		f.write("../net/"+upper+"/lower_"+lower, "")
	}
	if strings.HasPrefix(upper, "bond") && !strings.Contains(upper, ".") {
		f.write("../net/"+upper+"/bonding/slaves", strings.Join(lowers, " "))
		f.write("../net/"+upper+"/bonding/mode", "802.3ad 4")
	}
}

func (f *fake) infiniBand(device, lid string, rate int) {
	f.port(device, "InfiniBand", rate)
	f.write(device+"/ports/1/lid", lid)
	f.write(device+"/ports/1/gids/0", "fe80:0000:0000:0000:0102:0304:0506:0708")
}

const (
	linkLocalGID = "fe80:0000:0000:0000:0202:c9ff:fe00:0001"
	ipv4GID      = "0000:0000:0000:0000:0000:ffff:0a00:0105"
	emptyGID     = "0000:0000:0000:0000:0000:0000:0000:0000"
)

func TestScanPutsRoutableRoCEv2First(t *testing.T) {
	f := newFake(t)
	f.port("mlx5_0", "Ethernet", 100)
	f.gid("mlx5_0", 0, linkLocalGID, "IB/RoCE v1", "eth2")
	f.gid("mlx5_0", 1, linkLocalGID, "RoCE v2", "eth2")
	f.gid("mlx5_0", 2, emptyGID, "", "")
	f.gid("mlx5_0", 3, ipv4GID, "", "") // Another network namespace has it.
	f.gid("mlx5_0", 6, ipv4GID, "IB/RoCE v1", "eth2")
	f.gid("mlx5_0", 7, ipv4GID, "RoCE v2", "eth2")
	f.netdev("eth2", nil, "10.0.1.5/24")

	found := f.scan([]string{"mlx5_0"})
	var indexes []int
	for _, p := range found {
		indexes = append(indexes, p.GIDIndex)
	}
	require.Equal(t, []int{7, 1, 6, 0}, indexes)
	best := found[0]
	assert.Equal(t, "mlx5_0:1 (RoCE v2 10.0.1.5)", best.String())
	assert.Equal(t, []string{"mlx5_0", "mlx5_0:1", "eth2"}, best.names())
	assert.EqualValues(t, 96+24, best.SubnetBits)
	assert.True(t, best.Has(netip.MustParseAddr("::ffff:10.0.1.5")))
	assert.False(t, best.Has(netip.MustParseAddr("10.0.1.6")))
}

func TestScanFindsAnAddressBehindOtherContainers(t *testing.T) {
	f := newFake(t)
	f.port("mlx5_0", "Ethernet", 200)
	f.gid("mlx5_0", 200, ipv4GID, "RoCE v2", "eth2")
	found := f.scan([]string{"mlx5_0"})
	require.Len(t, found, 1)
	assert.Equal(t, [2]int{200, 2}, [2]int{found[0].GIDIndex, found[0].Members})
}

func TestScanPutsInfiniBandFirstAndTheFasterPortBeforeTheSlower(t *testing.T) {
	f := newFake(t)
	f.port("a", "Ethernet", 400)
	f.gid("a", 0, ipv4GID, "RoCE v2", "eth2")
	f.infiniBand("b", "0x11", 100)
	f.infiniBand("c", "0x12", 200)

	assert.Equal(t, "[c:1 (InfiniBand LID 18) b:1 (InfiniBand LID 17) a:1 (RoCE v2 10.0.1.5)]",
		fmt.Sprint(f.scan([]string{"a", "b", "c"})))
}

func TestScanPutsAFullMembershipFirst(t *testing.T) {
	f := newFake(t)
	f.infiniBand("mlx5_0", "0x11", 200)
	for index, key := range []string{"0x7fff", "0x0000", "0x8000", "0x8005", "0x8006"} {
		f.write(fmt.Sprint("mlx5_0/ports/1/pkeys/", index), key)
	}
	found := f.scan([]string{"mlx5_0"})
	require.Len(t, found, 2)
	assert.Equal(t, [2]int{3, 0}, [2]int{found[0].PartitionIndex, found[1].PartitionIndex})
}

func TestScanFindsTheIPoIBInterface(t *testing.T) {
	f := newFake(t)
	f.infiniBand("mlx5_0", "0x11", 200)
	f.netdev("ib0", append(make([]byte, 12), 8, 7, 6, 5, 4, 3, 2, 1), "10.8.0.1/16")
	f.netdev("ib1", append(make([]byte, 12), 1, 2, 3, 4, 5, 6, 7, 8), "10.9.0.1/16")

	found := f.scan([]string{"mlx5_0"})
	require.Len(t, found, 1)
	assert.Equal(t, "ib1", found[0].Netdev)
	assert.True(t, found[0].Has(netip.MustParseAddr("10.9.0.1")))
	assert.False(t, found[0].Has(netip.MustParseAddr("10.8.0.1")))
}

func TestScanLeavesOutWhatCannotConnect(t *testing.T) {
	for name, change := range map[string][2]string{
		"a port that is down": {"ports/1/state", "1: DOWN"},
		"no subnet manager":   {"ports/1/lid", "0xffff"},
		"no LID":              {"ports/1/lid", "0x0"},
		"an unreadable LID":   {"ports/1/lid", ""},
		"an unreadable GID":   {"ports/1/gids/0", "?"},
		"iWARP":               {"node_type", "4: RNIC"},
	} {
		f := newFake(t)
		f.infiniBand("card", "0x11", 200)
		require.Len(t, f.scan([]string{"card", "gone"}), 1)
		f.write("card/"+change[0], change[1])
		assert.Empty(t, f.scan([]string{"card"}), name)
	}
}

func TestIPoIBPartitionsAndBonds(t *testing.T) {
	f, hardware := newFake(t), append(make([]byte, 12), 1, 2, 3, 4, 5, 6, 7, 8)
	f.infiniBand("mlx5_0", "0x11", 200)
	for index, key := range []string{"0x7fff", "0x0000", "0x8001"} {
		f.write(fmt.Sprint("mlx5_0/ports/1/pkeys/", index), key)
	}
	f.write("../net/ib0/address", net.HardwareAddr(hardware).String())
	f.write("../net/ib0/pkey", "0xffff")
	f.netdev("bond0", nil, "10.8.0.1/16")
	f.stack("bond0", "ib0", "ib1")
	f.netdev("ib0.8001", hardware, "10.9.0.1/16")
	f.write("../net/ib0.8001/pkey", "0x8001")
	f.stack("ib0.8001", "ib0")

	all := f.scan([]string{"mlx5_0"})
	for term, want := range map[string][2]int{"ib0": {0x7fff, 0}, "bond0": {0x7fff, 0}, "ib0.8001": {0x8001, 2}, "10.9.0.0/16": {0x8001, 2}} {
		chosen, err := Select(all, term)
		require.NoError(t, err)
		require.Len(t, chosen, 1, term)
		assert.Equal(t, want, [2]int{int(chosen[0].Partition), chosen[0].PartitionIndex}, term)
	}
}

// bonded has a bond with an alias and two VLANs, one of them IPv6, and a plain card.
func bonded(t *testing.T) *fake {
	f := newFake(t)
	f.port("mlx5_bond_0", "Ethernet", 100)
	f.port("mlx5_2", "Ethernet", 100)
	f.stack("bond0", "eth2", "eth3")
	f.stack("bond0.7", "bond0")
	f.stack("bond0.8", "bond0")
	for i, a := range [][3]string{
		{"mlx5_bond_0", "bond0", "10.0.0.1/24"}, {"mlx5_bond_0", "bond0:0", "10.0.1.1/24"},
		{"mlx5_bond_0", "bond0.7", "10.7.0.1/24"}, {"mlx5_bond_0", "bond0.8", "fd08::1/64"}, {"mlx5_2", "eth4", "10.0.2.1/24"},
	} {
		netdev, _, _ := strings.Cut(a[1], ":")
		f.gid(a[0], i, netip.AddrFrom16(netip.MustParsePrefix(a[2]).Addr().As16()).StringExpanded(), "RoCE v2", netdev)
		f.netdev(a[1], nil, a[2])
	}
	return f
}

func TestSelect(t *testing.T) {
	all := bonded(t).scan([]string{"mlx5_bond_0", "mlx5_2"})
	for term, want := range map[string][]int{
		"": {0, 1, 2, 3, 4}, "mlx5_2": {4}, "mlx5_bond_0:1": {0, 1, 2, 3}, "bond0": {0, 1}, "bond0:0": {1}, "bond0.7": {2}, "eth3": {0, 1, 2, 3},
		"10.0.0.0/16": {0, 1, 4}, "10.7.0.99/24": {2}, "fd08::/16": {3}, "10.0.2.1": {4}, "[fd08::1]": {3}, "eth4, bond0.8": {3, 4},
	} {
		chosen, err := Select(all, term)
		require.NoError(t, err, term)
		var indexes []int
		for _, p := range chosen {
			indexes = append(indexes, p.GIDIndex)
		}
		assert.ElementsMatch(t, want, indexes, term)
	}
	for _, wrong := range []string{"eth0", "bond0:1", "mlx5_2:2", "10.9.0.0/16", "10.0.0.2"} {
		_, err := Select(all, wrong)
		assert.ErrorIs(t, err, core.ErrUnavailable)
		assert.ErrorContains(t, err, "10.7.0.0/24, bond0, bond0.7, bond0.8, bond0:0, eth4, fd08::/64, mlx5_2, mlx5_2:1, mlx5_bond_0")
	}
}

func TestABondsMembersAreCountedThroughVLANs(t *testing.T) {
	f := bonded(t)
	for _, device := range []string{"mlx5_bond_0", "mlx5_2"} {
		f.port(device, "Ethernet", spreadFrom/2)
	}
	members := func() (counts []int) {
		for _, p := range f.scan([]string{"mlx5_bond_0", "mlx5_2"}) {
			counts = append(counts, p.Members)
		}
		return counts
	}
	assert.ElementsMatch(t, []int{2, 2, 2, 2, 1}, members())
	f.write("../net/bond0/bonding/mode", "active-backup 1")
	assert.Equal(t, []int{1, 1, 1, 1, 1}, members())
}

func TestNearestDevices(t *testing.T) {
	f, devices := newFake(t), []string{"a", "b", "c", "d", "slow"}
	for i, name := range devices {
		f.infiniBand(name, fmt.Sprint(i+1), []int{200, 200, 200, 200, 25}[i])
		f.write(name+"/device/numa_node", []string{"0", "1", "1", "2", "1"}[i])
	}
	f.write("../../devices/system/node/node3/distance", "32 21 12 10")
	for node, want := range map[int][]string{0: {"a"}, 1: {"b", "c"}, 3: {"d"}, core.NoNode: {"a", "b", "c", "d"}} {
		all := f.Scan(devices, node)
		assert.Equal(t, want, Nearest(all), "for memory on node %d", node)
		assert.Equal(t, core.Cards{Count: len(want), Members: 1}, Cards(all))
	}
}
