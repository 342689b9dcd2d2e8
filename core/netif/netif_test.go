package netif

import (
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAddressesHasLoopback(t *testing.T) {
	found, err := Addresses()
	require.NoError(t, err)
	assert.Contains(t, found, Address{Prefix: netip.MustParsePrefix("127.0.0.1/8"), Interface: "lo"})
}

func TestIs(t *testing.T) {
	alias := Address{Prefix: netip.MustParsePrefix("10.1.2.3/24"), Interface: "eth0", Alias: "eth0:0"}
	for term, want := range map[string]bool{
		"eth0": true, "eth0:0": true, "10.1.2.3": true, "::ffff:10.1.2.3": true, "10.0.0.0/8": true, "10.1.2.9/24": true,
		"": false, "eth": false, "eth0:1": false, "10.1.2.4": false, "10.1.3.0/24": false, "::/0": false,
	} {
		assert.Equal(t, want, alias.Is(term), term)
	}
	assert.Equal(t, []string{"eth0", "eth0:0", "10.1.2.0/24"}, alias.Names())

	linkLocal := Address{Prefix: netip.MustParsePrefix("fe80::1/64"), Interface: "ib0"}
	assert.True(t, linkLocal.Is("[fe80::1%ib0]"))
	assert.False(t, linkLocal.Is(""))
	assert.Equal(t, []string{"ib0"}, linkLocal.Names())
}

func TestBelowFollowsAVLANThroughItsBond(t *testing.T) {
	dir := t.TempDir()
	for _, path := range []string{"vlan7/lower_bond0", "bond0/lower_eth0", "bond0/lower_eth1", "bond0/upper_vlan7", "eth1/lower_bond0"} {
		require.NoError(t, os.MkdirAll(filepath.Join(dir, path), 0o700))
	}
	assert.Equal(t, []string{"bond0", "eth0", "eth1"}, Below(dir, "vlan7"))
	assert.Empty(t, Below(dir, "eth0"))
}

func FuzzTerms(f *testing.F) {
	f.Add("eth0:0, 10.0.0.0/8 [::1]")
	f.Fuzz(func(t *testing.T, list string) {
		for _, term := range Terms(list) {
			require.Equal(t, []string{term}, Terms(term))
			require.False(t, Address{}.Is(term), "an address that is not set matches nothing")
		}
	})
}

func TestWhichAddressesArePublic(t *testing.T) {
	for public, list := range map[bool]string{
		false: "127.0.0.2 ::1 10.0.0.1 172.16.0.1 172.31.255.1 192.168.0.1 100.64.0.1 100.127.255.1 169.254.0.1 fe80::1%eth0 fc00::1 fd00::1",
		true:  "203.0.113.1 172.32.0.1 100.63.255.1 100.128.0.1 2001:db8::1 64:ff9b::a00:1",
	} {
		for text := range strings.FieldsSeq(list) {
			require.Equal(t, public, Public(netip.MustParseAddr(text)), text)
		}
	}
}
