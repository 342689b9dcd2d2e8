//go:build verbs

package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// verbsJob is a job in the Soft-RoCE guest, on its first device.
func verbsJob(t *testing.T, env ...string) *job {
	if _, err := os.Stat("/sys/class/net/rdma0"); err != nil {
		t.Skip("this test runs in the Soft-RoCE guest: see tools/softroce-vm")
	}
	// The guest's addresses count as public, and its emulated processor is slow to encrypt.
	j := machine{"192.0.2.1", 3 * time.Minute, 15 * time.Second}.newJob(t, append([]string{"PINION_TLS=off"}, env...)...)
	require.NoError(t, errors.Join(os.Chmod(filepath.Dir(j.dir), 0o755), os.Chmod(j.dir, 0o777)))
	if os.Geteuid() == 0 {
		j.memlock(8 << 20)
	}
	return j
}

// memlock has processes start as an ordinary user, under a hard limit of so many bytes.
func (j *job) memlock(limit any) *job {
	j.under = []string{"prlimit", fmt.Sprint("--memlock=", limit)}
	if user := os.Getenv("PINION_TEST_USER"); os.Geteuid() == 0 {
		j.under = append(j.under, "/usr/bin/setpriv", "--reuid="+user, "--regid="+user, "--clear-groups", "--pdeathsig=KILL")
	}
	return j
}

// card gives the variables that put tools/guest/card.c between a process and its devices.
func card(settings ...string) []string {
	return append(settings, "LD_PRELOAD="+filepath.Join(binDir, "card.so"), onlyVerbs)
}

// cards are Soft-RoCE as it is, and as if it charged its queues, in pages of either size.
var cards = []struct {
	name string
	env  []string
}{{"free", []string{onlyVerbs}}, {"charged", card("CARD_PAGE=4096")}, {"charged in large pages", card("CARD_PAGE=65536")}}

// vmPin is what the kernel charges a process, in bytes, or 0 once it has exited.
func (p *process) vmPin() (n int64) {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.cmd.Process.Pid))
	_, rest, _ := strings.Cut(string(text), "VmPin:")
	_, _ = fmt.Sscan(rest, &n)
	return n << 10
}

const onlyVerbs = "PINION_PROVIDER=ibverbs"

func TestVerbsNumPyAgreesWithTheSums(t *testing.T) { numPyAgrees(verbsJob(t, onlyVerbs), "ibverbs") }

func TestVerbsSameBitsAsOtherProviders(t *testing.T) {
	sameBits(verbsJob(t).up(3, 1), []string{"ibverbs", "ibverbs", "ibverbs"}, []string{"shm", "ibverbs", "tcp"})
}

func TestVerbsARoundOutlivesItsServer(t *testing.T) {
	verbsJob(t, onlyVerbs, "PINION_TOKEN="+testToken).up(2, 1).trainThroughRestarts(2, []string{"ibverbs pool", "ibverbs"}, 1<<20, 20<<10, 8)
}

func TestVerbsVersionsUnderASmallMemlock(t *testing.T) {
	j := verbsJob(t, onlyVerbs).memlock(1<<20).up(1, 2)
	want := ramp("w", 1<<19, 1)
	j.write("in.safetensors", want)
	readers := []*process{j.start("fetch --name m --after 0 -o 0.safetensors"), j.start("fetch --name m --after 0 -o 1.safetensors")}
	j.awaitReaders(len(readers))
	j.start("publish --name m in.safetensors").succeeds()
	for i, p := range readers {
		assert.Contains(t, p.succeeds(), "over ibverbs")
		j.holds(fmt.Sprint(i, ".safetensors"), want)
	}
}

func TestVerbsEmptyTensor(t *testing.T) { emptyTensor(verbsJob(t, onlyVerbs), "ibverbs") }

func TestVerbsKeysInDifferentOrders(t *testing.T) {
	for _, r := range keysInDifferentOrders(verbsJob(t, onlyVerbs), 100) {
		assert.Positive(t, r.PinnedPeak)
		assert.LessOrEqual(t, r.PinnedPeak, int64(smallBudget))
	}
}

// The peer timeout stays at its default, so only the broken connection can tell in time.
func TestVerbsKilledWorker(t *testing.T) { lostWorker(verbsJob(t, onlyVerbs), syscall.SIGKILL) }
