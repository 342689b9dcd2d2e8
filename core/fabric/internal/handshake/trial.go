package handshake

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/backoff"
)

// trialSize spans several packets, so that a wrong MTU shows in the trial.
const trialSize = 12 << 10

// Trial does the work of [core.Meeting.Trial]: it runs the trial, and exchanges the outcome with the peer.
func Trial(ctx context.Context, m core.Meeting, link core.Link) error {
	var ours []byte
	failure := trial(ctx, link)
	if failure != nil {
		ours = fmt.Appendf(nil, "%.2000s", failure)
	}
	theirs, err := m.Exchange(ctx, ours)
	if failure == nil && len(theirs) > 0 {
		failure = fmt.Errorf("on the peer: %s", theirs)
	}
	return cmp.Or(err, failure)
}

// trial sends known bytes each way.
func trial(ctx context.Context, link core.Link) error {
	pattern := make([]byte, trialSize)
	_, _ = rand.NewChaCha8([32]byte{}).Read(pattern)
	got := make([]byte, trialSize)
	polled, _ := link.(core.Polled)
	idle := backoff.Backoff{Min: 20 * time.Microsecond, Max: 5 * time.Millisecond}
	for sent, read := 0, 0; sent < trialSize || read < trialSize; {
		if polled != nil {
			polled.Poll()
		}
		var w, r int
		var err error
		if sent < trialSize {
			w, err = link.Write([][]byte{pattern[sent:]})
		}
		if err == nil && read < trialSize {
			r, err = link.Read(got[read:])
		}
		sent, read = sent+w, read+r
		if err == nil && ctx.Err() != nil {
			err = fmt.Errorf("%d of %d bytes arrived in the time allowed", read, trialSize)
		}
		if err != nil {
			return fmt.Errorf("trial transfer: %w", err)
		}
		if w+r == 0 {
			time.Sleep(idle.Next())
		}
	}
	if !bytes.Equal(got, pattern) {
		return errors.New("trial transfer: the bytes that arrived are not those that were sent")
	}
	return nil
}
