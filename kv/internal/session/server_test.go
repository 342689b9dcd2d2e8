package session

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAReceiptKnowsPartsInAnyOrder(t *testing.T) {
	for seed := range uint64(50) {
		var r Receipt
		order := rand.New(rand.NewPCG(seed, 0)).Perm(9)
		for i, part := range order {
			r.Add(int64(part))
			for j, other := range order {
				require.Equal(t, j <= i, r.Has(int64(other)))
			}
		}
		require.Empty(t, r.later)
	}
}
