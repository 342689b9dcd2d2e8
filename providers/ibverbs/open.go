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
	if _, err := usablePorts(env.Interface); err != nil {
		return nil, err
	}
	env.Logger = cmp.Or(env.Logger, slog.New(slog.DiscardHandler))
	return &endpoint{env: env}, nil
}

// usablePorts lists the ports that go by the given name, or all if it is empty.
// It never returns an empty list: the error says at which step they ran out.
func usablePorts(name string) ([]ports.Port, error) {
	present := strings.Join(ports.Devices(), ", ")
	if present == "" {
		return nil, core.Errorf(core.ErrUnavailable, "this machine has no RDMA device").
			Fix("if it has an InfiniBand or RoCE card, load the card's driver and ib_uverbs (\"rdma link\" lists devices)")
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
	all := ports.Scan(devices)
	if len(all) == 0 {
		return nil, core.Errorf(core.ErrUnavailable, "no InfiniBand or RoCE port is active on %s", present).
			Fix("check \"rdma link\": InfiniBand needs a subnet manager, and RoCE an interface that is up and has an address")
	}
	if name == "" {
		return all, nil
	}
	var named []ports.Port
	var names []string
	for _, p := range all {
		names = append(names, p.Names()...)
		if slices.Contains(p.Names(), name) {
			named = append(named, p)
		}
	}
	if len(named) == 0 {
		slices.Sort(names)
		return nil, core.Errorf(core.ErrUnavailable, "%q is not an active RDMA device, nor the interface of one", name).
			Fix("leave --interface out, or give one of: %s", strings.Join(slices.Compact(names), ", "))
	}
	return named, nil
}
