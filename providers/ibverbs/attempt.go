//go:build cgo

package ibverbs

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/ports"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/verbs"
)

const (
	// maxReads covers the round trip with pieces of any size that is read.
	maxReads = 16

	// A neighbour that does not answer is looked for once more for each retryEvery that a trial is allowed.
	retryEvery = 3 * time.Second
)

// attempt tries one pair of ports, as the peer does, and reports whether that made a rail.
func (s *search) attempt(ctx context.Context, pair ports.Pair, timeout time.Duration) bool {
	s.attempts++
	l, err := s.endpoint.newLink(ctx, s.own, s.own[pair.Ours], s.theirs[pair.Theirs])
	if err = s.shakeHands(ctx, l, err, pair, timeout); err == nil {
		within, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		if err = s.bootstrap.Trial(within, l); err != nil {
			err = core.Errorf(core.ErrPeerLost, "%s: %w", l, err).
				Fix("check that the two ports reach each other, and that every switch between them passes packets of their MTU, %d bytes", l.attr.MTU)
		}
		s.judge(pair, err == nil)
	}
	if err != nil {
		if l != nil {
			err = errors.Join(err, l.Close())
		}
		s.note(err)
		return false
	}
	s.used, s.links = append(s.used, pair), append(s.links, l)
	s.endpoint.env.Logger.Debug("connected a queue pair", "port", l.port.String(), "peer", l.peer.String(),
		"mtu", l.attr.MTU, "depth", l.depth, "window", l.terms.Window, "standing", l.terms.Standing, "inline", l.qp.Inline)
	return true
}

// shakeHands connects l's queue pair, and waits until the peer's is connected too.
// If l could not be made, it tells the peer why.
func (s *search) shakeHands(ctx context.Context, l *link, failure error, pair ports.Pair, timeout time.Duration) error {
	psn := uint32(core.NewID() % (1 << 24))
	var message []byte
	if failure == nil {
		message = encode(stepHello, hello{
			QP: l.qp.Number, PSN: psn, MTU: uint16(l.attr.MTU), Reads: uint8(l.dev.verbs.MaxReads), NeedsGRH: l.attr.NeedsGRH,
			Terms: l.terms, SlotsAt: verbs.Address(l.dev.receiveMem), SlotsKey: uint32(l.dev.keys.Remote),
		})
	}
	message, err := s.swap(ctx, message, failure)
	if err != nil {
		return err
	}
	theirs, err := parseHello(message)
	if err == nil {
		network := s.endpoint.env.Network
		l.attr.MTU = min(l.attr.MTU, int(theirs.MTU))
		err = l.connect(theirs, verbs.Path{
			Port: l.port.Number, GIDIndex: l.port.GIDIndex, PartitionIndex: l.port.PartitionIndex, MTU: l.attr.MTU, PSN: psn,
			Reads: min(l.dev.verbs.MaxReads, int(theirs.Reads), maxReads), Patience: l.dev.patience, Retries: int(timeout / retryEvery),
			TrafficClass: network.TrafficClass, ServiceLevel: network.ServiceLevel,
			Global: l.peer.Kind != ports.InfiniBand || l.attr.NeedsGRH || theirs.NeedsGRH, PeerGID: l.peer.GID, PeerLID: l.peer.LID,
			PeerQP: theirs.QP, PeerPSN: theirs.PSN,
		})
	}
	if message, err = s.swap(ctx, encode[byte](stepReady), err); err != nil {
		s.judge(pair, false)
		return err
	}
	if s.broken = parseReady(message); s.broken == nil {
		l.greet()
	}
	return s.broken
}

// swap exchanges a message, or this side's failure in its place. It fails if either side has.
func (s *search) swap(ctx context.Context, ours []byte, failure error) (theirs []byte, err error) {
	if failure != nil {
		ours = encodeRefusal(failure)
	}
	theirs, s.broken = s.bootstrap.Exchange(ctx, ours)
	if failure == nil && s.broken == nil {
		if why := parseRefusal(theirs); why != nil {
			failure = fmt.Errorf("on the peer: %w", why)
		}
	}
	if failure == nil {
		failure = s.broken
	}
	return theirs, failure
}
