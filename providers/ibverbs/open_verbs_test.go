//go:build verbs

package ibverbs

import (
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
)

func TestVerbsChoiceOfDevice(t *testing.T) {
	for _, c := range []struct{ asked, met, want [2]string }{
		{met: [2]string{"127.0.0.1", "127.0.0.1"}, want: [2]string{"rxe0", "rxe0"}},
		{met: [2]string{"192.0.2.2", "192.0.2.1"}, want: [2]string{"rxe1", "rxe0"}},
		{asked: [2]string{"rdma1", ""}, met: [2]string{"127.0.0.1", "127.0.0.1"}, want: [2]string{"rxe1", "rxe1"}},
		{asked: [2]string{"rxe0:1", "rxe1"}, met: [2]string{"192.0.2.2", "192.0.2.1"}, want: [2]string{"rxe0", "rxe1"}},
	} {
		links, err := meet(t.Context(), [2]side{openSide(t, c.asked[0], 1<<20), openSide(t, c.asked[1], 1<<20)},
			[2]netip.AddrPort{netip.MustParseAddrPort(c.met[0] + ":1"), netip.MustParseAddrPort(c.met[1] + ":1")})
		require.NoError(t, err)
		assert.Equal(t, c.want, [2]string{links[0].dev.name, links[1].dev.name}, "%+v", c)
		pass(t, links[0], links[1], 10_000)
	}
}

func TestVerbsUnknownInterface(t *testing.T) {
	_, err := New().Open(core.Env{Allocator: untouched{}, Interface: "lo"})
	assert.ErrorIs(t, err, core.ErrUnavailable)
	assert.ErrorContains(t, err, `"lo" is not an active RDMA device`)
	assert.ErrorContains(t, err, "rdma0, rdma1, rxe0, rxe0:1, rxe1, rxe1:1")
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
		_, err := meet(t.Context(), [2]side{a, a}, [2]netip.AddrPort{})
		assert.ErrorIs(t, err, core.ErrPinLimit)
		assert.ErrorContains(t, err, "register 8.0 KiB on rxe0")
		assert.Zero(t, pinned(t))
	})
	from, to := connect(t, a, a)
	pass(t, from, to, 10_000)
}
