package ports

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
)

func address(kind Kind, prefix string) Address {
	p := netip.MustParsePrefix(prefix)
	return Address{Kind: kind, GID: p.Addr().As16(), SubnetBits: uint8(128 - p.Addr().BitLen() + p.Bits())}
}

func roce(prefix string) Address { return address(RoCEv2, prefix) }

func met(a Address) Address {
	a.Met = true
	return a
}

func TestChoose(t *testing.T) {
	type list = []Address
	for name, c := range map[string]struct {
		dialer, listener list
		want             []int // nil if no pair will do
	}{
		"one subnet, before the addresses that the peers met on": {
			list{met(roce("10.0.0.1/24")), roce("10.2.0.1/24")}, list{roce("10.2.0.2/24"), met(roce("10.1.0.2/24"))}, []int{1, 0},
		},
		"of two subnets, the one that the peers met on": {
			list{roce("10.0.0.1/24"), met(roce("10.1.0.1/24"))}, list{roce("10.0.0.2/24"), met(roce("10.1.0.2/24"))}, []int{1, 1},
		},
		"routed, before link-local": {
			list{roce("fe80::1/64"), roce("10.0.0.1/24")}, list{roce("fe80::2/64"), roce("10.1.0.2/24")}, []int{1, 1},
		},
		"on one host, the same port": {
			list{roce("10.0.0.1/24"), roce("10.0.0.2/24")}, list{roce("10.0.0.2/24")}, []int{1, 0},
		},
		"InfiniBand, before RoCE": {
			list{roce("10.0.0.1/24"), address(InfiniBand, "fe80::1/64")}, list{roce("10.0.0.2/24"), address(InfiniBand, "fe80::2/64")}, []int{1, 1},
		},
		"RoCE v1, if nothing else": {
			list{roce("fe80::1/64"), address(RoCEv1, "fe80::1/64")}, list{address(RoCEv1, "fe80::2/64")}, []int{1, 0},
		},
		"two InfiniBand subnets": {list{address(InfiniBand, "fe80::1/64")}, list{address(InfiniBand, "fec0::2/64")}, nil},
		"InfiniBand and RoCE":    {list{address(InfiniBand, "fe80::1/64")}, list{roce("fe80::2/64")}, nil},
		"IPv4 and IPv6":          {list{roce("10.0.0.1/24")}, list{roce("fd00::2/64")}, nil},
	} {
		var got []int
		if d, l, ok := Choose(c.dialer, c.listener); ok {
			got = []int{d, l}
		}
		assert.Equal(t, c.want, got, name)
	}
}
