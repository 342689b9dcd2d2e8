//go:build !cgo

package ibverbs

import (
	"context"

	"github.com/pinion-ps/pinion/core"
)

var errNoCgo = core.Errorf(core.ErrUnavailable, "this program was built without cgo, which libibverbs needs").
	Fix("install a C compiler and build with CGO_ENABLED=1")

func (provider) Open(core.Env) (core.Endpoint, error) { return nil, errNoCgo }

// Survey implements [core.Planner].
func (provider) Survey(context.Context, core.Env) (core.Cards, error) { return core.Cards{}, errNoCgo }
