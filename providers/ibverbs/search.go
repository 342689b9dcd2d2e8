//go:build cgo

package ibverbs

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/ports"
)

const (
	// A pair of ports that works passes its trial in microseconds. One that does not gives no error,
	// and only times out. If all do, the best pair is tried again for longer, in case the host is busy.
	trialTimeout     = time.Second
	lastTrialTimeout = 10 * time.Second

	// suspectLife is how long a pair that failed its trial is tried last.
	suspectLife = time.Minute

	// maxAttempts limits the pairs tried for one peer, and maxFailures those that an error quotes.
	maxAttempts = 256
	maxFailures = 4
)

// A search finds the rails to one peer. The dialer picks each pair of ports to try,
// and the listener follows.
type search struct {
	endpoint     *endpoint
	bootstrap    core.Meeting
	own          []ports.Port
	ours, theirs []ports.Address

	used     []ports.Pair
	links    []*link
	attempts int
	failures []error
	broken   error // of the bootstrap connection
}

func (e *endpoint) Connect(ctx context.Context, m core.Meeting) (core.Link, error) {
	own, err := e.usable()
	if err != nil {
		return nil, err
	}
	e.survey(ctx, own)
	local, _ := m.Addrs()
	s := &search{endpoint: e, bootstrap: m, own: own, ours: e.offer(own, local.Addr())}
	message, err := m.Exchange(ctx, encode(stepOffer, s.ours...))
	if err == nil {
		s.theirs, err = parseOffer(message)
	}
	if err != nil {
		return nil, err
	}
	if m.Dialed() {
		s.lead(ctx)
	} else {
		s.follow(ctx)
	}
	if len(s.failures) > 0 {
		hostPorts.stale.Store(true)
		e.env.Logger.Debug("some pairs of RDMA ports do not work", "cause", errors.Join(s.failures...))
	}
	if err = s.outcome(); err != nil {
		for _, l := range s.links {
			err = errors.Join(err, l.Close())
		}
		return nil, err
	}
	first := s.links[0]
	for _, l := range s.links[1:] {
		first.rails = append(first.rails, l)
	}
	first.counted = true
	e.peers.Add(1)
	return first, nil
}

func (s *search) outcome() error {
	switch {
	case s.broken != nil:
		return errors.Join(append(s.failures, s.broken)...)
	case len(s.links) > 0:
		return nil
	case len(s.failures) > 0:
		return errors.Join(s.failures...)
	}
	return core.Errorf(core.ErrUnavailable, "no RDMA port here, %v, is on a network with one of the peer's, %v", s.own, s.theirs).
		Fix("connect both to one InfiniBand subnet or one RoCE network, and check --interface on each")
}

func (s *search) lead(ctx context.Context) {
	order := ports.Order(s.ours, s.theirs, func(i int, to ports.Address) bool { return s.own[i].Routes(to) })
	trusted := slices.DeleteFunc(slices.Clone(order), s.suspect)
	order = slices.Concat(trusted, slices.DeleteFunc(order, func(p ports.Pair) bool { return slices.Contains(trusted, p) }))
	for _, pair := range order {
		if len(s.links) == 0 {
			s.pick(ctx, pair, trialTimeout)
		}
	}
	if i := slices.IndexFunc(order, s.suspect); i >= 0 && len(s.links) == 0 {
		s.pick(ctx, order[i], lastTrialTimeout)
	}
	// The search for more rails ends at the first trial that times out, because other peers may be waiting.
	for _, pair := range trusted {
		if len(s.links) > 0 && !s.suspect(pair) && ports.Adds(s.ours, s.theirs, s.used, pair) && !s.pick(ctx, pair, trialTimeout) && s.suspect(pair) {
			break
		}
	}
	// A bond sends each queue pair over one of its members, and a switch over one of its paths.
	for _, pair := range slices.Clone(s.used) {
		ours, theirs := s.ours[pair.Ours].QueuePairs, s.theirs[pair.Theirs].QueuePairs
		for n := max(ours, theirs); n > 1 && min(ours, theirs) > 0 && s.pick(ctx, pair, trialTimeout); {
			n--
		}
	}
	if s.broken == nil {
		_, s.broken = s.bootstrap.Exchange(ctx, encode[pick](stepPick))
	}
}

// pick has both sides try a pair, and reports whether that made a rail.
func (s *search) pick(ctx context.Context, pair ports.Pair, timeout time.Duration) bool {
	if ctx.Err() != nil && len(s.links)+len(s.failures) == 0 {
		s.note(context.Cause(ctx))
	}
	if s.broken != nil || ctx.Err() != nil || s.attempts == maxAttempts || len(s.links) == cmp.Or(s.endpoint.env.Streams, core.MaxRails) {
		return false
	}
	choice := pick{Dialer: uint8(pair.Ours), Listener: uint8(pair.Theirs), Milliseconds: uint16(timeout.Milliseconds())}
	_, s.broken = s.bootstrap.Exchange(ctx, encode(stepPick, choice))
	return s.broken == nil && s.attempt(ctx, pair, timeout)
}

func (s *search) follow(ctx context.Context) {
	for s.broken == nil {
		var message []byte
		var choice *pick
		if message, s.broken = s.bootstrap.Exchange(ctx, nil); s.broken == nil {
			choice, s.broken = parsePick(message, len(s.theirs), len(s.ours))
		}
		switch {
		case choice == nil:
			return
		case s.attempts == maxAttempts || len(s.links) == core.MaxRails:
			s.broken = core.Errorf(core.ErrProtocol, "the peer asked for over %d rails or %d attempts", core.MaxRails, maxAttempts)
		default:
			s.attempt(ctx, ports.Pair{Ours: int(choice.Listener), Theirs: int(choice.Dialer)}, time.Duration(choice.Milliseconds)*time.Millisecond)
		}
	}
}

// note keeps a failure, unless it repeats one or there are enough.
func (s *search) note(failure error) {
	if len(s.failures) < maxFailures && !slices.ContainsFunc(s.failures, func(err error) bool { return err.Error() == failure.Error() }) {
		s.failures = append(s.failures, failure)
	}
}

type addressPair struct {
	ours, theirs [16]byte
	kind         ports.Kind
	partition    uint16
}

func (s *search) key(pair ports.Pair) addressPair {
	ours := s.ours[pair.Ours]
	return addressPair{ours.GID, s.theirs[pair.Theirs].GID, ours.Kind, ours.Partition}
}

func (s *search) suspect(pair ports.Pair) bool {
	e := s.endpoint
	e.mu.Lock()
	defer e.mu.Unlock()
	return time.Since(e.suspects[s.key(pair)]) < suspectLife
}

// judge remembers how a pair's trial went, so that the next peer on that host need not wait for it.
func (s *search) judge(pair ports.Pair, passed bool) {
	e := s.endpoint
	e.mu.Lock()
	defer e.mu.Unlock()
	if delete(e.suspects, s.key(pair)); !passed {
		maps.DeleteFunc(e.suspects, func(_ addressPair, when time.Time) bool { return time.Since(when) > suspectLife })
		e.suspects[s.key(pair)] = time.Now()
	}
}
