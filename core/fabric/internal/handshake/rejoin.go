package handshake

import (
	"context"
	"crypto/sha256"
	"errors"
	"slices"
)

// A Rejoin is a new bootstrap connection for a session.
type Rejoin struct {
	// Path stands in for the session in [Session.Reconnect]. The new connection may have other addresses, and be encrypted.
	Path *Session

	Bootstrap int  // its socket, which is the receiver's to close
	Probed    bool // it has shown that better links can be had
}

// Dialed reports whether this side made the connection.
func (s *Session) Dialed() bool { return s.dialed }

func (s *Session) id() [sha256.Size]byte { return sha256.Sum256(s.secret) }

// AllowRejoin has the listener call rejoined, on a handshake's goroutine, for each Redial of the peer until Forget.
func (s *Session) AllowRejoin(rejoined func(Rejoin)) {
	if s.rejoinable = !s.dialed; s.rejoinable {
		s.host.sessions.Store(s.id(), rejoined)
	}
}

// Forget ends AllowRejoin.
func (s *Session) Forget() {
	if s.rejoinable {
		s.host.sessions.Delete(s.id())
	}
}

// Redial starts a goroutine that connects to the listener again, and passes the result to done. If a provider is
// named, that fails unless it can make links which are wanted. Those links are closed again in any case.
func (s *Session) Redial(provider string, wanted func(Route) bool, done func(Rejoin, error)) (cancel func(), err error) {
	h, id := s.host, s.id()
	if err = h.enter(); err != nil {
		return nil, err
	}
	intro := message{Rejoin: id[:]}
	if provider != "" {
		intro.Providers = []string{provider}
	}
	ctx, cancel := context.WithCancel(h.life)
	go func() {
		defer h.running.Done()
		defer cancel()
		var r Rejoin
		err := h.dial(ctx, s.target, intro, func(b *bootstrap, _ message) (err error) {
			r, err = b.rejoin(intro.Providers, wanted)
			return err
		})
		done(r, err)
	}()
	return cancel, nil
}

// acceptRejoin reports no failure. The dialer knows of it, and a probe often fails.
func (b *bootstrap) acceptRejoin(theirs message) {
	var id [sha256.Size]byte
	copy(id[:], theirs.Rejoin)
	rejoined, known := b.host.sessions.Load(id)
	answer := message{Step: stepIntro}
	if !known {
		answer.Error = "it has ended that connection"
	}
	if b.send(answer) != nil || !known {
		return
	}
	if r, err := b.rejoin(theirs.Providers, func(Route) bool { return true }); err == nil {
		rejoined.(func(Rejoin))(r)
	}
}

// rejoin probes the first of the providers, if there is one, and takes over the connection.
func (b *bootstrap) rejoin(providers []string, wanted func(Route) bool) (r Rejoin, err error) {
	b.SetName("the peer")
	if r.Path, r.Probed = b.Session, len(providers) > 0; r.Probed {
		err = b.probe(providers[0], wanted)
	}
	if err == nil {
		r.Bootstrap, err = b.Hijack()
	}
	return r, err
}

var errNoBetter = errors.New("the links are no better than those in use")

func (b *bootstrap) probe(provider string, wanted func(Route) bool) error {
	i := slices.Index(b.host.providers, provider)
	if i < 0 {
		return errNoBetter
	}
	done, err := b.awaitAdmission()
	if err != nil {
		return err
	}
	defer done()
	links, failure, err := b.try(b.ctx, b.host.cfg.Providers[i])
	if failure != nil || err != nil {
		return errors.Join(failure, err)
	}
	route := Route{Provider: provider, Links: links, Bootstrap: -1}
	if b.hijacked || !wanted(route) {
		failure = errNoBetter
	}
	failure, err = b.agree(&message{Step: stepResult}, errors.Join(failure, route.Close()))
	return errors.Join(failure, err)
}
