// Package affinity keeps a process on chosen CPUs.
package affinity

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// maxCPUs is how many the kernel's usual set holds.
const maxCPUs = 1024

// Parse reads a list such as 0-3,8, and returns its CPUs in order.
func Parse(text string) (cpus []int, err error) {
	for item := range strings.SplitSeq(text, ",") {
		from, to, ranged := strings.Cut(item, "-")
		if !ranged {
			to = from
		}
		first, err1 := strconv.ParseUint(strings.TrimSpace(from), 10, 16)
		last, err2 := strconv.ParseUint(strings.TrimSpace(to), 10, 16)
		if err1 != nil || err2 != nil || first > last || last >= maxCPUs {
			return nil, fmt.Errorf("write CPUs from 0 to %d as a list such as 0-3,8", maxCPUs-1)
		}
		for cpu := int(first); cpu <= int(last); cpu++ {
			cpus = append(cpus, cpu)
		}
		slices.Sort(cpus)
		cpus = slices.Compact(cpus)
	}
	return cpus, nil
}

// Pin keeps every thread on those of the CPUs that the process is allowed. Whatever
// cannot be done is a warning, since it costs only speed.
func Pin(cpus []int, logger *slog.Logger) {
	var allowed, chosen unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		logger.Warn("--cpus is ignored: the kernel does not say which CPUs are allowed", "cause", err)
		return
	}
	var outside []int
	for _, cpu := range cpus {
		if allowed.IsSet(cpu) {
			chosen.Set(cpu)
		} else {
			outside = append(outside, cpu)
		}
	}
	if chosen.Count() == 0 {
		logger.Warn("--cpus is ignored: this process is allowed none of them", "allowed", list(&allowed))
		return
	}
	if err := pinThreads(&chosen); err != nil {
		logger.Warn("--cpus is ignored: the kernel refused", "cause", err)
		return
	}
	if outside != nil {
		logger.Warn("--cpus names CPUs that this process is not allowed, and they are left out", "left_out", outside, "using", list(&chosen))
	}
	if os.Getenv("GOMAXPROCS") == "" {
		runtime.SetDefaultGOMAXPROCS() // The runtime would notice only after a second.
	}
}

func list(set *unix.CPUSet) (cpus []int) {
	for cpu := range maxCPUs {
		if set.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	return cpus
}

// pinThreads goes on until it finds no new thread, because one that starts meanwhile
// inherits the CPUs of the thread that made it.
func pinThreads(set *unix.CPUSet) error {
	for done, found := map[int]bool{}, true; found; {
		threads, err := os.ReadDir("/proc/self/task")
		if err != nil {
			return err
		}
		found = false
		for _, thread := range threads {
			if id, err := strconv.Atoi(thread.Name()); err == nil && !done[id] {
				done[id], found = true, true
				if err = unix.SchedSetaffinity(id, set); err != nil && !errors.Is(err, unix.ESRCH) {
					return os.NewSyscallError("sched_setaffinity", err)
				}
			}
		}
	}
	return nil
}
