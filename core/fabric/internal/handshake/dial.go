package handshake

import (
	"cmp"
	"context"
	"net"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/internal/oserr"
)

// Dial shakes hands with the host that listens at addr. A control connection stays on TCP.
func (h *Host) Dial(ctx context.Context, addr string, control bool, party Party) error {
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
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
	if err != nil {
		return cmp.Or(context.Cause(ctx), oserr.WithRemedy(err))
	}
	b := h.newBootstrap(conn, true)
	defer b.watch(ctx, h.timeout, errNoAnswer(h.timeout))()
	if b.Local == b.Remote {
		// Dialling a free local port again and again ends with TCP connecting it to itself.
		return &net.OpError{Op: "dial", Net: "tcp", Addr: conn.RemoteAddr(), Err: unix.ECONNREFUSED}
	}
	if err = b.authenticate(addr); err != nil {
		return b.explain(err)
	}
	silence.Stop()
	b.watchdog.Reset(h.timeout)

	b.Control = control
	theirs, err := b.swap(message{Step: stepIntro, Identity: h.Identity, Providers: h.providers, Control: control, Data: party.Info})
	if err != nil {
		return b.explain(err)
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
