//go:build verbs

package ibverbs

import (
	"testing"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/providertest"
)

// The emulated card is too slow for the longest transfer.
func TestVerbsConformance(t *testing.T) {
	t.Run("TwoRails", func(t *testing.T) { providertest.Run(t, told{New(), 2 * deviceBudget}, providertest.Short()) })
	// Slots are so few that senders keep finding none, at their own end and at the other.
	t.Run("SmallBudget", func(t *testing.T) {
		providertest.Run(t, told{New(), 128 << 10}, providertest.Interfaces("rxe0", "rxe1"), providertest.Short())
	})
}

// told is a provider that is told of another pin budget.
type told struct {
	core.Provider
	budget int64
}

func (f told) Open(env core.Env) (core.Endpoint, error) {
	env.Allocator = resized{env.Allocator, f.budget}
	return f.Provider.Open(env)
}

type resized struct {
	core.Reserver
	budget int64
}

func (r resized) Budget() core.Budget {
	b := r.Reserver.Budget()
	b.Bytes = r.budget
	return b
}
