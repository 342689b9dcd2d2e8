//go:build !cgo

package ibverbs

import "github.com/pinion-ps/pinion/core"

func (provider) Open(core.Env) (core.Endpoint, error) {
	return nil, core.Errorf(core.ErrUnavailable, "this program was built without cgo, which libibverbs needs").
		Fix("install a C compiler and build with CGO_ENABLED=1")
}
