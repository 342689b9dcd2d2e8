package ports

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A fake is a machine whose sysfs is a temporary directory.
type fake struct {
	machine
	t         *testing.T
	addresses map[string][]netip.Prefix
}

func newFake(t *testing.T) *fake {
	f := &fake{t: t, addresses: map[string][]netip.Prefix{}}
	f.class = t.TempDir()
	f.ports = func(device string) (names []string) {
		entries, _ := os.ReadDir(filepath.Join(f.class, device, "ports"))
		for _, e := range entries {
			names = append(names, e.Name())
		}
		return names
	}
	f.prefixes = func(i net.Interface) []netip.Prefix { return f.addresses[i.Name] }
	return f
}

func (f *fake) write(path, text string) {
	path = filepath.Join(f.class, path)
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

func (f *fake) netdev(name string, hardware []byte, prefix string) {
	f.interfaces = append(f.interfaces, net.Interface{Name: name, HardwareAddr: hardware})
	f.addresses[name] = []netip.Prefix{netip.MustParsePrefix(prefix)}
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
	assert.Equal(t, []string{"mlx5_0", "mlx5_0:1", "eth2"}, best.Names())
	assert.EqualValues(t, 96+24, best.SubnetBits)
	assert.True(t, best.Has(netip.MustParseAddr("::ffff:10.0.1.5")))
	assert.False(t, best.Has(netip.MustParseAddr("10.0.1.6")))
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
