package handshake

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/socket"
)

// establish makes the links and hands them to the party, once both sides have introduced themselves.
func (b *bootstrap) establish(theirs message, party Party) (err error) {
	ours := b.host.providers
	order, other := ours, theirs.Providers
	if !b.dialed {
		order, other = other, order
	}
	b.SetName(party.Name)
	b.Identity, b.Info = theirs.Identity, theirs.Data
	b.Providers = slices.DeleteFunc(slices.Clone(order), func(name string) bool { return !slices.Contains(other, name) })
	route := Route{Bootstrap: -1}
	switch {
	case b.Control || len(ours)+len(theirs.Providers) == 0:
		var fd int
		if fd, err = b.Hijack(); err == nil {
			route = Route{"tcp", []core.Link{socket.NewLink(fd)}, -1}
		}
	case len(b.Providers) == 0:
		err = core.Errorf(core.ErrUnavailable, "this process allows the providers [%s], and the peer [%s]",
			strings.Join(ours, ", "), strings.Join(theirs.Providers, ", ")).Fix("give both a --provider list with one in common")
	default:
		route, err = b.chooseProvider(b.Providers)
	}
	if err != nil {
		_ = route.Close()
		return err
	}
	party.Connected(b.Session, route)
	return nil
}

// chooseProvider tries the providers in order. Its results are those of [Session.Reconnect].
func (b *bootstrap) chooseProvider(order []string) (Route, error) {
	h, route := b.host, Route{Bootstrap: -1}
	done, err := b.awaitAdmission()
	if err != nil {
		return route, err
	}
	defer done()
	var failures []error
	for i := 0; i < len(order) && route.Links == nil && !b.hijacked; i++ {
		// A provider that hangs must leave time for those after it, and the last one time to say why it failed.
		limit := h.timeout * 2 / 5
		if i == len(order)-1 {
			limit = h.timeout * 9 / 10
		}
		ctx, cancel := context.WithTimeout(b.ctx, limit)
		links, failure, err := b.try(ctx, h.cfg.Providers[slices.Index(h.providers, order[i])])
		cancel()
		if failure != nil {
			failures = append(failures, fmt.Errorf("%s: %w", order[i], failure))
		}
		if err != nil {
			return route, errors.Join(append(failures, err)...)
		}
		route.Provider, route.Links = order[i], links
	}
	if !b.hijacked {
		if route.Bootstrap, err = b.Hijack(); err != nil {
			return Route{Bootstrap: -1}, errors.Join(err, route.Close())
		}
	}
	if route.Links == nil {
		return route, errNoProvider(failures)
	}
	b.logFallback(route.Provider, failures)
	return route, nil
}

func errNoProvider(failures []error) error {
	return core.Errorf(core.ErrUnavailable, "no allowed provider works:\n%w", errors.Join(failures...))
}

// Check fails if the host has providers, and none of them could make a link with any peer.
// It starts with the last, which needs least, so that a host with a fallback touches no device.
func (h *Host) Check(ctx context.Context) error {
	var failures []error
	for _, p := range slices.Backward(h.cfg.Providers) {
		endpoint, err := p.Open(h.cfg.Env)
		if err == nil {
			if checker, ok := endpoint.(core.Checker); ok {
				err = checker.Check(ctx)
			}
			err = errors.Join(err, endpoint.Close())
		}
		if err == nil {
			if failures != nil {
				h.cfg.Env.Logger.Warn("some allowed providers cannot work", "cause", errors.Join(failures...))
			}
			return nil
		}
		failures = slices.Insert(failures, 0, fmt.Errorf("%s: %w", p.Name(), err))
	}
	if failures == nil {
		return nil
	}
	return cmp.Or(context.Cause(ctx), errNoProvider(failures))
}

// try returns links that have passed their trial, or why this provider failed, or
// the error that broke the bootstrap connection.
func (b *bootstrap) try(ctx context.Context, p core.Provider) (links []core.Link, failure, err error) {
	endpoint, failure := b.host.endpoint(p)
	relay, isRelay := endpoint.(core.Relay)
	if isRelay {
		b.host.Plugged.Store(true)
	}
	opened := message{Step: stepOpened, Relay: isRelay}
	if failure, err = b.agree(&opened, failure); failure != nil || err != nil {
		return nil, failure, err
	}
	connect := endpoint.Connect
	if isRelay && opened.Relay {
		connect = relay.ConnectRelay
	}
	link, failure := connect(ctx, b)
	if failure == nil {
		links = []core.Link{link}
		if striped, ok := link.(core.Striped); ok {
			links = append(links, striped.Rails()...)
		}
	}
	if len(links) > core.MaxRails {
		failure = core.Errorf(core.ErrLimit, "it made %d rails, and the limit is %d", len(links), core.MaxRails)
	}
	if failure, err = b.agree(&message{Step: stepResult}, failure); failure == nil && err == nil {
		failure, err = b.agree(&message{Step: stepResult}, trial(ctx, b, link))
	}
	if failure != nil || err != nil {
		_ = Route{Links: links, Bootstrap: -1}.Close()
		return nil, failure, err
	}
	return links, nil, nil
}

// logFallback says once why the providers before the chosen one failed.
// It is a warning if one of them exists on this machine and should have worked.
func (b *bootstrap) logFallback(chosen string, failures []error) {
	if len(failures) == 0 {
		return
	}
	h, level := b.host, slog.LevelInfo
	h.Fallbacks.Add(1)
	if slices.ContainsFunc(failures, func(err error) bool { return !errors.Is(err, core.ErrUnavailable) }) {
		level = slog.LevelWarn
	}
	if h.firstTime("fallback to " + chosen + level.String()) {
		h.cfg.Env.Logger.Log(b.ctx, level, "falling back to a slower provider", "provider", chosen, "peer", *b.name.Load(), "cause", errors.Join(failures...))
	}
}
