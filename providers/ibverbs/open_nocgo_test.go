//go:build !cgo

package ibverbs

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/pinion-ps/pinion/core"
)

func TestOpenWithoutCgo(t *testing.T) {
	_, err := New().Open(core.Env{})
	assert.ErrorIs(t, err, core.ErrUnavailable)
	assert.ErrorContains(t, err, "built without cgo")
	assert.ErrorContains(t, err, "CGO_ENABLED=1")
}
