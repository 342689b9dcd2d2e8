//go:build cgo

package ibverbs

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/ports"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/verbs"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/watch"
)

// fullMTU is the largest that RDMA has. On Ethernet it needs jumbo frames.
const fullMTU = 4096

// Survey implements [core.Planner].
func (provider) Survey(ctx context.Context, env core.Env) (core.Cards, error) {
	own, err := hostPorts.usable(env.Network, env.Allocator.Budget().Node)
	if err != nil {
		return core.Cards{}, err
	}
	return survey(ctx, own, env)
}

func survey(ctx context.Context, own []ports.Port, env core.Env) (core.Cards, error) {
	d, err := probeDevice(ctx, ports.Nearest(own)[0], env.Allocator)
	if err != nil {
		return core.Cards{}, err
	}
	cards := ports.Cards(own)
	cards.Charged, cards.QueuePairs = d.cards.Charged, d.cards.QueuePairs
	return cards, d.close()
}

// Inspect implements [core.Inspector].
func (provider) Inspect(ctx context.Context, env core.Env) (findings []core.Finding) {
	for _, name := range ports.Devices() {
		card := ports.Hardware().Card(name)
		f := core.Finding{Subject: name, Text: card.Family + ": " + card.Tested}
		if card.Unsupported != nil {
			f.Remedy = card.Unsupported.Remedy
		}
		findings = append(findings, f)
	}
	// With no device that works, the trial transfer says why.
	devices, _ := loadDevices()
	devices = slices.DeleteFunc(devices, func(name string) bool { return ports.Hardware().Card(name).Unsupported != nil })
	if len(devices) > 0 {
		findings = append(findings, inspectOwnMemory())
	}
	host := ports.Host()
	all := host.Scan(devices, env.Allocator.Budget().Node)
	for _, name := range slices.Sorted(slices.Values(devices)) {
		d, err := probeDevice(ctx, name, env.Allocator)
		if err != nil {
			findings = append(findings, findingOf(name, err))
			continue
		}
		findings = append(findings, d.inspect())
		states := host.States(name)
		for _, number := range slices.Sorted(maps.Keys(states)) {
			own := slices.DeleteFunc(slices.Clone(all), func(p ports.Port) bool { return p.DeviceName != name || fmt.Sprint(p.Number) != number })
			findings = append(findings, d.inspectPort(number, states[number], own)...)
		}
		findings = append(findings, d.tryRegistering(ctx, env.Allocator.Budget()))
		if err = d.close(); err != nil {
			findings = append(findings, findingOf(name, err))
		}
	}
	return findings
}

func inspectOwnMemory() core.Finding {
	f := core.Finding{Subject: "ibverbs", Text: "a caller's own memory is pinned when it is used again"}
	if !verbs.CopiesOnFork() {
		f.Text = "a caller's own memory is copied, because it would not be safe across a fork"
		f.Remedy = "keep tensors in the pool, or use Linux 5.13 and rdma-core 35 or later"
	} else if err := watch.Check(); err != nil {
		f.Text = "a caller's own memory is copied unless it is registered: " + err.Error()
		f.Remedy = "keep tensors in the pool, or allow userfaultfd in the container's seccomp profile; on arm64 it needs Linux 6.10"
	}
	return f
}

func findingOf(subject string, err error) core.Finding {
	if e, ok := errors.AsType[*core.Error](err); ok && e.Remedy != "" {
		return core.Finding{Subject: subject, Text: e.Cause.Error(), Remedy: e.Remedy}
	}
	return core.Finding{Subject: subject, Text: err.Error(), Remedy: "see the kernel's log (dmesg)"}
}

func (d *device) inspect() core.Finding {
	node, queues := "no NUMA node", "its queues pin nothing"
	if d.node != core.NoNode {
		node = fmt.Sprint("NUMA node ", d.node)
	}
	if d.cards.Charged {
		queues = fmt.Sprintf("its queues count against memlock, from %s for a peer", humanize.IBytes(uint64(d.fit(sizing{Budget: d.allocator.Budget()}).pair(0))))
	}
	f := core.Finding{Subject: d.name, Text: fmt.Sprintf("%s; %s; up to %d registrations, %d entries in a send queue",
		node, queues, d.verbs.MaxRegions, d.verbs.MaxDepth)}
	if d.emulated {
		f.Text, f.Remedy = "emulated; "+f.Text, "it is slower than TCP: outside tests, give --provider shm,tcp"
	}
	return f
}

// inspectPort is given the port's addresses, best first.
func (d *device) inspectPort(number, state string, own []ports.Port) []core.Finding {
	f := core.Finding{Subject: d.name + ":" + number, Text: state}
	if len(own) == 0 {
		f.Text += ", with no usable address"
		f.Remedy = "if it is meant for tensors, check its cable; InfiniBand also needs a subnet manager, and RoCE an interface that is up"
		return []core.Finding{f}
	}
	best := own[0]
	attr, err := d.verbs.Port(best.Number)
	if err != nil {
		return []core.Finding{findingOf(f.Subject, err)}
	}
	if f.Text += fmt.Sprintf(", %d Gb/s, MTU %d", best.Rate, attr.MTU); best.Members > 1 {
		f.Text += fmt.Sprintf(", %d queue pairs for each peer", best.Members)
	}
	if attr.NeedsGRH && best.Kind == ports.InfiniBand {
		f.Text += ", with global route headers"
	}
	var remedies []string
	if !best.Routable() {
		remedies = append(remedies, fmt.Sprintf("give %s an IP address: without one it reaches only its own Ethernet segment", best.Netdev))
	}
	if attr.MTU < fullMTU && best.Kind != ports.InfiniBand {
		remedies = append(remedies, fmt.Sprintf("for full speed, set an MTU of 4200 or more on %s and on the switches", best.Netdev))
	}
	if best.Distance > 0 {
		f.Text += ", on another NUMA node than this process, and so used last"
	}
	f.Remedy = strings.Join(remedies, "; ")
	findings := []core.Finding{f}
	for _, p := range own {
		findings = append(findings, core.Finding{Subject: f.Subject, Text: strings.TrimSuffix(fmt.Sprintf("GID %d: %s on %s", p.GIDIndex, p.Address, p.Netdev), " on ")})
	}
	return findings
}

// tryRegistering pins the smallest reserve for a moment.
func (d *device) tryRegistering(ctx context.Context, budget core.Budget) core.Finding {
	n := d.fit(sizing{Budget: budget}).leastReserve(shape{})
	_, lease, err := d.allocator.Reserve(ctx, d, n)
	if err != nil {
		return findingOf(d.name, err)
	}
	lease.Release()
	return core.Finding{Subject: d.name, Text: fmt.Sprintf("a trial registration of %s worked", humanize.IBytes(uint64(n)))}
}
