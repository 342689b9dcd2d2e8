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

func TestVerbsHardware(t *testing.T) {
	report := hardware(t, nil, `PINION_INTERFACE=rxe1 exec sh -c "$2"`, "PINION_INTERFACE=rxe0", "PEER=192.0.2.2", "ADDRESS=192.0.2.1")
	require.Regexp(t, `(?s)Soft-RoCE: ran on it.*# ok +ibverbs LinkQueues.*rxe1/1/sent_pkts`, report)
}
