//go:build cgo

package ibverbs

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/ports"
)

// untouched is an allocator from which Open must take nothing.
type untouched struct{ core.Allocator }

func (untouched) Budget() core.Budget { return core.Budget{Node: core.NoNode} }

func TestOpenWithoutADevice(t *testing.T) {
	_, err := New().Open(core.Env{Allocator: untouched{}, Network: core.Network{Interface: "no-such-device"}})
	require.ErrorIs(t, err, core.ErrUnavailable)
	var explained *core.Error
	require.ErrorAs(t, err, &explained)
	assert.NotEmpty(t, explained.Remedy)
	if len(ports.Devices()) == 0 {
		assert.ErrorContains(t, explained.Cause, "no RDMA device")
		assert.Contains(t, explained.Remedy, "load the card's driver")
	}
}

func TestOpenWithoutAnAllocator(t *testing.T) {
	_, err := New().Open(core.Env{})
	assert.ErrorIs(t, err, core.ErrInvalid)
}
