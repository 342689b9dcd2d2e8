package machine

import (
	"fmt"
	"path"
	"strings"
)

// A Launcher is what started the process, and so set its memlock limit.
type Launcher struct {
	Name string

	// remedy says what to change. $bytes and $kib in it stand for the limit.
	remedy string
}

// Raise says what to change for a limit of at least the given bytes.
func (l Launcher) Raise(bytes int64) string {
	kib := (bytes + 1023) >> 10
	return strings.NewReplacer("$bytes", fmt.Sprint(kib<<10), "$kib", fmt.Sprint(kib)).Replace(l.remedy)
}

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
		return Launcher{"Slurm", "give sbatch and srun --propagate=NONE, or set PropagateResourceLimitsExcept=MEMLOCK in slurm.conf; " +
			"Slurm then passes on the limit of slurmd.service, which needs LimitMEMLOCK=$bytes"}
	case s.Getenv("KUBERNETES_SERVICE_HOST") != "" || strings.Contains(groups, "kubepods"):
		return Launcher{"Kubernetes", "give the Kubernetes container securityContext: {capabilities: {add: [IPC_LOCK]}}, which lifts the limit for root; " +
			"for another user, set LimitMEMLOCK=$bytes in the node's containerd.service or crio.service"}
	case strings.HasSuffix(unit, ".service"):
		return systemd(unit)
	case s.Getenv("INVOCATION_ID") != "" && !strings.HasSuffix(unit, ".scope"): // A terminal inherits the variable.
		return systemd("the service's unit")
	case s.has(".dockerenv") || s.has("run/.containerenv") || strings.Contains(groups, "docker"):
		return Launcher{"Docker", "give Docker or Podman --ulimit memlock=$bytes:$bytes, or in a Compose file ulimits: {memlock: $bytes}"}
	}
	return Launcher{"the login session", `put "* - memlock $kib" in /etc/security/limits.conf and log in again, or as root run ulimit -l $kib`}
}

func systemd(unit string) Launcher {
	return Launcher{"systemd", "set LimitMEMLOCK=$bytes in " + unit + ", then have systemd reload and restart it"}
}
