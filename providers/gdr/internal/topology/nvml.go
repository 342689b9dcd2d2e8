//go:build cgo

package topology

//go:generate ./list-functions

// #cgo LDFLAGS: -ldl
import "C" // for forward.c

import (
	"fmt"
	"math/bits"
	"slices"
	"strings"

	"github.com/Mellanox/rdmamap"
	"github.com/NVIDIA/go-nvml/pkg/dl"
	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/pinion-ps/pinion/core"
)

// symbols are those that list calls. They are looked up first, so that the error for an old driver names what it lacks.
var symbols = []string{
	"nvmlInit_v2", "nvmlShutdown", "nvmlErrorString", "nvmlDeviceGetCount_v2", "nvmlDeviceGetHandleByIndex_v2",
	"nvmlDeviceGetPciInfo_v3", "nvmlDeviceGetBAR1MemoryInfo", "nvmlDeviceGetMemoryAffinity",
}

// Survey describes the GPUs at the given PCI addresses, in that order. With an error,
// NVML did not help, and they are described from sysfs alone.
func Survey(buses []string) ([]GPU, error) {
	all, err := list()
	places := make([]int, len(buses))
	for i, bus := range buses {
		bus = strings.ToLower(bus)
		if places[i] = slices.IndexFunc(all, func(g GPU) bool { return g.Bus == bus }); places[i] < 0 {
			places[i], all = len(all), append(all, GPU{Bus: bus, Node: core.NoNode})
		}
	}
	Pair("/sys", all, rdmamap.GetRdmaDeviceList())
	found := make([]GPU, len(buses))
	for i, place := range places {
		found[i] = all[place]
	}
	return found, err
}

// list gives every GPU of the machine, whatever CUDA_VISIBLE_DEVICES says.
func list() (gpus []GPU, err error) {
	// It is never closed, because the driver may have left threads running in it.
	library := dl.New("libnvidia-ml.so.1", dl.RTLD_LAZY|dl.RTLD_GLOBAL)
	if err = library.Open(); err != nil {
		return nil, err
	}
	for _, symbol := range symbols {
		if library.Lookup(symbol) != nil {
			return nil, fmt.Errorf("libnvidia-ml.so.1 lacks %s", symbol)
		}
	}
	if result := nvml.Init(); result != nvml.SUCCESS {
		return nil, fmt.Errorf("start NVML: %w", result)
	}
	defer func() { _ = nvml.Shutdown() }()
	count, result := nvml.DeviceGetCount()
	if result != nvml.SUCCESS {
		return nil, fmt.Errorf("count GPUs with NVML: %w", result)
	}
	for i := range count {
		// A container may be refused some of the machine's GPUs.
		if device, result := nvml.DeviceGetHandleByIndex(i); result == nvml.SUCCESS {
			if pci, result := device.GetPciInfo(); result == nvml.SUCCESS {
				gpus = append(gpus, describe(device, pci))
			}
		}
	}
	return gpus, nil
}

// maxNodes is the most NUMA nodes that a kernel has.
const maxNodes = 1024

func describe(device nvml.Device, pci nvml.PciInfo) GPU {
	g := GPU{Bus: fmt.Sprintf("%04x:%02x:%02x.0", pci.Domain, pci.Bus, pci.Device), Node: core.NoNode}
	if bar, result := device.GetBAR1MemoryInfo(); result == nvml.SUCCESS {
		g.Window = int64(bar.Bar1Free)
	}
	if nodes, result := device.GetMemoryAffinity(maxNodes, nvml.AFFINITY_SCOPE_NODE); result == nvml.SUCCESS {
		if i := slices.IndexFunc(nodes, func(word uint) bool { return word != 0 }); i >= 0 {
			g.Node = i*bits.UintSize + bits.TrailingZeros(nodes[i])
		}
	}
	return g
}
