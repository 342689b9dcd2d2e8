package ports

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
)

type option func(*Address)

func address(kind Kind, prefix string, options ...option) Address {
	p := netip.MustParsePrefix(prefix)
	a := Address{Kind: kind, GID: p.Addr().As16(), SubnetBits: uint8(128 - p.Addr().BitLen() + p.Bits()), Partition: defaultPartition}
	for _, change := range options {
		change(&a)
	}
	return a
}

func roce(prefix string, options ...option) Address { return address(RoCEv2, prefix, options...) }
func ib(prefix string, options ...option) Address   { return address(InfiniBand, prefix, options...) }

func met(a *Address)    { a.Bootstrap = true }
func far(a *Address)    { a.Distance = 11 }
func fast(a *Address)   { a.Rate = 400 }
func spare(a *Address)  { a.Spare = true }
func second(a *Address) { a.Device = 1 }

func in(partition uint16) option { return func(a *Address) { a.Partition = partition } }

type list = []Address

func TestOrder(t *testing.T) {
	// Only 172.16.0.0/12 has routes.
	routed := func(_ int, to Address) bool { return netip.MustParsePrefix("172.16.0.0/12").Contains(to.ip().Unmap()) }
	for name, c := range map[string]struct {
		ours, theirs list
		want         []Pair // how the order starts; nil if no pair will do
	}{
		"nearest to the memory, then by subnet, then by route, then the rest": {
			list{roce("10.0.0.1/24", far), roce("10.1.0.1/24")},
			list{roce("10.0.0.2/24"), roce("172.16.0.2/24"), roce("10.1.0.2/24")},
			[]Pair{{1, 2}, {1, 1}, {0, 0}, {0, 1}, {1, 0}, {0, 2}},
		},
		"not the management network, although the peers met on it": {
			list{roce("10.0.0.1/24", met), roce("10.2.0.1/24", fast)}, list{roce("10.0.0.2/24", met), roce("10.2.0.2/24", fast)}, []Pair{{1, 1}, {0, 0}},
		},
		"of two like subnets, the one that the peers met on": {
			list{roce("10.0.0.1/24"), roce("10.1.0.1/24", met)}, list{roce("10.0.0.2/24"), roce("10.1.0.2/24", met)}, []Pair{{1, 1}},
		},
		"routable, before link-local": {
			list{roce("fe80::1/64"), roce("10.0.0.1/24")}, list{roce("fe80::2/64"), roce("10.1.0.2/24")}, []Pair{{1, 1}},
		},
		"on one host, the same port": {list{roce("10.0.0.1/24"), roce("10.0.0.2/24")}, list{roce("10.0.0.2/24")}, []Pair{{1, 0}}},
		"on one subnet, cards of the same place": {
			list{ib("fe80::1/64"), ib("fe80::2/64", second)}, list{ib("fe80::4/64", second), ib("fe80::3/64")}, []Pair{{0, 1}, {1, 0}},
		},
		"a spare last":            {list{ib("fe80::1/64", spare), ib("fe80::2/64", second)}, list{ib("fe80::3/64")}, []Pair{{1, 0}, {0, 0}}},
		"InfiniBand, before RoCE": {list{roce("10.0.0.1/24"), ib("fe80::1/64")}, list{roce("10.0.0.2/24"), ib("fe80::2/64")}, []Pair{{1, 1}}},
		"RoCE v2, before v1": {
			list{address(RoCEv1, "fe80::1/64"), roce("fe80::1/64")}, list{address(RoCEv1, "fe80::2/64"), roce("fe80::2/64")}, []Pair{{1, 1}, {0, 0}},
		},
		"a shared partition":     {list{ib("fe80::1/64", in(0x7fff)), ib("fe80::1/64", in(0x8001))}, list{ib("fe80::2/64", in(0x0001))}, []Pair{{1, 0}}},
		"two limited members":    {list{ib("fe80::1/64", in(0x7fff))}, list{ib("fe80::2/64", in(0x7fff))}, nil},
		"two InfiniBand subnets": {list{ib("fe80::1/64")}, list{ib("fec0::2/64")}, nil},
		"InfiniBand and RoCE":    {list{ib("fe80::1/64")}, list{roce("fe80::2/64")}, nil},
		"IPv4 and IPv6":          {list{roce("10.0.0.1/24")}, list{roce("fd00::2/64")}, nil},
	} {
		got := Order(c.ours, c.theirs, routed)
		if c.want == nil {
			assert.Empty(t, got, name)
		} else {
			assert.Equal(t, c.want, got[:min(len(got), len(c.want))], name)
		}
	}
}

func TestAFurtherRailIsOnOtherDevicesAndAsFast(t *testing.T) {
	both := list{roce("10.0.0.1/24", fast), roce("10.1.0.1/24", second, fast), roce("10.1.0.1/24", second), roce("10.1.0.1/24", second, fast, spare), roce("fe80::1/64", second, fast)}
	for next, want := range map[Pair]bool{{1, 1}: true, {0, 1}: false, {1, 0}: false, {2, 1}: false, {1, 3}: false, {4, 4}: false} {
		assert.Equal(t, want, Adds(both, both, []Pair{{0, 0}}, next), "%v", next)
	}
}

func TestPortsNearTheGPUComeFirst(t *testing.T) {
	port := func(name string, distance int) Port {
		return Port{DeviceName: name, Address: Address{Distance: uint8(distance)}}
	}
	all := []Port{port("mlx5_0", 10), port("mlx5_1", 32), port("mlx5_2", 21)}
	assert.Equal(t, all, Prefer(all, "mlx5_9"))
	assert.Equal(t, []Port{port("mlx5_1", 0), port("mlx5_0", farFromGPU+10), port("mlx5_2", farFromGPU+21)}, Prefer(all, "mlx5_1"))
}
