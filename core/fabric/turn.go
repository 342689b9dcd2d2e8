package fabric

import (
	"context"
	"time"
)

// Making links is slow, and a whole job asks for them at once: when it starts, and
// when a server's device fails. If all were served together, all would run out of
// time together. So callers wait in line, and a handshake's time counts from its turn.

const (
	// maxTurns is how many callers are served at once. With fewer, those that wait for
	// a silent port would leave the node idle.
	maxTurns = 16

	// waitNotice is how often a caller in line hears that it is not forgotten.
	waitNotice = 3 * time.Second
)

// awaitTurn returns when both sides may start making links, and sets the watchdog anew.
// Unless it fails, the caller calls done when they are made.
func (n *Node) awaitTurn(ctx context.Context, m *meeting) (done func(), err error) {
	limit := n.handshakeTimeout()
	if m.dialed {
		for theirs := (note{Wait: true}); theirs.Wait && err == nil; m.watchdog.Reset(limit) {
			theirs, err = m.expect(stepTurn)
		}
		return func() {}, err
	}
	// A goroutine of its own keeps this caller's place in line between notices.
	ctx, cancel := context.WithCancel(ctx)
	mine, over := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(over)
		select {
		case n.turns <- struct{}{}:
			close(mine)
			// A caller that has stopped keeps its turn for only so long.
			select {
			case <-time.After(limit / 4):
			case <-ctx.Done():
			}
			<-n.turns
		case <-ctx.Done():
		}
	}()
	done = func() { cancel(); <-over }
	for wait := true; wait && err == nil; m.watchdog.Reset(limit) {
		select {
		case <-mine:
			wait = false
		case <-time.After(waitNotice):
		case <-ctx.Done():
			done()
			return nil, context.Cause(ctx)
		}
		err = m.send(note{Step: stepTurn, Wait: wait})
	}
	if err != nil {
		done()
	}
	return done, err
}
