package main

import "testing"

// With LD_BIND_NOW, the loader refuses a program that leaves any function undefined. After an upgrade of go-nvml,
// "go generate" in providers/gdr mends that.
func TestStartsWhenBoundAtOnce(t *testing.T) {
	local.newJob(t, "LD_BIND_NOW=1").start("doctor --provider shm").succeeds()
}
