package main

import (
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A flag that is added fails this test until it is known which commands act on it.
func TestEachCommandsFlags(t *testing.T) {
	t.Parallel()
	const (
		always  = " help config json"
		chooses = always + " provider plugin-dir plugin-checksums cpus log-level"
		talks   = chooses + " join-timeout peer-timeout spin-time tls tls-cert tls-key tls-ca"
		member  = talks + " job token-file auth"
		memory  = " pin-budget pool-limit interface numa-node"
		links   = memory + " traffic-class service-level streams gpu debug-pool"
		client  = member + links + " scheduler metrics pprof"
		server  = member + links + " metrics pprof listen advertise workers min-workers round-timeout part-size depth threads" +
			" data durability checkpoint-interval keep-checkpoints"
	)
	want := map[string]string{
		"serve":      server,
		"server":     server + " scheduler rank servers per-numa-node",
		"scheduler":  member + " metrics pprof listen workers min-workers servers",
		"pushpull":   client + " eager-limit key output compress rank mean round-timeout",
		"push":       client + " eager-limit key set",
		"pull":       client + " eager-limit key output compress",
		"publish":    client + " eager-limit name keep metadata",
		"fetch":      client + " eager-limit name after version base timeout output compress",
		"list":       client,
		"delete":     client + " key name",
		"checkpoint": client,
		"status":     member + " scheduler",
		"doctor":     talks + links + " part-size depth threads",
		"plan":       chooses + memory + " part-size depth workers servers memlock tensors cards page-size",
		"version":    always,
	}
	j := local.newJob(t)
	none := j.start("")
	none.wait()
	commands := regexp.MustCompile(`name a command: (.*)`).FindStringSubmatch(none.stderr.String())
	require.NotNil(t, commands)
	for command := range strings.SplitSeq(commands[1], ", ") {
		var got []string
		for _, line := range regexp.MustCompile(`(?m)^  (?:-\w,|   ) --([\w-]+)`).FindAllStringSubmatch(j.start("%s --help", command).succeeds(), -1) {
			got = append(got, line[1])
		}
		assert.ElementsMatch(t, strings.Fields(want[command]), got, command)
	}
}

func TestAFlagWithNoEffectIsRefused(t *testing.T) {
	t.Parallel()
	j := local.newJob(t, "PINION_SCHEDULER="+vacantAddr(t), "PINION_LISTEN=127.0.0.1:0")
	for line, want := range map[string]string{
		"push --round-timeout 1s a.npy":     "push does not take --round-timeout, which is for serve, server, pushpull",
		"--threads 2 status":                "status does not take --threads",
		"scheduler --advertise localhost":   "scheduler does not take --advertise",
		"serve --durability checkpoint":     "--durability has no effect without --data",
		"server --workers 2":                "--workers has no effect on a server that joins a scheduler",
		"list --plugin-checksums sums":      "without --plugin-dir",
		"list --auth off --token-file file": "with --auth off",
		"pull --compress -o a.safetensors":  "unless the output is an .npz file",
	} {
		p := j.start("%s", line)
		assert.Equal(t, 2, p.wait(), line)
		assert.Contains(t, p.stderr.String(), want)
	}
	// Variables are shared among roles.
	j = local.newJob(t, "PINION_THREADS=2", "PINION_ROUND_TIMEOUT=1s", "PINION_DURABILITY=checkpoint").up(1, 1)
	assert.Contains(t, j.start("list").succeeds(), "KEY")
}
