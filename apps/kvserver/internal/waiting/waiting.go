// Package waiting logs what a process waits for, so that a long join does not look like a hang.
package waiting

import (
	"strconv"
	"sync"
	"time"

	"github.com/pinion-ps/pinion/kv"
)

const (
	firstAfter = 2 * time.Second
	thenEvery  = 30 * time.Second
)

// Mention logs now and then that the process waits for whom, until stop is called.
func Mention(cfg kv.Config, role, whom string) (stop func()) {
	rank := "-"
	if cfg.Rank != nil {
		rank = strconv.Itoa(*cfg.Rank)
	}
	done, deadline := make(chan struct{}), time.Now().Add(cfg.JoinTimeout)
	var mentions sync.WaitGroup
	mentions.Go(func() {
		for pause := firstAfter; ; pause = thenEvery {
			select {
			case <-done:
				return
			case <-time.After(pause):
				cfg.Logger.Info("waiting for "+whom, "role", role, "rank", rank,
					"scheduler", cfg.Scheduler, "time_left", max(time.Until(deadline), 0).Round(time.Second))
			}
		}
	})
	return func() {
		close(done)
		mentions.Wait()
	}
}
