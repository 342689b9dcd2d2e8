package fabric

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/socket"
)

// trialSize spans several packets, so that a wrong MTU shows in the trial.
const trialSize = 12 << 10

func (n *Node) providerNames() []string {
	names := make([]string, len(n.cfg.Providers))
	for i, p := range n.cfg.Providers {
		names[i] = p.Name()
	}
	return names
}

// join makes the link and the peer, once both sides have introduced themselves.
func (n *Node) join(ctx context.Context, m *meeting, theirs note, control bool, name string, h Handler) (*Peer, error) {
	local, remote := m.Addrs()
	var link core.Link
	provider := "tcp"
	if control || len(n.cfg.Providers)+len(theirs.Providers) == 0 {
		fd, err := m.Hijack()
		if err != nil {
			return nil, err
		}
		link = socket.NewLink(fd)
	} else {
		var err error
		if link, provider, err = n.choose(ctx, m, theirs.Providers, name); err != nil {
			return nil, err
		}
	}
	p := newPeer(n, link, h, name)
	p.identity, p.info, p.provider, p.control, p.local, p.remote = theirs.Identity, theirs.Data, provider, control, local, remote
	if !m.hijacked {
		// The kernel closes this socket when the peer dies, which a device may never notice.
		var err error
		if p.meeting, err = m.Hijack(); err != nil {
			return nil, errors.Join(err, link.Close())
		}
	}
	n.attach(p)
	return p, nil
}

// choose tries the providers that both sides allow, in the dialer's order.
func (n *Node) choose(ctx context.Context, m *meeting, theirs []string, peer string) (core.Link, string, error) {
	ours := n.providerNames()
	order := ours
	if !m.dialed {
		order = theirs
	}
	var failures []error
	for _, name := range order {
		i := slices.Index(ours, name)
		if i < 0 || !slices.Contains(theirs, name) {
			continue
		}
		link, failure, err := n.try(ctx, m, n.cfg.Providers[i])
		if failure != nil {
			failures = append(failures, fmt.Errorf("%s: %w", name, failure))
		}
		if err != nil {
			return nil, "", errors.Join(append(failures, err)...)
		}
		if link != nil {
			n.logFall(name, peer, failures)
			return link, name, nil
		}
		if m.hijacked {
			break
		}
	}
	if len(failures) == 0 {
		return nil, "", core.Errorf(core.ErrUnavailable, "this process allows the providers [%s], and the peer [%s]",
			strings.Join(ours, ", "), strings.Join(theirs, ", ")).Fix("give both a --provider list with one in common")
	}
	return nil, "", core.Errorf(core.ErrUnavailable, "no allowed provider works:\n%w", errors.Join(failures...))
}

// try returns a link that has passed its trial, or why this provider failed, or
// the error that broke the meeting.
func (n *Node) try(ctx context.Context, m *meeting, p core.Provider) (link core.Link, failure, err error) {
	endpoint, failure := n.endpoint(p)
	if failure, err = m.agree(stepOpened, failure); failure != nil || err != nil {
		return nil, failure, err
	}
	// A provider that hangs must leave time for those after it.
	ctx, cancel := context.WithTimeout(ctx, n.handshakeTimeout()/3)
	defer cancel()
	agree := func(ours error) (error, error) {
		if m.hijacked {
			return ours, nil
		}
		return m.agree(stepVerdict, ours)
	}
	link, failure = endpoint.Connect(ctx, m)
	connected := failure == nil
	if failure, err = agree(failure); failure == nil && err == nil {
		failure, err = agree(trial(ctx, link))
	}
	if failure == nil && err == nil {
		return link, nil, nil
	}
	if connected {
		_ = link.Close()
	}
	return nil, failure, err
}

// trial sends known bytes each way.
func trial(ctx context.Context, link core.Link) error {
	pattern := make([]byte, trialSize)
	_, _ = rand.NewChaCha8([32]byte{}).Read(pattern)
	got := make([]byte, trialSize)
	polled, _ := link.(core.Polled)
	pause := 20 * time.Microsecond
	for sent, read := 0, 0; sent < trialSize || read < trialSize; {
		if polled != nil {
			polled.Poll()
		}
		var w, r int
		var err error
		if sent < trialSize {
			w, err = link.Write([][]byte{pattern[sent:]})
		}
		if err == nil && read < trialSize {
			r, err = link.Read(got[read:])
		}
		sent, read = sent+w, read+r
		if err == nil && ctx.Err() != nil {
			err = fmt.Errorf("%d of %d bytes arrived in the time allowed", read, trialSize)
		}
		if err != nil {
			return fmt.Errorf("trial transfer: %w", err)
		}
		if w+r == 0 {
			time.Sleep(pause)
			pause = min(2*pause, 5*time.Millisecond)
		}
	}
	if !bytes.Equal(got, pattern) {
		return errors.New("trial transfer: the bytes that arrived are not those that were sent")
	}
	return nil
}

// logFall says once why better providers than the chosen one were passed over.
// It is a warning if one of them is there and failed.
func (n *Node) logFall(chosen, peer string, failures []error) {
	if len(failures) == 0 {
		return
	}
	level := slog.LevelInfo
	if slices.ContainsFunc(failures, func(err error) bool { return !errors.Is(err, core.ErrUnavailable) }) {
		level = slog.LevelWarn
	}
	if n.firstTime("fall to " + chosen + level.String()) {
		n.cfg.Logger.Log(n.life, level, "falling back to a slower provider",
			"provider", chosen, "peer", peer, "cause", errors.Join(failures...))
	}
}

func (n *Node) logOnce(topic, message string, args ...any) {
	if n.firstTime(topic) {
		n.cfg.Logger.Warn(message, args...)
	}
}

func (n *Node) firstTime(topic string) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	first := !n.logged[topic]
	n.logged[topic] = true
	return first
}
