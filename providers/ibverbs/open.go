//go:build cgo

package ibverbs

import (
	"cmp"
	"log/slog"
	"slices"
	"strings"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/ports"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/verbs"
)

func (provider) Open(env core.Env) (core.Endpoint, error) {
	if env.Allocator == nil {
		return nil, core.Errorf(core.ErrInvalid, "ibverbs needs an allocator for its slots")
	}
	env.Logger = cmp.Or(env.Logger, slog.New(slog.DiscardHandler))
	e := newEndpoint(env)
	if _, err := e.usable(); err != nil {
		return nil, err
	}
	return e, nil
}

// loadDevices names the devices that libibverbs can use. It never returns an empty list.
func loadDevices() ([]string, error) {
	present := strings.Join(ports.Devices(), ", ")
	if present == "" {
		return nil, core.Errorf(core.ErrUnavailable, "this machine has no RDMA device").
			Fix("if it has an InfiniBand or RoCE card, load the card's driver and ib_uverbs (\"rdma link\" lists devices)")
	}
	if !slices.ContainsFunc(ports.Devices(), func(name string) bool { return ports.Hardware().Card(name).Unsupported == nil }) {
		return nil, ports.Hardware().Card(ports.Devices()[0]).Unsupported
	}
	if err := verbs.Load(); err != nil {
		return nil, core.Errorf(core.ErrUnavailable, "load libibverbs for %s: %w", present, err).
			Fix("install rdma-core (on Debian and Ubuntu: libibverbs1 and ibverbs-providers)")
	}
	devices, err := verbs.Devices()
	if len(devices) == 0 {
		cause := core.Errorf(core.ErrUnavailable, "libibverbs can use none of the RDMA devices (%s)", present)
		if err != nil {
			cause = core.Errorf(core.ErrUnavailable, "libibverbs cannot list the RDMA devices (%s): %w", present, err)
		}
		return nil, cause.Fix("install ibverbs-providers and load ib_uverbs; a container also needs /dev/infiniband")
	}
	return devices, nil
}
