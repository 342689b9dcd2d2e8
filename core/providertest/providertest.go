// Package providertest checks that a provider keeps the promises of package core.
//
//	func TestConformance(t *testing.T) { providertest.Run(t, myprovider.New()) }
//
// The checks connect nodes within the test's process, over loopback. They look at
// the whole process for leaks, so the test must not be parallel.
package providertest

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/pinion-ps/pinion/core"
)

// An Option changes how the provider is opened.
type Option func(*options)

type options struct{ interfaces [2]string }

// Interfaces sets [core.Env.Interface] for the side that dials and the side that listens.
func Interfaces(dialer, listener string) Option {
	return func(o *options) { o.interfaces = [2]string{dialer, listener} }
}

// Run makes every check, each as a subtest. Optional interfaces are checked if
// the provider's links have them.
func Run(t *testing.T, provider core.Provider, opts ...Option) {
	var o options
	for _, opt := range opts {
		opt(&o)
	}
	run := func(t *testing.T, check func(*rig)) {
		r := newRig(t, provider, o)
		defer r.close()
		check(r)
	}
	// Libraries keep descriptors from their first use, and those are no leak.
	var link core.Link
	if !t.Run("Connect", func(t *testing.T) { run(t, func(r *rig) { link = checkConnect(r) }) }) {
		return
	}
	type check struct {
		name string
		run  func(*rig)
	}
	checks := []check{
		{"MessagesKeepOrder", checkOrder},
		{"WakesFromSleep", checkWake},
		{"BackPressure", checkBackPressure},
		{"Transfers", checkTransfers},
		{"BothWaysAtOnce", checkBothWays},
		{"ManyPeers", checkManyPeers},
		{"Revoke", checkRevoke},
		{"CancelTransfer", checkCancel},
		{"Goodbye", checkGoodbye},
		{"DeadPeer", checkDeadPeer},
		{"StoppedPeer", checkStoppedPeer},
	}
	if _, ok := link.(core.Mapper); ok {
		checks = append(checks, check{"Borrow", checkBorrow}, check{"Quarantine", checkQuarantine})
	}
	if _, ok := link.(core.RemoteWriter); ok {
		checks = append(checks, check{"NoCopy", checkNoCopy}, check{"SpentBudget", checkSpentBudget}, check{"Halt", checkHalt})
	}
	if striped, ok := link.(core.Striped); ok && len(striped.Rails()) > 0 {
		checks = append(checks, check{"Stripes", checkStripes})
	}
	for _, c := range checks {
		t.Run(c.name, func(t *testing.T) {
			goroutines, descriptors := goleak.IgnoreCurrent(), countDescriptors(t)
			run(t, c.run)
			goleak.VerifyNone(t, goroutines)
			assert.LessOrEqual(t, countDescriptors(t), descriptors, "open descriptors")
		})
	}
}

func countDescriptors(t *testing.T) int {
	entries, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	return len(entries)
}
