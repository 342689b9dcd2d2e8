package commit

import (
	"errors"
	"slices"

	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A Driver is the client around a Coordinator.
type Driver interface {
	// Send sends a Lock, an Unlock, a Commit or an Abort to a server that is connected. wait is for a Lock. It must not call the coordinator.
	Send(server int, op wire.Op, wait bool, stamp wire.Stamp)

	// Done ends the attempt, with nil if it has committed. If the error matches [wire.ErrPartial], nobody knows
	// whether it has. Any other means that it has not, and never will.
	Done(error)
}

// A Plan says how one attempt at a transaction goes. The driver sends the requests that stage it, or that read.
type Plan struct {
	Writes bool

	// Solo says that it has one server.
	Solo bool

	// Eager takes the next step without waiting for the requests to be staged. For a solo transaction, the last of them
	// commits it. Reads are always eager, since their requests are answered after the commit.
	Eager bool
}

// A Coordinator is a client's side of one attempt at a transaction. It keeps its storage from one attempt to the next.
type Coordinator struct {
	Driver Driver

	plan   Plan
	phase  phase
	shares []share // by rank
	moving bool    // some request of the driver's has not been answered
	stamp  wire.Stamp
	err    error // the best account of why it has failed
	doubt  error // why some server's answer to Commit will never be known
	cancel error // why it was cancelled
}

type phase uint8

const (
	idle       phase = iota
	gathering        // the driver adds servers and requests
	sending          // it waits for them to be staged
	locking          // no Commit has been sent
	committing       // it is too late to abort, unless it is solo
	aborting         // it waits for what is still to be answered
)

type share struct {
	server int
	state  shareState

	// These are its answer to the Lock that it holds.
	stamp   wire.Stamp
	refusal error
}

type shareState uint8

const (
	free    shareState = iota // it has no lock, and no answer is due
	asked                     // a Lock or a Commit has been sent
	taken                     // another transaction had a key
	held                      // it has its keys
	carried                   // its last request carries the commit
	away                      // its connection broke after the commit was sent
	settled                   // there is nothing more to tell it or to hear
)

// Begin starts an attempt. The driver then calls Add for each server to which it sends a request, and finally Seal.
func (c *Coordinator) Begin(plan Plan) {
	*c = Coordinator{Driver: c.Driver, plan: plan, phase: gathering, shares: c.shares[:0]}
}

// Active reports whether an attempt has begun, and is not done.
func (c *Coordinator) Active() bool { return c.phase != idle }

// Gathering reports whether the attempt takes more requests.
func (c *Coordinator) Gathering() bool { return c.phase == gathering }

// Add says that a request has been sent to a server that is connected. Moved follows when all have been answered.
func (c *Coordinator) Add(server int) {
	c.moving = true
	if i, found := c.search(server); !found {
		c.shares = slices.Insert(c.shares, i, share{server: server})
	}
}

func (c *Coordinator) search(server int) (int, bool) {
	return slices.BinarySearchFunc(c.shares, server, func(s share, server int) int { return s.server - server })
}

// share returns nil for a server that takes no part.
func (c *Coordinator) share(server int) *share {
	if i, found := c.search(server); found && c.phase != idle {
		return &c.shares[i]
	}
	return nil
}

// Seal says that no more requests will come.
func (c *Coordinator) Seal() {
	switch {
	case c.phase != gathering:
	case c.plan.Eager && c.plan.Solo && len(c.shares) == 1:
		c.phase, c.shares[0].state = committing, carried
	case c.plan.Eager:
		c.phase = locking
	default:
		c.phase = sending
	}
	c.advance()
}

// Refused takes the error with which a server has answered one of the driver's requests. It comes before Moved.
func (c *Coordinator) Refused(err error) {
	c.note(err)
	if c.phase != idle && c.phase < committing {
		c.abort()
	}
}

// note keeps the error that tells the user most.
func (c *Coordinator) note(err error) {
	worth := func(err error) int {
		switch {
		case err == nil || errors.Is(err, wire.ErrLocked):
			return 0
		case errors.Is(err, wire.ErrAgain): // One server's refusal makes the others answer so.
			return 1
		case errors.Is(err, wire.ErrIncomplete): // Only a key's home knows whether it is unknown, or differs.
			return 2
		}
		return 3
	}
	if worth(err) > worth(c.err) {
		c.err = err
	}
}

// Moved says that all of the driver's requests have been answered, or have ended with their connection.
func (c *Coordinator) Moved() {
	c.moving = false
	if len(c.shares) == 1 && c.shares[0].state == carried {
		c.shares[0].state = settled
	}
	c.advance()
}

// Answered takes the reply to a Lock or a Commit.
func (c *Coordinator) Answered(server int, stamp wire.Stamp, err error) {
	s := c.share(server)
	switch {
	case s == nil || s.state != asked:
		return
	case c.phase != locking:
		s.state = settled
		c.note(err)
	case errors.Is(err, wire.ErrLocked):
		s.state = taken
	case errors.Is(err, wire.ErrAgain):
		s.state = held // If Check has refused it, the server keeps the keys until it is told to abort.
		c.Refused(err)
	default:
		s.state, s.stamp, s.refusal = held, stamp, err
	}
	c.advance()
}

// Disconnected comes before the Moved that it may cause. The server drops or doubts all that it had of the transaction.
func (c *Coordinator) Disconnected(server int, why error) {
	switch s := c.share(server); {
	case s == nil || s.state == away:
		return
	case c.phase == committing && c.plan.Writes:
		if s.state != settled {
			s.state = away
		}
	default:
		s.state = settled
		c.Refused(wire.Again(why))
	}
	c.advance()
}

// Reconnected asks a server what became of the commit. If it has not resumed the client's session, it cannot say.
func (c *Coordinator) Reconnected(server int, resumed bool, why error) {
	if s := c.share(server); s != nil && s.state == away && resumed {
		c.ask(s, wire.Commit, false)
	} else {
		c.Unreachable(server, why)
	}
}

// Unreachable stops waiting for a server to come back.
func (c *Coordinator) Unreachable(server int, why error) {
	if s := c.share(server); s != nil && s.state == away {
		s.state, c.doubt = settled, why
		c.advance()
	}
}

// Cancel aborts the attempt, unless it is too late. Done follows when the servers have answered.
// It then gives why in place of an error that asks for another attempt.
func (c *Coordinator) Cancel(why error) {
	c.cancel = why
	switch {
	case c.phase == idle:
	case c.phase != committing:
		c.err = why
		c.abort()
		c.advance()
	case c.plan.Solo && c.shares[0].state != away:
		c.Driver.Send(c.shares[0].server, wire.Abort, false, 0)
	}
}

// GiveUp is Cancel that waits for nothing. The driver has taken its memory back from the servers.
func (c *Coordinator) GiveUp(why error) {
	c.Cancel(why)
	switch {
	case c.phase == idle:
	case c.phase == committing && c.plan.Writes && c.err == nil:
		c.finish(errors.Join(why, wire.ErrPartial))
	default:
		c.finish(why)
	}
}

func (c *Coordinator) abort() {
	if c.phase == aborting {
		return
	}
	c.phase = aborting
	for i := range c.shares {
		s := &c.shares[i]
		if s.state != settled {
			c.Driver.Send(s.server, wire.Abort, false, 0)
		}
		if s.state != asked {
			s.state = settled
		}
	}
}

func (c *Coordinator) ask(s *share, op wire.Op, wait bool) {
	s.state = asked
	c.Driver.Send(s.server, op, wait, c.stamp)
}

func (c *Coordinator) first(state shareState) int {
	return slices.IndexFunc(c.shares, func(s share) bool { return s.state == state })
}

// advance takes every step that has become possible.
func (c *Coordinator) advance() {
	if c.phase == sending && !c.moving {
		c.phase = locking
	}
	if c.phase == locking && c.first(asked) < 0 {
		c.lock()
	}
	if c.phase < committing || c.moving || slices.ContainsFunc(c.shares, func(s share) bool { return s.state != settled }) {
		return
	}
	switch {
	case c.err == nil && c.doubt != nil:
		c.err = errors.Join(c.doubt, wire.ErrPartial)
	case c.cancel != nil && errors.Is(c.err, wire.ErrAgain):
		c.err = c.cancel
	}
	c.finish(c.err)
}

// lock follows when no Lock is unanswered.
func (c *Coordinator) lock() {
	if first := c.first(taken); first >= 0 {
		for i := first + 1; i < len(c.shares); i++ {
			if c.shares[i].state == held {
				c.Driver.Send(c.shares[i].server, wire.Unlock, false, 0)
			}
			c.shares[i].state = free
		}
		c.ask(&c.shares[first], wire.Lock, true)
		return
	}
	if c.first(free) >= 0 && !c.plan.Solo {
		for i := range c.shares {
			if s := &c.shares[i]; s.state == free {
				c.ask(s, wire.Lock, false)
			}
		}
		return
	}
	// A refusal counts only now that all keys are held: before, it may have been of a state that the other servers had left.
	for _, s := range c.shares {
		c.stamp = max(c.stamp, s.stamp)
		c.note(s.refusal)
	}
	switch {
	case c.err != nil:
		c.abort()
	case !c.moving || !c.plan.Writes: // The servers have read all that was lent, and the caller has not had it back.
		c.phase = committing
		for i := range c.shares {
			c.ask(&c.shares[i], wire.Commit, false)
		}
	}
}

func (c *Coordinator) finish(err error) {
	c.phase = idle
	c.Driver.Done(err)
}
