package control

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAnOfferIsCompletedFromTheSchedulersAddress(t *testing.T) {
	scheduler := netip.MustParseAddrPort("[fe80::1%here]:7070")
	for offer, want := range map[string][]string{
		"":                              {"[fe80::1%here]:7070"},
		"node1:9 :0":                    {"node1:9", "[fe80::1%here]:7070"},
		"[fe80::2%there]:9 10.0.0.2:9":  {"[fe80::2%here]:9", "10.0.0.2:9"},
		":9 [fe80::1%there]:9 [::2]:10": {"[fe80::1%here]:9", "[::2]:10"},
	} {
		assert.Equal(t, want, complete(offer, scheduler), offer)
	}
}

func FuzzOffer(f *testing.F) {
	f.Add(":0 :9 [fe80::2%eth0]:9 node1:9")
	f.Fuzz(func(t *testing.T, offer string) {
		addrs := complete(offer, netip.MustParseAddrPort("[fe80::1%here]:7070"))
		require.NotEmpty(t, addrs)
		require.NotContains(t, addrs, "")
	})
}
