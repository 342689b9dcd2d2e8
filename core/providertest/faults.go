package providertest

import (
	"bytes"
	"context"
	"errors"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
)

// longTransfer is more than a link buffers, so that a stopped peer leaves it half done.
const longTransfer = 12 << 20

func cancelled() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}

const poison = 0xA5

func poisoned(n int) []byte { return bytes.Repeat([]byte{poison}, n) }

// checkRevoke takes the caller's own memory back in mid-transfer. From then on the
// peer must neither change it nor see it.
func checkRevoke(r *rig) {
	a, b := r.pair()
	for _, write := range []bool{false, true} {
		lent, mine := a.alloc(own, longTransfer), b.alloc(own, longTransfer)
		g, w := a.lend(b, lent, write)
		var t fabric.Transfer
		resumeA := a.stop(nil)
		require.NoError(r, start(&t, w, mine, 0))
		b.drive(func() {})
		resumeB := b.stop(nil)
		resumeA()
		time.Sleep(20 * time.Millisecond)

		err := g.Wait(cancelled())
		require.ErrorIs(r, err, context.Canceled)
		require.NotErrorIs(r, err, core.ErrQuarantined)
		copy(lent, poisoned(longTransfer))
		resumeB()
		// Links with deep queues may have taken all of it before the revocation.
		if err = t.Wait(r.ctx); err != nil {
			assert.ErrorIs(r, err, core.ErrRevoked)
		}
		a.sync(b)
		r.same(poisoned(longTransfer), lent, "revoked memory")
		assert.Negative(r, bytes.IndexByte(mine, poison), "the peer saw memory after it was revoked")
		assert.ErrorIs(r, start(&t, w, mine, 0), core.ErrRevoked)
	}
	r.move(a, b, a.alloc(own, 70_000), b.alloc(own, 70_000), false, 1)
}

// checkCancel is checkRevoke for the side that started the transfer.
func checkCancel(r *rig) {
	a, b := r.pair()
	for _, write := range []bool{false, true} {
		lent, mine := a.alloc(own, longTransfer), b.alloc(own, longTransfer)
		g, w := a.lend(b, lent, write)
		var t fabric.Transfer
		resume := a.stop(nil)
		require.NoError(r, start(&t, w, mine, 0))
		time.Sleep(20 * time.Millisecond)

		err := t.Wait(cancelled())
		require.ErrorIs(r, err, context.Canceled)
		require.NotErrorIs(r, err, core.ErrQuarantined)
		copy(mine, poisoned(longTransfer))
		resume()
		w.Release()
		require.NoError(r, g.Wait(r.ctx))
		r.same(poisoned(longTransfer), mine, "the memory of a cancelled transfer")
		assert.Negative(r, bytes.IndexByte(lent, poison), "the peer saw memory after its transfer was cancelled")
	}
	r.move(a, b, a.alloc(own, 70_000), b.alloc(own, 70_000), true, 1)
}

// checkCloseInTransfer closes a node with a transfer half done, as the source and as the destination.
// Its memory must be out of reach at once, and the peer must learn of it.
func checkCloseInTransfer(r *rig) {
	for _, write := range []bool{false, true} {
		a, b := r.pair()
		lent, mine := a.alloc(own, longTransfer), b.alloc(own, longTransfer)
		g, w := a.lend(b, lent, write)
		var t fabric.Transfer
		resumeA := a.stop(nil)
		require.NoError(r, start(&t, w, mine, 0))
		b.drive(func() {})
		resumeB := b.stop(nil)
		resumeA()
		time.Sleep(20 * time.Millisecond)

		require.NoError(r, a.node.Close(cancelled()))
		require.ErrorIs(r, g.Wait(r.ctx), core.ErrClosed)
		copy(lent, poisoned(longTransfer))
		resumeB()
		ctx, cancel := context.WithTimeout(r.ctx, r.prompt)
		err := t.Wait(ctx)
		cancel()
		r.must(write && err == nil || errors.Is(err, core.ErrPeerLeft) || errors.Is(err, core.ErrPeerLost), "a transfer whose peer had closed ended with: %v", err)
		require.NoError(r, b.node.Close(r.ctx))
		r.same(poisoned(longTransfer), lent, "the memory of a closed node")
		assert.Negative(r, bytes.IndexByte(mine, poison), "the peer saw memory after its node was closed")
	}
}

func checkDeadPeer(r *rig) {
	a, b := r.pair()
	g, _ := a.lend(b, a.alloc(pool, 100_000), true)
	_, w := b.lend(a, b.alloc(own, longTransfer), false)
	resume := b.stop(nil)
	var t fabric.Transfer
	require.NoError(r, w.Fetch(&t, a.alloc(pool, core.MaxPin), 0))
	b.peer.Abort(errors.New("the check kills it"))
	resume()

	ctx, cancel := context.WithTimeout(r.ctx, r.prompt)
	defer cancel()
	for _, err := range []error{t.Wait(ctx), g.Wait(ctx), a.peer.Send(ctx, fabric.Message{})} {
		require.ErrorIs(r, err, core.ErrPeerLost, "the end of a dead peer's link must be noticed")
		assert.ErrorContains(r, err, "the listener")
	}
	// The same two nodes can connect again.
	a, b = r.connect(a.host, b.host)
	r.move(a, b, a.alloc(pool, 70_000), b.alloc(pool, 70_000), true, 1)
}

func checkStoppedPeer(r *rig) {
	r.peerTimeout = 2 * time.Second
	a, b := r.pair()
	g, _ := a.lend(b, a.alloc(own, 100), true)
	b.stop(nil)
	err := g.Wait(r.ctx)
	assert.ErrorIs(r, err, core.ErrPeerLost)
	assert.ErrorContains(r, err, "the listener")
	assert.ErrorContains(r, err, "has not answered")
}

// checkQuarantine has a peer write to memory that it borrowed before it stopped.
// The memory must still be held then, and be let go afterwards.
func checkQuarantine(r *rig) {
	for _, how := range []string{"revoked", "given up"} {
		a, b := r.pair()
		g, w := a.lend(b, a.alloc(pool, 4096), true)
		var borrowed []byte
		b.drive(func() { borrowed, _ = w.Borrow(0, 4096) })
		require.NotEmpty(r, borrowed)
		resume := b.stop(func() {
			borrowed[0] = poison
			assert.Equal(r, 1, a.memory.Counts().Holds, "holds while the peer can write, once %s", how)
		})
		ctx := cancelled()
		if how == "given up" {
			a.peer.Abort(errors.New("the check gives it up"))
			ctx = r.ctx
		}
		assert.ErrorIs(r, g.Wait(ctx), core.ErrQuarantined)
		a.freeAll()
		time.Sleep(20 * time.Millisecond)
		resume()
		assert.Eventually(r, func() bool { return a.memory.Counts().Holds == 0 }, r.prompt, time.Millisecond)
	}
}

// checkHeldWindows ends a window in every way while it is held. Its memory must stay
// mapped here, and held in its owner's pool, until the last hold ends.
func checkHeldWindows(r *rig) {
	gone := errors.New("the check ends it")
	for how, finish := range map[string]func(a, b *end, g *fabric.Grant, w fabric.Window){
		"released":             func(_, _ *end, _ *fabric.Grant, w fabric.Window) { w.Release() },
		"revoked":              func(_, _ *end, g *fabric.Grant, _ fabric.Window) { g.Revoke() },
		"its owner left":       func(a, _ *end, _ *fabric.Grant, _ fabric.Window) { a.peer.Leave() },
		"its owner died":       func(a, _ *end, _ *fabric.Grant, _ fabric.Window) { a.peer.Abort(gone) },
		"its holder left":      func(_, b *end, _ *fabric.Grant, _ fabric.Window) { b.peer.Leave() },
		"its owner is dropped": func(_, b *end, _ *fabric.Grant, _ fabric.Window) { b.peer.Abort(gone) },
	} {
		a, b := r.pair()
		mem := a.alloc(pool, 4096)
		g, w := a.lend(b, mem, true)
		var borrowed []byte
		b.drive(func() {
			borrowed, _ = w.Borrow(0, len(mem))
			assert.NoError(r, errors.Join(w.Hold(), w.Hold()))
		})
		finish(a, b, g, w)
		b.drive(w.Unhold)
		linger(func() { r.must(a.memory.Counts().Holds == 1, "a held window's memory was let go once %s", how) })
		r.same(fill(borrowed, 1), mem, "a held window, once "+how)
		b.drive(func() {
			assert.Error(r, w.Hold(), "a new hold, once %s", how)
			w.Unhold()
		})
		r.until("the last hold ended, and the memory was not let go once "+how, func() bool { return a.memory.Counts().Holds == 0 })
	}
}
