package machine

import (
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Memory is how much a process may use.
type Memory struct {
	RAM    int64
	Cgroup int64  // the lowest limit of its cgroup and those above; Unlimited if there is none
	File   string // that holds that limit
}

// Usable leaves an eighth of a cgroup's limit to the rest of the process, which is
// killed if it goes over.
func (m Memory) Usable() int64 { return min(m.RAM, m.Cgroup-m.Cgroup/8) }

// Memory reads the limits of cgroups of either version.
func (s System) Memory() Memory {
	m := Memory{RAM: Unlimited, Cgroup: Unlimited}
	if info := (unix.Sysinfo_t{}); unix.Sysinfo(&info) == nil {
		m.RAM = int64(info.Totalram) * int64(info.Unit)
	}
	for _, g := range parseCgroups(s.read("proc/self/cgroup")) {
		mount, name := "/sys/fs/cgroup", "memory.max"
		if g.controllers != "" {
			if !slices.Contains(strings.Split(g.controllers, ","), "memory") {
				continue
			}
			mount, name = "/sys/fs/cgroup/memory", "memory.limit_in_bytes"
		}
		// A container may see its own cgroup at the top, under the host's path for it.
		for dir := g.path; ; dir = path.Dir(dir) {
			file := path.Join(mount, dir, name)
			if limit, err := strconv.ParseInt(s.read(file), 10, 64); err == nil && limit > 0 && limit < min(m.Cgroup, m.RAM) {
				m.Cgroup, m.File = limit, file
			}
			if dir == "/" {
				break
			}
		}
	}
	return m
}

type cgroup struct {
	controllers string // empty in version 2
	path        string // clean and absolute
}

func parseCgroups(text string) (groups []cgroup) {
	for line := range strings.Lines(text) {
		if fields := strings.SplitN(strings.TrimSpace(line), ":", 3); len(fields) == 3 {
			groups = append(groups, cgroup{fields[1], path.Clean("/" + fields[2])})
		}
	}
	return groups
}
