package handshake

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/backoff"
)

// trialSize spans several packets, so that a wrong MTU shows in the trial.
const trialSize = 12 << 10

// Trial does the work of [core.Meeting.Trial]: it runs the trial, and exchanges the outcome with the peer.
func Trial(ctx context.Context, m core.Meeting, link core.Link) error {
	var ours []byte
	failure := trial(ctx, m, link)
	if failure != nil {
		ours = fmt.Appendf(nil, "%.2000s", failure)
	}
	theirs, err := m.Exchange(ctx, ours)
	if failure == nil && len(theirs) > 0 {
		failure = fmt.Errorf("on the peer: %s", theirs)
	}
	return cmp.Or(err, failure)
}

// hungUp reports whether the peer has closed the bootstrap connection, without reading from it.
func (b *bootstrap) hungUp() (yes bool) {
	if conn, ok := b.conn.(syscall.Conn); ok {
		if raw, err := conn.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) { // It fails if a link has taken the connection over, and that sees for itself.
				n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLRDHUP}}, 0)
				yes = n > 0
			})
		}
	}
	return yes
}

// trial sends known bytes each way. Most links cannot tell that their peer has died, so it watches the bootstrap connection.
func trial(ctx context.Context, m core.Meeting, link core.Link) error {
	b, _ := m.(*bootstrap)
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
		if err == nil && w+r == 0 && b != nil && b.hungUp() {
			err = io.EOF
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
