package server

import (
	"context"
	"time"

	"github.com/pinion-ps/pinion/core/backoff"
	"github.com/pinion-ps/pinion/kv/internal/client"
	"github.com/pinion-ps/pinion/kv/internal/membership"
	"github.com/pinion-ps/pinion/kv/internal/session"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// storageHost is the server as its storage sees it.
type storageHost struct{ *Server }

func (h storageHost) Run(f func())   { h.Node.Run(f) }
func (h storageHost) Fail(err error) { h.Process.Fail(err) }

func (h storageHost) Each(count, others int, work func(int)) { h.host.Loops.Each(count, others, work) }

func (h storageHost) Changed() { h.report() }

func (h storageHost) Reschedule() {
	if store := h.host.Storage.Store; store != nil {
		h.alarm.Set(store.Deadline())
	}
}

func (s *Server) tick() {
	if store := s.host.Storage.Store; store != nil {
		store.Tick(time.Now())
		s.alarm.Set(store.Deadline())
	}
}

func (h storageHost) DropClients(why error) {
	h.drop(why)
	for a := range h.sessions {
		a.drop(why)
	}
}

func (h storageHost) WantCheckpoint() bool {
	select {
	case h.due <- h.host.Storage.State.Latest.Version + 1:
	default:
	}
	return !h.saveFailed.Load()
}

// sweep tries until it has succeeded, and then calls done on the first loop.
func (s *Server) sweep(name string, done func()) {
	s.Spawn(func() {
		select {
		case <-s.serving:
		case <-s.Life.Done():
		}
		for pauses := (backoff.Backoff{Min: 10 * time.Millisecond, Max: s.PeerTimeout / 8}); s.Life.Err() == nil; _ = pauses.Sleep(s.Life) {
			err := s.cfg.Sweep(s.Life, name)
			if err == nil {
				s.Node.Run(done)
				return
			}
			s.Logger.Debug("an unfinished version could not be removed yet", "name", name, "cause", err)
		}
	})
}

// A question waits for another server's answer.
type question struct {
	ctx      context.Context
	order    wire.Order
	answered func(wire.Outcome)
}

// Ask has one goroutine and one connection for each server that has questions waiting, and none otherwise.
func (h storageHost) Ask(ctx context.Context, rank int, order wire.Order, answered func(wire.Outcome)) {
	waiting, asking := h.questions[rank]
	h.questions[rank] = append(waiting, question{ctx, order, answered})
	if !asking {
		h.Spawn(func() { h.askAll(rank) })
	}
}

func (s *Server) askAll(rank int) {
	var admin client.Admin
	defer func() { admin.Close() }()
	for {
		var questions []question
		s.Call(func() {
			if questions, s.questions[rank] = s.questions[rank], nil; questions == nil {
				delete(s.questions, rank)
			}
		})
		if questions == nil {
			return
		}
		for _, q := range questions {
			for pauses := session.Redial(); q.ctx.Err() == nil && s.ask(&admin, rank, q) != nil; {
				admin.Close()
				admin = client.Admin{}
				_ = pauses.Sleep(q.ctx) // The loop sees if it has ended.
			}
		}
	}
}

// ask makes one attempt.
func (s *Server) ask(admin *client.Admin, rank int, q question) (err error) {
	if *admin == (client.Admin{}) {
		if err = s.Member.Until(q.ctx, func(m *membership.Member) bool { return m.Servers != nil }); err != nil {
			return err
		}
		if *admin, err = client.DialAdmin(q.ctx, s.Member, rank, s.Member.View().Servers.List[rank]); err != nil {
			return err
		}
	}
	o, err := admin.Order(q.ctx, q.order)
	if err == nil {
		s.Node.Run(func() { q.answered(o) })
	}
	return err
}
