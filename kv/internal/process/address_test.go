package process

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/pinion-ps/pinion/core/netif"
)

func TestChooseTheAddressesOfAnInterface(t *testing.T) {
	at := netip.MustParsePrefix
	addresses := []netif.Address{
		{Prefix: at("10.7.0.1/24"), Interface: "vlan7", Below: []string{"eth0"}},
		{Prefix: at("fd00::1/64"), Interface: "eth0"},
		{Prefix: at("10.1.0.1/24"), Interface: "eth0", Alias: "eth0:0"},
		{Prefix: at("10.0.0.1/24"), Interface: "eth0"},
		{Prefix: at("10.2.0.1/24"), Interface: "bond0", Below: []string{"eth1", "eth2"}},
		{Prefix: at("fe80::1/64"), Interface: "ib0"},
	}
	for term, want := range map[string]string{
		"eth0": "[10.0.0.1 10.1.0.1 fd00::1]", "eth0:0": "[10.1.0.1]", "vlan7": "[10.7.0.1]", "eth2": "[10.2.0.1]", "fd00::/8": "[fd00::1]", "ib0": "[]",
	} {
		got, known := choose(addresses, term)
		assert.True(t, known, term)
		assert.Equal(t, want, fmt.Sprint(got), term)
	}
	_, known := choose(addresses, "10.9.0.0/16")
	assert.False(t, known)
}
