package providertest

import (
	"testing"

	"github.com/pinion-ps/pinion/core/internal/testnet"
)

// This is how the fabric's remote writes, rails and failovers come under the race detector.
func TestALinkLikeACard(t *testing.T) {
	t.Run("1 rail", func(t *testing.T) { Run(t, &testnet.Network{Rails: 1}, Short()) })
	t.Run("2 rails that only write", func(t *testing.T) { Run(t, &testnet.Network{Rails: 2, Plain: true}, Short()) })
	t.Run("3 rails", func(t *testing.T) { Run(t, &testnet.Network{Rails: 3}, Short()) })
}
