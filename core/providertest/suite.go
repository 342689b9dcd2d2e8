package providertest

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"runtime/debug"
	"time"

	"github.com/pinion-ps/pinion/core"
)

const (
	// patience bounds a check. It allows for an emulated machine.
	patience = 2 * time.Minute

	// A ping would wake a node that missed its signal, so an event must come before one is due.
	defaultPrompt = patience / 10

	// lookEvery is how often the watchdog looks. It counts looks rather than reads the
	// clock, so that time for which the whole process stood still is held against nobody.
	lookEvery = 20 * time.Millisecond
)

type check struct {
	name    string
	run     func(*rig)
	applies func(*suite) bool // nil for all providers
}

const connectCheck, hugeCheck = "Connect", "LinkOver2GiB"

var checks = []check{
	{"ConnectCancelled", checkConnectCancelled, nil},
	{"LinkKeepsOrder", checkLinkOrder, nil},
	{"LinkSignals", checkLinkSignals, nil},
	{"LinkBackPressure", checkLinkBackPressure, nil},
	{"LinkLongSlices", checkLongSlices, nil},
	{hugeCheck, checkHuge, func(s *suite) bool { return !s.short }},
	{"LinkCloses", checkLinkCloses, nil},
	{"LinkPolled", checkPolled, linkIs[core.Polled]},
	{"LinkMaps", checkMap, linkIs[core.Mapper]},
	{"LinkDetaches", checkDetach, linkIs[core.Mapper]},
	{"LinkWritesRemotely", checkWriteRemote, linkIs[core.RemoteWriter]},
	{"LinkQueues", checkQueue, linkIs[core.RemoteQueue]},
	{"LinkHalts", checkLinkHalts, linkIs[core.RemoteWriter]},
	{"LinkRails", checkRails, striped},
	{"MessagesKeepOrder", checkOrder, nil},
	{"WakesFromSleep", checkWake, nil},
	{"BackPressure", checkBackPressure, nil},
	{"Transfers", checkTransfers, nil},
	{"BothWaysAtOnce", checkBothWays, nil},
	{"ManyPeers", checkManyPeers, nil},
	{"Revoke", checkRevoke, nil},
	{"CancelTransfer", checkCancel, nil},
	{"CloseInTransfer", checkCloseInTransfer, nil},
	{"Goodbye", checkGoodbye, nil},
	{"DeadPeer", checkDeadPeer, nil},
	{"StoppedPeer", checkStoppedPeer, nil},
	{"Borrow", checkBorrow, linkIs[core.Mapper]},
	{"Quarantine", checkQuarantine, linkIs[core.Mapper]},
	{"QuarantinedTransfers", checkQuarantinedTransfers, linkIs[core.Mapper]},
	{"HeldWindows", checkHeldWindows, linkIs[core.Mapper]},
	{"NoCopy", checkNoCopy, linkIs[core.RemoteWriter]},
	{"SpentBudget", checkSpentBudget, linkIs[core.RemoteWriter]},
	{"Halt", checkHalt, reachesOwnMemory},
	{"Stripes", checkStripes, striped},
	{"Inspector", checkInspector, providerIs[core.Inspector]},
	{"Planner", checkPlanner, providerIs[core.Planner]},
}

func linkIs[T any](s *suite) bool {
	_, ok := s.sample.(T)
	return ok
}

func providerIs[T any](s *suite) bool {
	_, ok := s.provider.(T)
	return ok
}

// reachesOwnMemory is false for a plugin, which is given only the pool.
func reachesOwnMemory(s *suite) bool { return linkIs[core.RemoteWriter](s) && !s.relay }

func striped(s *suite) bool { return len(s.sample.(core.Striped).Rails()) > 0 }

// A suite is one run of the checks on one provider.
type suite struct {
	options
	provider core.Provider
	sample   core.Link // closed, and kept for the interfaces that it has
	relay    bool      // its endpoints are a [core.Relay]
	hung     bool
}

func newSuite(p core.Provider, opts []Option) *suite {
	s := &suite{provider: p, options: options{prompt: defaultPrompt, stuck: patience / 4}}
	for _, opt := range opts {
		opt(&s.options)
	}
	return s
}

// all yields each check that applies, and the function that makes it.
func (s *suite) all(ctx context.Context) iter.Seq2[string, func() error] {
	return func(yield func(string, func() error) bool) {
		// Libraries keep descriptors from their first use, so this one is not searched for leaks.
		r := s.attempt(ctx, check{name: connectCheck, run: checkConnect})
		if !yield(connectCheck, r.err) || r.err() != nil {
			return
		}
		s.sample, s.relay = r.guard.lastLink(), r.guard.relay.Load()
		for _, c := range checks {
			if s.hung || ctx.Err() != nil {
				return
			}
			if (c.applies == nil || c.applies(s)) && !yield(c.name, func() error { return s.run(ctx, c) }) {
				return
			}
		}
	}
}

// run makes a check, and then looks for what it left behind.
func (s *suite) run(ctx context.Context, c check) error {
	before, err := takeInventory()
	if err != nil {
		return err
	}
	if err = s.attempt(ctx, c).err(); err != nil {
		return err
	}
	for deadline := time.Now().Add(s.prompt); ; time.Sleep(lookEvery) {
		late := time.Now().After(deadline)
		if err = before.leaks(); err == nil || late {
			return err
		}
	}
}

// attempt makes a check on a goroutine of its own, which it abandons if that hangs.
func (s *suite) attempt(ctx context.Context, c check) *rig {
	limit := patience
	if c.name == hugeCheck {
		limit *= 4
	}
	r := &rig{options: s.options, provider: s.provider, peerTimeout: patience}
	r.guard = &guard{provider: s.provider, report: &r.report}
	r.ctx, r.cancel = context.WithTimeout(ctx, limit)
	defer r.cancel()
	done := make(chan struct{})
	go func() {
		debug.SetPanicOnFault(true)
		defer close(done)
		defer r.rescue()
		defer r.close()
		defer r.rescue()
		c.run(r)
	}()
	ticker := time.NewTicker(lookEvery)
	defer ticker.Stop()
	for grace := s.stuck; ; {
		select {
		case <-done:
			return r
		case <-ticker.C:
		}
		if r.ctx.Err() != nil {
			grace -= lookEvery
		}
		hang := r.guard.stuckCall(s.stuck, grace < 0)
		if hang == nil && grace < 0 {
			hang = errors.New("the check has not returned")
		}
		if hang != nil {
			r.fail(fmt.Errorf("%w, so no further check is made", hang))
			s.hung = true
			return r
		}
	}
}
