package ports

import (
	"fmt"
	"slices"
	"strings"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/netif"
)

// Select keeps the ports that the value of --interface allows, or all if it is empty.
// If that is none, the error lists what the user could have given.
func Select(all []Port, list string) ([]Port, error) {
	terms := netif.Terms(list)
	if len(terms) == 0 {
		return all, nil
	}
	// A term that has no routable address of its own stands for the VLANs and bonds above it.
	carriers := slices.DeleteFunc(slices.Clone(terms), func(term string) bool {
		return slices.ContainsFunc(all, func(p Port) bool { return p.is(term) && p.Routable() })
	})
	chosen := slices.DeleteFunc(slices.Clone(all), func(p Port) bool {
		return !slices.ContainsFunc(terms, p.is) && !slices.ContainsFunc(carriers, func(term string) bool { return slices.Contains(p.below, term) })
	})
	if len(chosen) > 0 {
		return chosen, nil
	}
	var names []string
	for _, p := range all {
		names = append(names, p.names()...)
		for _, a := range p.addresses {
			names = append(names, a.Names()...)
		}
	}
	slices.Sort(names)
	return nil, core.Errorf(core.ErrUnavailable, "%q is not an active RDMA device, nor the interface, alias or subnet of one", list).
		Fix("leave --interface out, or give one of: %s", strings.Join(slices.Compact(names), ", "))
}

func (p Port) names() []string {
	names := []string{p.DeviceName, fmt.Sprintf("%s:%d", p.DeviceName, p.Number)}
	if p.Netdev != "" {
		names = append(names, p.Netdev)
	}
	return names
}

func (p Port) is(term string) bool {
	return slices.Contains(p.names(), term) || slices.ContainsFunc(p.addresses, func(a netif.Address) bool { return a.Is(term) })
}
