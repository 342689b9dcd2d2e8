package server

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/pinion-ps/pinion/kv/internal/process"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// Sample adds the server's readiness and its report.
func (s *Server) Sample(ctx context.Context, sample *process.Sample) {
	if !s.Serving() {
		sample.NotReady = errors.New("it waits for the other servers, or loads its store")
		return
	}
	reports := make(chan wire.ServerReport, 1)
	s.Node.Run(func() { reports <- s.describe() })
	select {
	case report := <-reports:
		sample.Server = &report
		if report.Paused != "" {
			sample.NotReady = errors.New(report.Paused)
		}
	case <-ctx.Done():
		sample.NotReady = context.Cause(ctx)
	case <-s.Life.Done():
		sample.NotReady = wire.ErrClosed
	}
}

func (s *Server) describe() wire.ServerReport {
	stored := s.host.Storage
	r := wire.ServerReport{
		Clients: map[string]int{}, Traffic: map[string]wire.Traffic{}, Pool: s.Pool.Stats(), Transport: s.Node.Stats(),
		Durable: s.disk != nil, Checkpoint: stored.State.Latest.Version, Saves: stored.Saves,
	}
	if stored.State.Sealed {
		r.Paused = "it refuses writes until a server that has stopped is back"
	}
	if stored.Store == nil {
		r.Paused = "it is loading its store"
	} else {
		stored.Store.Describe(&r, wire.MaxListed)
	}
	for c := range s.conns {
		if c.Hello.From == wire.Worker {
			r.Clients[c.Peer.Provider()]++
		}
	}
	for provider, t := range s.host.Traffic {
		r.Traffic[provider] = *t
	}
	if s.Exchanges != nil {
		s.Exchanges.AddTraffic(r.Traffic)
	}
	r.Names = s.versions.Report()
	r.Waits, r.Waiting = s.waits()
	r.Slowest = slices.DeleteFunc(slices.Clone(s.rounds.Lags), func(l wire.Lag) bool { return l.Time == 0 })
	slices.SortFunc(r.Slowest, func(a, b wire.Lag) int { return cmp.Compare(b.Time, a.Time) })
	r.Slowest = r.Slowest[:min(len(r.Slowest), wire.MaxListed)]
	return r
}
