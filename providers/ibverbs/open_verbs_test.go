//go:build verbs

package ibverbs

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
)

func TestVerbsChoiceOfDevice(t *testing.T) {
	for _, c := range []struct{ asked, want [2]string }{
		{asked: [2]string{"rdma1", "192.0.2.2"}, want: [2]string{"rxe1", "rxe1"}},
		{asked: [2]string{"rxe0:1", "rxe1"}, want: [2]string{"rxe0", "rxe1"}},
		{asked: [2]string{"lo, 192.0.2.2/32", "rdma0"}, want: [2]string{"rxe1", "rxe0"}},
	} {
		from, to := connect(t, openSide(t, c.asked[0], 1<<20), openSide(t, c.asked[1], 1<<20))
		assert.Equal(t, c.want, [2]string{from.dev.name, to.dev.name}, "%+v", c)
		pass(t, from, to, 10_000)
	}
}

func TestVerbsRailsFollowTheBudget(t *testing.T) {
	for budget, rails := range map[int64]int{deviceBudget: 0, 2 * deviceBudget: 1} {
		from, to := connect(t, openSide(t, "", budget), openSide(t, "192.0.2.0/24", 2*deviceBudget))
		require.Len(t, from.rails, rails)
		require.Len(t, to.rails, rails)
		for i, rail := range from.rails {
			assert.NotEqual(t, from.dev, rail.(*link).dev)
			pass(t, rail.(*link), to.rails[i].(*link), 10_000)
		}
	}
}

func TestVerbsUnknownInterface(t *testing.T) {
	_, err := New().Open(core.Env{Allocator: untouched{}, Network: core.Network{Interface: "lo"}})
	assert.ErrorIs(t, err, core.ErrUnavailable)
	assert.ErrorContains(t, err, `"lo" is not an active RDMA device`)
	assert.ErrorContains(t, err, "192.0.2.0/24, rdma0, rdma1, rxe0, rxe0:1, rxe1, rxe1:1")
}

// The library is loaded once, so the test runs itself again with a broken one in its place.
func TestVerbsWithoutTheLibrary(t *testing.T) {
	const child = "PINION_TEST_BROKEN_LIBRARY"
	if os.Getenv(child) != "" {
		_, err := New().Open(core.Env{Allocator: untouched{}})
		assert.ErrorIs(t, err, core.ErrUnavailable)
		assert.ErrorContains(t, err, "load libibverbs for rxe0, rxe1: ")
		assert.ErrorContains(t, err, "install rdma-core")
		return
	}
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "libibverbs.so.1"), nil, 0o600))
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), child+"=1", "LD_LIBRARY_PATH="+dir)
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
	assert.Contains(t, string(out), "PASS: "+t.Name())
}

func TestVerbsTakesLessWhenTheKernelRefuses(t *testing.T) {
	withMemlock(t, 2*minReserve)
	a := openSide(t, "rxe0", 1<<30)
	from, to := connect(t, a, a)
	assert.Equal(t, 2*minReserve, pinned(t))
	pass(t, from, to, 100_000)
}

func TestVerbsMemlockBelowTheSmallestReserve(t *testing.T) {
	a := openSide(t, "rxe0", 1<<20)
	t.Run("Refused", func(t *testing.T) {
		withMemlock(t, minReserve/2)
		_, err := meet(t.Context(), [2]side{a, a})
		assert.ErrorIs(t, err, core.ErrPinLimit)
		assert.ErrorContains(t, err, "register 8.0 KiB on rxe0")
		assert.Zero(t, pinned(t))
	})
	from, to := connect(t, a, a)
	pass(t, from, to, 10_000)
}
