//go:build verbs

package ibverbs

import (
	"testing"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/providertest"
)

func TestVerbsConformance(t *testing.T) {
	t.Run("OneDevice", func(t *testing.T) { providertest.Run(t, New(), providertest.Interfaces("rxe0", "rxe0")) })
	t.Run("TwoDevices", func(t *testing.T) { providertest.Run(t, New(), providertest.Interfaces("rxe0", "rxe1")) })
	// Slots are so few that senders keep finding none, at their own end and at the other.
	t.Run("SmallBudget", func(t *testing.T) {
		providertest.Run(t, frugal{New()}, providertest.Interfaces("rxe0", "rxe1"))
	})
}

// frugal is a provider that is told of a small pin budget.
type frugal struct{ core.Provider }

func (f frugal) Open(env core.Env) (core.Endpoint, error) {
	env.Allocator = smallBudget{env.Allocator}
	return f.Provider.Open(env)
}

type smallBudget struct{ core.Allocator }

func (smallBudget) PinBudget() int64 { return 128 << 10 }
