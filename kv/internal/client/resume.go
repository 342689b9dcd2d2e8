package client

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// When a worker loses a server, its rounds there are suspended. They wait for the peer timeout, and are announced again on the
// next connection. If the server has merely lost this worker, it has ended the generation, and then says so.

// replyTime is how long a server may take to send the other workers the answers to a round that it has answered to this one.
const replyTime = 50 * time.Millisecond

// lingerTime is how long a worker that closes waits for a server that was lost within that time. It is short, because the job may be being ended.
const lingerTime = 5 * time.Second

// suspends is true of the requests that wait so.
func suspends(op wire.Op) bool { return op == wire.Round || op == wire.Recall }

// interrupt takes the rounds off a connection that has ended.
func (s *connection) interrupt(why error) {
	c, g := s.client, &s.client.generation
	for _, r := range s.session.Pending() {
		if suspends(r.head.Op) {
			r.withdraw()
			r.salvage()
			r.src.Revoke()
			r.dst.Revoke()
			r.endWatch()
			s.session.Cancel(r.id)
			s.suspend(r)
		}
	}
	s.dropLedger()
	s.finished.seen = 0
	s.owed = s.finished.log.Len() > 0 && wire.Clock()-c.lastRound < replyTime && errors.Is(why, core.ErrPeerLost)
	gone := errors.Is(why, core.ErrPeerLost) || errors.Is(why, core.ErrPeerLeft)
	switch {
	case !gone || g.exchanges || g.broken != nil || len(s.suspended) > 0 && errors.Is(why, fabric.ErrSilent):
		s.giveUpRounds(why)
	case len(s.suspended) > 0:
		c.Logger.Warn("lost a server; rounds wait for it to come back", "for", c.PeerTimeout, "cause", why)
	}
}

func (s *connection) suspend(r *request) {
	if len(s.suspended) == 0 {
		s.roundAlarm.Set(time.Now().Add(s.client.PeerTimeout))
	}
	r.suspended, s.suspended = len(s.suspended)+1, append(s.suspended, r)
}

// unsuspend takes a request off the list.
func (s *connection) unsuspend(r *request) {
	s.suspended[r.suspended-1], r.suspended = nil, 0
	for last := len(s.suspended) - 1; last >= 0 && s.suspended[last] == nil; last-- {
		s.suspended = s.suspended[:last]
	}
	if len(s.suspended) == 0 {
		s.roundAlarm.Set(time.Time{})
	}
}

// giveUpRounds ends the generation for want of this server.
func (s *connection) giveUpRounds(why error) {
	s.client.leaveGeneration(why)
	s.failSuspended(why)
}

func (s *connection) failSuspended(why error) {
	for len(s.suspended) > 0 {
		s.suspended[len(s.suspended)-1].call.cancel(why)
	}
}

// resume enters the generation on a new connection, or enters a new generation.
func (s *connection) resume() {
	c, g := s.client, &s.client.generation
	if s.attempt == nil || g.Generation == 0 {
		return
	}
	s.sendMembership()
	if g.broken != nil {
		return
	}
	var again []*request
	s.finished.each(func(header *wire.Request, result []byte) { again = append(again, s.recollect(header, result)) })
	s.finished.log.Reset()
	s.owed = false
	var recalls []*request
	for _, r := range slices.Clone(s.suspended) {
		if r == nil {
			continue
		}
		s.unsuspend(r)
		if r.open = false; r.head.Op == wire.Recall {
			recalls = append(recalls, r)
		} else {
			again = append(again, r)
		}
	}
	repost := func(requests []*request) {
		for _, r := range requests {
			r.post()
		}
	}
	repost(again)
	done := wire.Request{Op: wire.Resumed}
	for _, counts := range [...]map[string]*uint64{g.counts.older, g.counts.recent} {
		for key, count := range counts {
			s.queue(wire.Request{Op: wire.Forget, Flags: wire.FlagKept, Seq: *count}, key, nil)
		}
	}
	if g.counts.forgetful {
		done.Flags |= wire.FlagForgetful
	}
	if g.failed {
		done.Flags |= wire.FlagFailed
	}
	s.queue(done, "", nil)
	repost(recalls)
	for _, r := range slices.Concat(again, recalls) {
		r.call.seal() // That ends the count which the request had kept.
	}
	c.push()
}

// linger comes before a worker leaves. If a server was lost just as it answered the last round, other workers
// may need this one's result, so it waits for that server, and for them. It takes the mutex.
func (c *Client) linger() {
	c.mu.Lock()
	defer c.mu.Unlock()
	g := &c.generation
	if g.Size < 2 || g.broken != nil {
		return
	}
	ctx, cancel := context.WithTimeout(c.Life, min(lingerTime, c.PeerTimeout))
	defer cancel()
	var questions []question
	for _, s := range c.servers {
		if s.attempt != nil && s.finished.log.Len() > 0 && wire.Clock()-c.lastRound < replyTime {
			questions = append(questions, question{server: s})
		}
	}
	// A server that answers has sent its earlier answers too.
	brief, cancel := context.WithTimeout(ctx, replyTime)
	defer cancel()
	k, _ := c.newCall(wire.Missing, 0) // It adds nothing to what is in flight, and so cannot fail.
	_, _ = k.ask(brief, questions...)  // If one is lost, it is owed.
	_ = c.pollUntil(ctx, func() bool { // Otherwise the others' rounds fail.
		return g.broken != nil || !slices.ContainsFunc(c.servers, func(s *connection) bool {
			return s.owed || slices.ContainsFunc(s.session.Pending(), func(r *request) bool { return r.head.Flags.Has(wire.FlagKept | wire.FlagLanded) })
		})
	})
}

// recollect makes a request of a round that the worker has finished. Its call is left to the collector.
func (s *connection) recollect(header *wire.Request, result []byte) *request {
	k, _ := s.client.newCall(wire.Round, 0) // It adds nothing to what is in flight, and so cannot fail.
	r := k.newRequest(s, string(header.Key), 0)
	header.Key, header.Flags = nil, header.Flags&wire.FlagMean
	r.describe(*header)
	if len(result) == 0 {
		r.head.Flags |= wire.FlagLanded
		return r
	}
	r.head.Flags |= wire.FlagKept
	r.from = make([]byte, header.Length)
	r.to = r.from
	for part := range r.parts(r.to) {
		from := int64(cap(r.to) - cap(part))
		r.landed.Add(from, from+int64(len(part)))
		result = result[copy(part, result):]
	}
	return r
}
