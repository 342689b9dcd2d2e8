package providertest_test

import (
	"fmt"
	"testing"

	"github.com/pinion-ps/pinion/core/internal/testnet"
	"github.com/pinion-ps/pinion/core/providertest"
)

// This is how the fabric's remote writes, rails and moves come under the race detector.
func TestALinkLikeACard(t *testing.T) {
	for _, rails := range []int{1, 3} {
		t.Run(fmt.Sprint(rails, " rails"), func(t *testing.T) { providertest.Run(t, &testnet.Network{Rails: rails}) })
	}
}
