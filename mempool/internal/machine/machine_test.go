package machine

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
)

type tree = map[string]string

// system takes the names in capitals for variables, and the others for files.
func system(t *testing.T, files tree) System {
	s := System{Root: t.TempDir(), Getenv: func(name string) string { return files[name] }}
	for name, text := range files {
		if path := filepath.Join(s.Root, name); name != strings.ToUpper(name) {
			require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
			require.NoError(t, os.WriteFile(path, []byte(text+"\n"), 0o600))
		}
	}
	return s
}

const cgroups = "proc/self/cgroup"

func TestTheLineToChangeFitsTheLauncher(t *testing.T) {
	for want, files := range map[string]tree{
		"LimitMEMLOCK=65536 in kvserver.service":      {cgroups: "0::/system.slice/kvserver.service"},
		"LimitMEMLOCK=65536 in old.service":           {cgroups: "3:memory:/\n1:name=systemd:/system.slice/old.service"},
		"LimitMEMLOCK=65536 in the service's unit":    {"INVOCATION_ID": "1", ".dockerenv": ""},
		"PropagateResourceLimitsExcept=MEMLOCK":       {"SLURM_JOB_ID": "7", cgroups: "0::/system.slice/slurmd.service"},
		"--ulimit memlock=65536:65536":                {".dockerenv": "", cgroups: "0::/"},
		"ulimits: {memlock: 65536}":                   {"run/.containerenv": ""},
		"add: [IPC_LOCK]":                             {"KUBERNETES_SERVICE_HOST": "10.0.0.1", ".dockerenv": ""},
		"LimitMEMLOCK=65536 in the node's containerd": {cgroups: "0::/kubepods.slice/pod1/cri-containerd-1.scope"},
		`"* - memlock 64"`:                            {"INVOCATION_ID": "1", cgroups: "0::/user.slice/user@1000.service/terminal.scope"},
		"ulimit -l 64":                                {},
	} {
		assert.Contains(t, system(t, files).Launcher().Raise(65000), want)
	}
}

func TestTheLowestCgroupLimitCounts(t *testing.T) {
	for name, c := range map[string]struct {
		files tree
		file  string
	}{
		"a parent's": {tree{
			cgroups: "0::/job/step", "sys/fs/cgroup/job/step/memory.max": "max", "sys/fs/cgroup/job/memory.max": "8388608", "sys/fs/cgroup/memory.max": "9999999",
		}, "/sys/fs/cgroup/job/memory.max"},
		"version 1, in a container that sees only its own": {tree{
			cgroups: "5:cpu,memory:/docker/1\n4:pids:/", "sys/fs/cgroup/memory/memory.limit_in_bytes": "8388608",
		}, "/sys/fs/cgroup/memory/memory.limit_in_bytes"},
	} {
		m := system(t, c.files).Memory()
		assert.Equal(t, c.file, m.File, name)
		assert.Equal(t, int64(7<<20), m.Usable(), name)
	}
	m := system(t, tree{cgroups: "5:memory:/", "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712"}).Memory()
	assert.Equal(t, Memory{RAM: m.Usable(), Cgroup: Unlimited}, m)
}

func TestNodeOfCPUs(t *testing.T) {
	s := system(t, tree{nodeDir + "/node0/cpu0": "", nodeDir + "/node10/cpu1": "", nodeDir + "/node10/cpu2": "", nodeDir + "/online": ""})
	assert.Equal(t, []int{0, 10}, s.Nodes())
	assert.Equal(t, 10, s.nodeOf([]int{1, 2}))
	assert.Equal(t, core.NoNode, s.nodeOf([]int{0, 1}))
}

func TestUserNamespacesAndHugePages(t *testing.T) {
	assert.True(t, system(t, tree{"proc/self/uid_map": "   0    0 4294967295"}).FirstUserNamespace())
	assert.False(t, system(t, tree{"proc/self/uid_map": "0 1000 1"}).FirstUserNamespace())
	assert.Equal(t, "advise", system(t, tree{"sys/kernel/mm/transparent_hugepage/shmem_enabled": "always [advise] never"}).HugePages())
}

func FuzzParseCgroups(f *testing.F) {
	f.Add("0::/a/../../b\n5:cpu,memory:c:d")
	f.Fuzz(func(t *testing.T, text string) {
		for _, g := range parseCgroups(text) {
			require.True(t, filepath.IsAbs(g.path) && filepath.Clean(g.path) == g.path, "the walk up from %q must end at the top", g.path)
		}
	})
}
