package server

import (
	"context"
	"fmt"
	"strings"
	"syscall"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/backoff"
	"github.com/pinion-ps/pinion/kv/internal/client"
	"github.com/pinion-ps/pinion/kv/internal/storage"
	"github.com/pinion-ps/pinion/kv/internal/storage/checkpoint"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// maxLeading limits the checkpoints that clients have asked one server for, and that have not ended.
const maxLeading = 16

// order takes a client's request for a checkpoint, or a step or a question from a client or a server. An error is a breach of the protocol.
func (s *Server) order(from *storage.Caller, order wire.Order, reply storage.Reply) error {
	switch err := s.host.Storage.CheckOrder(order); {
	case err != nil:
		reply(wire.Outcome{}, err)
	case order.Step != wire.StepTake:
		return s.host.Storage.Order(from, order, reply)
	case s.leading >= maxLeading:
		reply(wire.Outcome{}, storage.TooManyCheckpoints(s.host.Rank))
	default:
		s.leading++
		s.Spawn(func() {
			o, err := s.lead(s.Life, checkpoint.Leader{Always: true})
			s.Node.Run(func() { s.leading--; reply(o, err) })
		})
	}
	return nil
}

// An adminSession is a goroutine's way to give orders to every server. It reaches this one with no connection,
// so that a server whose clients have taken all its descriptors can still save.
type adminSession struct {
	server *Server
	list   []wire.ServerAddr
	admins []client.Admin
	caller storage.Caller
	end    context.CancelCauseFunc
}

// openSession returns a context that ends if the store is replaced. The caller closes the session.
func (s *Server) openSession(ctx context.Context) (*adminSession, context.Context, error) {
	servers := s.Member.View().Servers
	if servers == nil {
		return nil, nil, core.Errorf(wire.ErrCheckpoint, "the servers have not all joined")
	}
	a := &adminSession{server: s, list: servers.List, admins: make([]client.Admin, len(servers.List))}
	ctx, a.end = context.WithCancelCause(ctx)
	s.Node.Run(func() { s.sessions[a] = struct{}{} })
	return a, ctx, nil
}

func (a *adminSession) close() {
	for _, admin := range a.admins {
		admin.Close()
	}
	a.server.Node.Run(func() { a.drop(wire.ErrClosed) })
}

// drop is for the first loop.
func (a *adminSession) drop(why error) {
	a.end(why)
	delete(a.server.sessions, a)
	a.server.host.Storage.Forget(&a.caller)
}

func (a *adminSession) admin(ctx context.Context, rank int) (_ client.Admin, err error) {
	if a.admins[rank] == (client.Admin{}) {
		a.admins[rank], err = client.DialAdmin(ctx, a.server.Member, rank, a.list[rank])
	}
	return a.admins[rank], err
}

func (a *adminSession) ask(ctx context.Context, rank int, order wire.Order) (wire.Outcome, error) {
	s := a.server
	if rank != s.host.Rank {
		admin, err := a.admin(ctx, rank)
		if err != nil {
			return wire.Outcome{}, fmt.Errorf("a checkpoint needs every server: %w", err)
		}
		return admin.Order(ctx, order)
	}
	type answer struct {
		wire.Outcome
		err error
	}
	answers := make(chan answer, 1)
	reply := func(o wire.Outcome, err error) { answers <- answer{o, err} }
	s.Node.Run(func() {
		if _, open := s.sessions[a]; !open {
			return
		}
		if err := s.order(&a.caller, order, reply); err != nil {
			reply(wire.Outcome{}, err)
		}
	})
	select {
	case got := <-answers:
		return got.Outcome, got.err
	case <-ctx.Done():
		return wire.Outcome{}, context.Cause(ctx)
	case <-s.Life.Done():
		return wire.Outcome{}, wire.ErrClosed
	}
}

// lead takes all servers through a checkpoint. It is not for the first loop.
func (s *Server) lead(ctx context.Context, l checkpoint.Leader) (wire.Outcome, error) {
	a, ctx, err := s.openSession(ctx)
	if err != nil {
		return wire.Outcome{}, err
	}
	defer a.close()
	l.Servers, l.Ask = len(a.list), a.ask
	start := time.Now()
	o, err := l.Run(ctx)
	if err == nil && o.Bytes > 0 {
		s.Logger.Info("wrote a checkpoint", "version", o.Checkpoint.Version, "bytes", o.Bytes, "took", time.Since(start).Round(time.Millisecond))
	}
	return o, err
}

// saveWhenDue leads a checkpoint when this server's log has grown long, and on server 0 at each interval too.
func (s *Server) saveWhenDue() {
	for pauses := (backoff.Backoff{Min: 250 * time.Millisecond, Max: 30 * time.Second}); ; {
		var interval <-chan time.Time
		if s.host.Rank == 0 && s.cfg.CheckpointInterval > 0 {
			interval = time.After(s.cfg.CheckpointInterval)
		}
		var l checkpoint.Leader
		select {
		case <-interval:
		case l.Unless = <-s.due:
			l.Always = true
		case <-s.Life.Done():
			return
		}
		_, err := s.lead(s.Life, l)
		s.saveFailed.Store(err != nil)
		if err == nil {
			pauses.Reset()
		} else if s.Life.Err() == nil {
			s.Logger.Error("a checkpoint failed", "cause", err)
			_ = pauses.Sleep(s.Life) // The next turn sees if it has ended.
		}
	}
}

// Save comes before a server stops. With a log, it tries a checkpoint, which only makes the next start quicker.
// Without one, all servers write a checkpoint if anything has changed, and then refuse writes until this one is back.
func (s *Server) Save(ctx context.Context) error {
	if s.disk == nil || !s.Serving() || s.Life.Err() != nil {
		return nil
	}
	// Clients may hold every descriptor, and are about to lose this server anyway. Only other servers still need to reach it.
	if s.host.Servers == 1 {
		s.Node.StopAccepting()
	}
	s.Call(func() {
		s.stopping.Store(true)
		s.report()
		s.leave(func(c *conn) bool { return c.Client != 0 })
	})
	// A checkpoint would wait for ever for a log that has failed.
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	if s.cfg.Logs {
		defer context.AfterFunc(s.Health, func() { cancel(context.Cause(s.Health)) })()
	}
	_, err := s.lead(ctx, checkpoint.Leader{Final: !s.cfg.Logs})
	// Clients that try to come back take descriptors for a moment. The error may be another server's, and so only text.
	pauses := backoff.Backoff{Min: 10 * time.Millisecond, Max: time.Second}
	for tries := 0; err != nil && tries < 10 && strings.Contains(err.Error(), syscall.EMFILE.Error()) && pauses.Sleep(ctx) == nil; tries++ {
		_, err = s.lead(ctx, checkpoint.Leader{Final: !s.cfg.Logs})
	}
	if err != nil && s.cfg.Logs {
		s.Logger.Info("stopping with no checkpoint; the log has every write", "cause", err)
		return nil
	}
	unsaved := err != nil
	if unsaved { // Another server may have sealed them all, and left.
		s.Call(func() { unsaved = s.host.Storage.Store != nil && s.host.Storage.Store.Unsaved() })
	}
	if unsaved {
		return fmt.Errorf("what was written after the last checkpoint is lost: %w", err)
	}
	return nil
}
