package handshake

import (
	"context"
	"sync"
	"time"
)

// Making links is slow, and a whole job asks for them at once: when it starts, and when a server's
// device fails. If all callers were served together, all would run out of time together. So a
// listener admits a few at a time, and a handshake's timeout counts from its admission.
const (
	// MaxAdmitted is how many callers are served at once. With fewer, those that wait for
	// a silent port would leave the node idle.
	MaxAdmitted = 16

	// waitNotice is how often a caller in the queue is told to go on waiting.
	waitNotice = 3 * time.Second
)

// awaitAdmission returns when both sides may start making links, and restarts the watchdog.
// Unless it fails, the caller calls done when they are made.
func (b *bootstrap) awaitAdmission() (done func(), err error) {
	h := b.host
	if b.dialed {
		for theirs := (message{Wait: true}); theirs.Wait && err == nil; b.watchdog.Reset(h.timeout) {
			theirs, err = b.expect(stepAdmit)
		}
		return func() {}, err
	}
	// A goroutine of its own keeps this caller's position in the queue between notices.
	ctx, cancel := context.WithCancel(b.ctx)
	admitted := make(chan struct{})
	var queued sync.WaitGroup
	queued.Go(func() {
		select {
		case h.admitted <- struct{}{}:
		case <-ctx.Done():
			return
		}
		close(admitted)
		select {
		case <-time.After(h.timeout / 4): // A caller that has stopped must not hold up the others.
		case <-ctx.Done():
		}
		<-h.admitted
	})
	done = func() { cancel(); queued.Wait() }
	for wait := true; wait && err == nil; b.watchdog.Reset(h.timeout) {
		select {
		case <-admitted:
			wait = false
		case <-time.After(waitNotice):
		case <-ctx.Done():
			done()
			return nil, context.Cause(ctx)
		}
		err = b.send(message{Step: stepAdmit, Wait: wait})
	}
	if err != nil {
		done()
	}
	return done, err
}
