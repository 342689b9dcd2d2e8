package machine

import (
	"fmt"
	"path"
	"strings"
)

// A Launcher is what started the process, and so set its memlock limit.
type Launcher struct {
	Name string

	// raise gives the line to change, for a limit in bytes.
	raise func(bytes int64) string
}

// Raise says what to change for a limit of at least the given bytes.
func (l Launcher) Raise(bytes int64) string { return l.raise(kib(bytes) << 10) }

func kib(bytes int64) int64 { return (bytes + 1023) >> 10 }

// Launcher looks for the innermost: Slurm's daemon is a systemd service, and a pod is a container.
func (s System) Launcher() Launcher {
	groups, unit := s.read("proc/self/cgroup"), ""
	for _, g := range parseCgroups(groups) {
		if g.controllers == "" || g.controllers == "name=systemd" {
			unit = path.Base(g.path)
		}
	}
	switch {
	case s.Getenv("SLURM_JOB_ID") != "" || s.Getenv("SLURM_JOBID") != "":
		return Launcher{"Slurm", func(bytes int64) string {
			return fmt.Sprintf("give sbatch and srun --propagate=NONE, or set PropagateResourceLimitsExcept=MEMLOCK in slurm.conf; "+
				"Slurm then passes on the limit of slurmd.service, which needs LimitMEMLOCK=%d", bytes)
		}}
	case s.Getenv("KUBERNETES_SERVICE_HOST") != "" || strings.Contains(groups, "kubepods"):
		return Launcher{"Kubernetes", func(bytes int64) string {
			return fmt.Sprintf("give the Kubernetes container securityContext: {capabilities: {add: [IPC_LOCK]}}, which lifts the limit for root; "+
				"for another user, set LimitMEMLOCK=%d in the node's containerd.service or crio.service", bytes)
		}}
	case strings.HasSuffix(unit, ".service"):
		return systemd(unit)
	case s.Getenv("INVOCATION_ID") != "" && !strings.HasSuffix(unit, ".scope"): // A terminal inherits the variable.
		return systemd("the service's unit")
	case s.has(".dockerenv") || s.has("run/.containerenv") || strings.Contains(groups, "docker"):
		return Launcher{"Docker", func(bytes int64) string {
			return fmt.Sprintf("give Docker or Podman --ulimit memlock=%[1]d:%[1]d, or in a Compose file ulimits: {memlock: %[1]d}", bytes)
		}}
	}
	return Launcher{"the login session", func(bytes int64) string {
		return fmt.Sprintf("put \"* - memlock %[1]d\" in /etc/security/limits.conf and log in again, or as root run ulimit -l %[1]d", kib(bytes))
	}}
}

func systemd(unit string) Launcher {
	return Launcher{"systemd", func(bytes int64) string {
		return fmt.Sprintf("set LimitMEMLOCK=%d in %s, then have systemd reload and restart it", bytes, unit)
	}}
}
