// Package session keeps a client's calls alive across broken connections.
//
// A [Client] gives every request an ID, and remembers it until it is answered. When the connection breaks, the
// requests that change nothing wait, and are sent again on the next. Those of a transaction end, and package commit
// decides what follows. A [Link] says for how long a lost peer is waited for.
//
// The types here are state machines. They are given each event and the time, return what is to be
// sent or failed, and have no goroutine, lock, socket or clock.
package session

import (
	"errors"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/backoff"
	"github.com/pinion-ps/pinion/core/fabric"
)

// A LinkState says whether calls to a peer go ahead, wait or fail.
type LinkState uint8

// The states of a Link.
const (
	Connecting   LinkState = iota // it has never been up, and calls wait
	Up                            // calls go ahead
	Reconnecting                  // calls wait, until a deadline
	Unreachable                   // calls fail, until it is up again
	Closed                        // calls fail for good
)

func (s LinkState) String() string {
	return [...]string{"connecting", "up", "reconnecting", "unreachable", "closed"}[s]
}

// A Link is what a process knows of its connection to a server or to the scheduler. It does not check
// whether the peer is alive, which the transport does. It decides how long calls wait once the peer is lost.
type Link struct {
	State LinkState
	Cause error // why it is not up, if it has been

	deadline time.Time
}

// Redial returns the pauses between attempts to reach a process.
func Redial() backoff.Backoff {
	return backoff.Backoff{Min: 5 * time.Millisecond, Max: 250 * time.Millisecond}
}

// Connected makes the link Up, unless it is closed.
func (l *Link) Connected() {
	if l.State != Closed {
		*l = Link{State: Up}
	}
}

// Disconnected gives the peer a grace period in which to come back. A peer that was found
// to be silent gets none, because calls have already waited for the whole peer timeout.
func (l *Link) Disconnected(now time.Time, why error, grace time.Duration) {
	switch {
	case l.State == Closed:
		return
	case errors.Is(why, core.ErrClosed):
		l.State = Closed
	case l.State == Reconnecting || l.State == Unreachable:
	case errors.Is(why, fabric.ErrSilent) || grace <= 0:
		l.State = Unreachable
	default:
		l.State, l.deadline = Reconnecting, now.Add(grace)
	}
	l.Cause = why
}

// Deadline is when Tick is next due, or the zero time.
func (l *Link) Deadline() time.Time {
	if l.State != Reconnecting {
		return time.Time{}
	}
	return l.deadline
}

// Tick ends the grace period if it has run out.
func (l *Link) Tick(now time.Time) {
	if l.State == Reconnecting && !now.Before(l.deadline) {
		l.State = Unreachable
	}
}

// Err is what calls fail with, or nil while they go ahead or wait.
func (l *Link) Err() error {
	if l.State < Unreachable {
		return nil
	}
	return l.Cause
}
