//go:build verbs && long

package main

import (
	"fmt"
	"testing"
	"time"
)

// The guest keeps the output and the stored tensor in memory, so it needs VM_MEM=12G.
func TestVerbsLongTensorOver2GiB(t *testing.T) {
	j := verbsJob(t, onlyVerbs)
	j.patience = time.Hour
	tensorOver2GiB(j, "ibverbs", true)
}

func TestVerbsLongPushPullUnderAnyMemlock(t *testing.T) {
	for _, c := range cards {
		for _, limit := range []int64{8 << 20, 1 << 20} {
			t.Run(fmt.Sprintf("%s, %d KiB", c.name, limit>>10), func(t *testing.T) { underLimit(t, c.env, limit, 256<<20, 2) })
		}
	}
}

// In large pages a queue pair takes 64 KiB, so 256 of them need a higher limit.
func TestVerbsLongAsRootManyPeers(t *testing.T) {
	for i, limit := range []any{"unlimited", "unlimited", 32 << 20} {
		t.Run(cards[i].name, func(t *testing.T) { manyPeers(t, cards[i].env, limit) })
	}
}

// The emulator is too slow for the usual peer timeout, and its one CPU has no time for spinning.
func TestVerbsLongFaults(t *testing.T) {
	startFaultJob(verbsJob(t, "PINION_SPIN_TIME=1ns"), "log", 10*peerTimeout, []string{"ibverbs"}).run(setting(t, "FAULTS", 100))
}
