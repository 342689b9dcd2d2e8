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

	b.Control = control
	theirs, err := b.swap(message{Step: stepIntro, Identity: h.Identity, Providers: h.providers, Control: control, Data: party.Info})
	if err != nil {
		return b.explain(err)
	}
	if theirs.Error == ErrCrossed.Error() {
		return ErrCrossed
	}
	if theirs.Error != "" {
		return core.Errorf(core.ErrRefused, "it refused: %s", theirs.Error)
	}
	return b.explain(b.establish(theirs, party))
}

func errNoAnswer(limit time.Duration) error {
	return core.Errorf(core.ErrPeerLost, "it did not answer for %v", limit).
		Fix("check the address, and whether the process there is stopped or behind a firewall")
}
