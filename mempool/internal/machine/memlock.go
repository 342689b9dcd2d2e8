// Package machine finds out how much memory this process may use and pin, where
// those limits come from, and on which NUMA node it runs.
package machine

import (
	"math"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// Unlimited is the limit of a process that has none.
const Unlimited = math.MaxInt64

// A System is the files and variables that a process sees.
type System struct {
	Root   string
	Getenv func(string) string
}

// Host is the system that this process runs on.
var Host = System{Root: "/", Getenv: os.Getenv}

// read gives the text of a file, or nothing if it is unreadable.
func (s System) read(path ...string) string {
	text, _ := os.ReadFile(filepath.Join(s.Root, filepath.Join(path...)))
	return strings.TrimSpace(string(text))
}

func (s System) has(path string) bool {
	_, err := os.Stat(filepath.Join(s.Root, path))
	return err == nil
}

// Memlock returns the limits as they are set. If they cannot be read they count as
// Unlimited, and the kernel's refusals set the budget.
func Memlock() (soft, hard int64) {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil {
		return Unlimited, Unlimited
	}
	return int64(min(limit.Cur, Unlimited)), int64(min(limit.Max, Unlimited))
}

// RaiseMemlock raises the soft limit to the hard one, and returns what applies.
func RaiseMemlock() int64 {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) == nil && limit.Cur < limit.Max {
		// After a refusal, the soft limit is what applies.
		_ = unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: limit.Max, Max: limit.Max})
	}
	if Capable(unix.CAP_IPC_LOCK) && Host.FirstUserNamespace() {
		return Unlimited
	}
	soft, _ := Memlock()
	return soft
}

// Capable reports whether a capability is among the process's effective ones.
func Capable(capability int) bool {
	header, caps := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
	return unix.Capget(&header, &caps[0]) == nil && caps[capability/32].Effective&(1<<(capability%32)) != 0
}

// FirstUserNamespace is true in the one user namespace whose capabilities lift
// limits. It alone maps every user.
func (s System) FirstUserNamespace() bool {
	return !s.has("proc/self/uid_map") || strings.Join(strings.Fields(s.read("proc/self/uid_map")), " ") == "0 0 4294967295"
}
