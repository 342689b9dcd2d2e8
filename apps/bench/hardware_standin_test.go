//go:build standin

package main

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestGPUHardwareOnTwoHosts(t *testing.T) {
	if !isolated(t) {
		return
	}
	report := hardware(t, []string{"ip", "netns", "exec", "node1"}, `exec ip netns exec "$1" sh -c "$2"`, "PEER=node2", "ADDRESS=198.18.1.2")
	assert.Regexp(t, `# == both pushpull .* --memory cuda`, report)
	assert.Contains(t, report, "NVIDIA GPU: ran on a model of it")
	manual, err := os.ReadFile("../../docs/hardware.md")
	require.NoError(t, err)
	assert.Regexp(t, `\| NVIDIA GPU \|[^|]*\| ran on a model of it \|`, string(manual))
}
