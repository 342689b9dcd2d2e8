package machine

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
)

const nodeDir = "sys/devices/system/node"

// Nodes lists the NUMA nodes.
func (s System) Nodes() (nodes []int) {
	entries, _ := os.ReadDir(filepath.Join(s.Root, nodeDir)) // A kernel without NUMA has none.
	for _, e := range entries {
		if node, err := strconv.Atoi(strings.TrimPrefix(e.Name(), "node")); err == nil {
			nodes = append(nodes, node)
		}
	}
	slices.Sort(nodes)
	return nodes
}

// Node is the one node that has all of the process's CPUs, and so gives it its
// memory. If there is no such node, it is [core.NoNode].
func (s System) Node() int {
	var allowed unix.CPUSet
	if unix.SchedGetaffinity(0, &allowed) != nil {
		return core.NoNode
	}
	var cpus []int
	for cpu := range 8 * int(unsafe.Sizeof(allowed)) {
		if allowed.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	return s.nodeOf(cpus)
}

func (s System) nodeOf(cpus []int) int {
	for _, node := range s.Nodes() {
		if !slices.ContainsFunc(cpus, func(cpu int) bool { return !s.has(fmt.Sprintf("%s/node%d/cpu%d", nodeDir, node, cpu)) }) {
			return node
		}
	}
	return core.NoNode
}

// HugePages is the kernel's policy on huge pages for shared memory, or empty if it has none.
func (s System) HugePages() string {
	_, chosen, _ := strings.Cut(s.read("sys/kernel/mm/transparent_hugepage/shmem_enabled"), "[")
	chosen, _, _ = strings.Cut(chosen, "]")
	return chosen
}
