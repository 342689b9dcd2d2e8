//go:build verbs

package main

import (
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestVerbsCollectivesUnderASmallMemlock(t *testing.T) {
	const limit = 1 << 20
	// The card charges for its queues. The last tensor is more than can be pinned.
	for _, p := range verbsJob(t, cards[1].env...).memlock(limit).ranks(rankWork{Ranks: 3, Lengths: []int{3, 20_001}, Sum: limit / 2}) {
		stats := p.stats()
		assert.Equal(t, []string{"ibverbs"}, stats.Providers)
		assert.Positive(t, stats.Pool.PinnedPeak)
		assert.LessOrEqual(t, stats.Pool.PinnedPeak, int64(limit))
	}
}

func TestVerbsAsRootAnAllReduceSurvivesTheRemovalOfItsDevice(t *testing.T) {
	addCard(t, 1)
	ranks := verbsJob(t, "PINION_PROVIDER=ibverbs,tcp", "PINION_INTERFACE=card1").memlock(1 << 20).ranks(rankWork{Ranks: 3, Sum: 2 << 20})
	ranks[0].watch("the transfer", func() bool { return packets(t, "card1") > 1000 }) // of 8,000

	// One rank holds the call up meanwhile, but not for long: the removal of a device waits for its users.
	ranks[0].signal(syscall.SIGSTOP)
	resume := sync.OnceFunc(func() { ranks[0].signal(syscall.SIGCONT) })
	defer time.AfterFunc(time.Second, resume).Stop()
	shell(t, "rdma link delete card1")
	resume()
	for _, p := range ranks {
		stats := p.stats()
		assert.Equal(t, []string{"tcp"}, stats.Providers)
		assert.Positive(t, stats.Transport.Moves)
	}
}
