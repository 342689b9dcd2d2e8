//go:build verbs

package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// asCard has the guest's devices act as a family of real cards, and gives the variables for that.
func asCard(t *testing.T, model string) []string {
	shell(t, "../../tools/guest/as-card %s", model)
	t.Cleanup(func() { shell(t, "../../tools/guest/as-card off") })
	return card("CARD=" + model)
}

// requireInManual checks that doctor and the manual's table say the same of a device.
func requireInManual(t *testing.T, doctor, want string) {
	require.Regexp(t, `(?m)^rxe0 +`+want+`$`, doctor)
	manual, err := os.ReadFile("../../docs/hardware.md")
	require.NoError(t, err)
	family, tested, _ := strings.Cut(want, ": ")
	assert.Regexp(t, fmt.Sprintf(`(?m)^\| %s \|[^|]*\| %s \|`, regexp.QuoteMeta(family), tested), string(manual))
}

func checkCard(t *testing.T, model, family string) {
	env := asCard(t, model)
	conformance := exec.CommandContext(t.Context(), filepath.Join(binDir, "bench"), "conformance", "--short", "--provider", "ibverbs")
	conformance.Env = append(os.Environ(), env...)
	out, err := conformance.CombinedOutput()
	require.NoError(t, err, "%s", out)
	assert.Regexp(t, `ok +ibverbs LinkQueues`, string(out))

	requireInManual(t, verbsJob(t, env...).start("doctor").succeeds(), family+": ran on a model of it")
	j := verbsJob(t, env...)
	underLimit(t, env, j.plan("--workers 2 --servers 1").Least, 1<<20, 2)
	t.Run("plan", func(t *testing.T) { verbsJob(t, env...).memlock(1 << 20).checkPlan("") })
}

func TestVerbsAsRootOnMLX5(t *testing.T)           { checkCard(t, "mlx5", "mlx5") }
func TestVerbsAsRootOnMLX5InfiniBand(t *testing.T) { checkCard(t, "mlx5-ib", "mlx5") }
func TestVerbsAsRootOnBroadcom(t *testing.T)       { checkCard(t, "bnxt_re", "bnxt_re") }
func TestVerbsAsRootOnIntel(t *testing.T)          { checkCard(t, "irdma", "irdma") }
func TestVerbsAsRootOnERDMA(t *testing.T)          { checkCard(t, "erdma", "erdma") }

func TestVerbsAsRootCardsThatAreNotSupported(t *testing.T) {
	for model, family := range map[string]string{"efa": "efa", "iwarp": "iWARP"} {
		t.Run(model, func(t *testing.T) {
			asCard(t, model)
			text := verbsJob(t).start("doctor").succeeds()
			requireInManual(t, text, family+": not supported")
			assert.Regexp(t, `ibverbs +a trial transfer failed: .*not supported`, text)
			assert.NotContains(t, text, "subnet manager")
		})
	}
}

func TestVerbsAsRootAFastCardGetsTwoQueuePairsAfterASlowLookup(t *testing.T) {
	j := verbsJob(t, append(asCard(t, "mlx5"), "CARD_LOG=1", "PINION_INTERFACE=rxe0")...).up(1, 1)
	j.env = append(j.env, "CARD_ARP=3")
	j.dense(4 << 20)
	p := j.start("pushpull --log-level debug in.npy -o sum.npy")
	p.succeeds()
	j.holdsDense("sum.npy", 4<<20, 1)
	assert.Equal(t, 2, strings.Count(p.stderr.String(), "connected a queue pair"))
	assert.Contains(t, p.stderr.String(), "card: registered with relaxed ordering")
	j.down()
}
