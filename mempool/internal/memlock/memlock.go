// Package memlock finds out how much memory the kernel lets this process pin.
package memlock

import (
	"math"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// Unlimited is the limit of a process that has none.
const Unlimited = math.MaxInt64

// Limit raises the soft memlock limit to the hard one, and returns what applies.
func Limit() int64 {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil {
		return Unlimited // The kernel's refusals then set the budget.
	}
	if limit.Cur < limit.Max && unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: limit.Max, Max: limit.Max}) == nil {
		limit.Cur = limit.Max
	}
	if limit.Cur > math.MaxInt64 || exempt() {
		return Unlimited
	}
	return int64(limit.Cur)
}

// exempt reports whether the process has CAP_IPC_LOCK where it counts: in the
// first user namespace, which alone maps every user.
func exempt() bool {
	header, caps := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
	if unix.Capget(&header, &caps[0]) != nil || caps[0].Effective&(1<<unix.CAP_IPC_LOCK) == 0 {
		return false
	}
	users, err := os.ReadFile("/proc/self/uid_map")
	return err != nil || strings.Join(strings.Fields(string(users)), " ") == "0 0 4294967295"
}

// Memory is the machine's RAM, or Unlimited if that cannot be read.
func Memory() int64 {
	var info unix.Sysinfo_t
	if unix.Sysinfo(&info) != nil {
		return Unlimited
	}
	return int64(info.Totalram) * int64(info.Unit)
}
