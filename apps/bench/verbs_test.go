//go:build verbs

package main

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestVerbs(t *testing.T) {
	for _, r := range checkProvider(t, "ibverbs") {
		require.Positive(t, r.PinnedPeakBytes)
	}
}
