//go:build verbs && long

package main

import (
	"testing"
	"time"
)

// The guest keeps the output and the stored tensor in memory, so it needs VM_MEM=12G.
func TestVerbsLongTensorOver2GiB(t *testing.T) {
	j := verbsJob(t, onlyVerbs)
	j.patience = time.Hour
	tensorOver2GiB(j, "ibverbs", true)
}
