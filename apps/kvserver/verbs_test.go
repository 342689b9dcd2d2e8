//go:build verbs

package main

import (
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

// verbsJob is a job in the Soft-RoCE guest, on its first device.
func verbsJob(t *testing.T, env ...string) *job {
	if _, err := os.Stat("/sys/class/net/rdma0"); err != nil {
		t.Skip("this test runs in the Soft-RoCE guest: see tools/softroce-vm")
	}
	return machine{"192.0.2.1", 3 * time.Minute, 15 * time.Second}.newJob(t, env...)
}

const onlyVerbs = "PINION_PROVIDER=ibverbs"

func TestVerbsNumPyAgreesWithTheSums(t *testing.T) { numPyAgrees(verbsJob(t, onlyVerbs), "ibverbs") }

func TestVerbsSameBitsAsOtherProviders(t *testing.T) {
	sameBits(verbsJob(t).up(3, 1), []string{"ibverbs", "ibverbs", "ibverbs"}, []string{"shm", "ibverbs", "tcp"})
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
