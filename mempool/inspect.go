package mempool

import (
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/mempool/internal/machine"
)

// roomyMemlock is the limit from which a server runs at full speed on one card.
const roomyMemlock = 32 << 20

// Memlock raises the soft memlock limit to the hard one, and returns the limit
// that then binds this process.
func Memlock() int64 { return machine.RaiseMemlock() }

// RaiseMemlock says what to change, under whatever started this process, for a
// memlock limit of at least the given bytes.
func RaiseMemlock(bytes int64) string { return machine.Host.Launcher().Raise(bytes) }

// Inspect reports the limits that bind this process's pools, and where they come from.
func Inspect() []core.Finding {
	return []core.Finding{inspectMemlock(), inspectCapabilities(), inspectMemory(), inspectPages(), inspectNodes()}
}

func limitText(n int64) string {
	if n == Unlimited {
		return "unlimited"
	}
	return size(n)
}

func inspectMemlock() core.Finding {
	soft, hard := machine.Memlock()
	limit := Memlock()
	f := core.Finding{Subject: "memlock", Text: fmt.Sprintf("soft %s, hard %s, from %s; in effect %s, of which %s is pinned",
		limitText(soft), limitText(hard), machine.Host.Launcher().Name, limitText(limit), size(machine.Pinned()))}
	if limit < roomyMemlock {
		f.Remedy = "over RDMA, tensors that do not fit are copied; to spare that, " + RaiseMemlock(1<<30) +
			" (\"kvserver plan\" gives the size for your job)"
	}
	return f
}

func inspectCapabilities() core.Finding {
	var held []string
	for _, c := range []struct {
		name string
		bit  int
	}{{"CAP_IPC_LOCK", unix.CAP_IPC_LOCK}, {"CAP_SYS_RESOURCE", unix.CAP_SYS_RESOURCE}, {"CAP_SYS_NICE", unix.CAP_SYS_NICE}} {
		answer := "no"
		if machine.Capable(c.bit) {
			answer = "yes"
		}
		held = append(held, c.name+" "+answer)
	}
	f := core.Finding{Subject: "capabilities", Text: fmt.Sprintf("user %d; effective: %s", os.Geteuid(), strings.Join(held, ", "))}
	if machine.Capable(unix.CAP_IPC_LOCK) && !machine.Host.FirstUserNamespace() {
		f.Text += "; in a user namespace they lift no limit"
		if Memlock() != Unlimited {
			f.Remedy = "raise the memlock limit outside the namespace, before it is entered"
		}
	}
	return f
}

func inspectMemory() core.Finding {
	m := machine.Host.Memory()
	limit := "no cgroup limits it"
	if m.File != "" {
		limit = fmt.Sprintf("%s limits it to %s", m.File, size(m.Cgroup))
	}
	return core.Finding{Subject: "memory", Text: fmt.Sprintf("%s; %s; the pool may hold %s by default", size(m.RAM), limit, size(m.Usable()))}
}

func inspectPages() core.Finding {
	policy := machine.Host.HugePages()
	f := core.Finding{Subject: "pages", Text: fmt.Sprintf("%s; huge pages for the pool: %s", size(int64(os.Getpagesize())), policy)}
	switch policy {
	case "":
		f.Text += "this kernel has none"
	case "never":
		f.Text += ", but from Linux 6.1 on, buffers of 2 MiB to 1 GiB get them anyway"
		fallthrough
	case "deny":
		f.Remedy = "large tensors are pinned and summed faster if root writes advise to /sys/kernel/mm/transparent_hugepage/shmem_enabled"
	}
	return f
}

func inspectNodes() core.Finding {
	nodes, node := machine.Host.Nodes(), machine.Host.Node()
	f := core.Finding{Subject: "NUMA", Text: fmt.Sprintf("nodes %v; this process runs on node %d", nodes, node)}
	switch {
	case len(nodes) == 0:
		f.Text = "this kernel shows no nodes"
	case node == core.NoNode:
		f.Text = fmt.Sprintf("nodes %v; this process runs on several, so no card is nearer than another", nodes)
		f.Remedy = "keep each process on one node, with --cpus or your launcher's binding"
	}
	return f
}
