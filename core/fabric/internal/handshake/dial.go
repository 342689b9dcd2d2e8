package handshake

import (
	"context"
	"time"

	"github.com/pinion-ps/pinion/core"
)

// Dial shakes hands with the target, which has at least one address. A control connection stays on TCP.
func (h *Host) Dial(ctx context.Context, to Target, control bool, party Party) error {
	if err := h.enter(); err != nil {
		return err
	}
	defer h.running.Done()
	return h.dial(ctx, to, message{Providers: h.providers, Control: control, Data: party.Info}, func(b *bootstrap, theirs message) error {
		b.Control, b.target = control, Target{Addrs: to.Addrs, Identity: theirs.Identity}
		return b.establish(theirs, party)
	})
}

// dial goes as far as the introductions, and leaves the rest to finish.
func (h *Host) dial(ctx context.Context, to Target, intro message, finish func(b *bootstrap, theirs message) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(h.life, func() { cancel(context.Cause(h.life)) })()

	// A stopped process must be noticed within the peer timeout, even if that is too short for making links.
	limit := h.cfg.silenceLimit()
	silence := time.AfterFunc(limit, func() { cancel(errNoAnswer(limit)) })
	defer silence.Stop()
	won, err := h.reach(ctx, to)
	if err != nil {
		return err
	}
	defer won.cancel()
	defer won.end()
	b := won.bootstrap
	silence.Stop()
	b.watchdog.Reset(h.timeout)

	intro.Step, intro.Identity = stepIntro, h.Identity
	theirs, err := b.swap(intro)
	if err != nil {
		return b.explain(err)
	}
	if theirs.Error == ErrCrossed.Error() {
		return ErrCrossed
	}
	if theirs.Error != "" {
		return core.Errorf(core.ErrRefused, "it refused: %s", theirs.Error)
	}
	return b.explain(finish(b, theirs))
}

func errNoAnswer(limit time.Duration) error {
	return core.Errorf(core.ErrPeerLost, "it did not answer for %v", limit).
		Fix("check the address, and whether the process there is stopped or behind a firewall")
}
