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

const poisonByte = 0xA5

func poison(mem []byte) {
	mem[0] = poisonByte
	for n := 1; n < len(mem); n *= 2 {
		copy(mem[n:], mem[:n])
	}
}

func (r *rig) stillPoisoned(mem []byte, what string) {
	r.must(bytes.Count(mem, []byte{poisonByte}) == len(mem), "wrong bytes: %s was written afterwards", what)
}

// A halfDone is a transfer between a lender's own memory and that of a borrower, who is stopped.
type halfDone struct {
	fabric.Transfer
	lent, mine []byte
	grant      *fabric.Grant
	window     fabric.Window
	resume     func()
}

func (r *rig) halfDone(lender, borrower *end, write bool) *halfDone {
	h := &halfDone{lent: lender.alloc(own, longTransfer), mine: borrower.alloc(own, longTransfer)}
	h.grant, h.window = lender.lend(borrower, h.lent, write)
	resumeLender := lender.stop(nil)
	require.NoError(r, start(&h.Transfer, h.window, h.mine, 0))
	borrower.drive(func() {})
	h.resume = borrower.stop(nil)
	resumeLender()
	time.Sleep(20 * time.Millisecond)
	return h
}

// checkRevoke takes the caller's own memory back in mid-transfer. From then on the
// peer must neither change it nor see it.
func checkRevoke(r *rig) {
	a, b := r.pair()
	for _, write := range []bool{false, true} {
		h := r.halfDone(a, b, write)
		err := h.grant.Wait(cancelled())
		require.ErrorIs(r, err, context.Canceled)
		require.NotErrorIs(r, err, core.ErrQuarantined)
		poison(h.lent)
		h.resume()
		// Links with deep queues may have taken all of it before the revocation.
		if err = h.Wait(r.ctx); err != nil {
			assert.ErrorIs(r, err, core.ErrRevoked)
		}
		a.sync(b)
		r.stillPoisoned(h.lent, "revoked memory")
		assert.Negative(r, bytes.IndexByte(h.mine, poisonByte), "the peer saw memory after it was revoked")
		assert.ErrorIs(r, start(&h.Transfer, h.window, h.mine, 0), core.ErrRevoked)
	}
	r.transfer(a, b, a.alloc(own, 70_000), b.alloc(own, 70_000), false, 1)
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
		poison(mine)
		resume()
		w.Release()
		require.NoError(r, g.Wait(r.ctx))
		r.stillPoisoned(mine, "the memory of a cancelled transfer")
		assert.Negative(r, bytes.IndexByte(lent, poisonByte), "the peer saw memory after its transfer was cancelled")
	}
	r.transfer(a, b, a.alloc(own, 70_000), b.alloc(own, 70_000), true, 1)
}

// checkCloseInTransfer closes a node with a transfer half done, as the source and as the destination.
// Its memory must be out of reach at once, and the peer must learn of it.
func checkCloseInTransfer(r *rig) {
	for _, write := range []bool{false, true} {
		a, b := r.pair()
		h := r.halfDone(a, b, write)
		require.NoError(r, a.node.Close(cancelled()))
		require.ErrorIs(r, h.grant.Wait(r.ctx), core.ErrClosed)
		poison(h.lent)
		h.resume()
		ctx, cancel := context.WithTimeout(r.ctx, r.prompt)
		err := h.Wait(ctx)
		cancel()
		r.must(write && err == nil || errors.Is(err, core.ErrPeerLeft) || errors.Is(err, core.ErrPeerLost), "a transfer whose peer had closed ended with: %v", err)
		require.NoError(r, b.node.Close(r.ctx))
		r.stillPoisoned(h.lent, "the memory of a closed node")
		assert.Negative(r, bytes.IndexByte(h.mine, poisonByte), "the peer saw memory after its node was closed")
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
	r.transfer(a, b, a.alloc(pool, 70_000), b.alloc(pool, 70_000), true, 1)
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
			borrowed[0] = poisonByte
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

// checkQuarantinedTransfers ends a transfer that a stopped peer was asked to copy. Its memory must stay held until the peer has resumed.
func checkQuarantinedTransfers(r *rig) {
	for _, write := range []bool{false, true} {
		for _, how := range []string{"cancelled", "given up"} {
			a, b := r.pair()
			_, w := a.lend(b, a.alloc(own, 1<<20), write)
			t, start := fabric.Transfer{Open: true}, w.Fetch
			if write {
				start = w.Write
			}
			resume := a.stop(func() {})
			require.NoError(r, start(&t, b.alloc(pool, 1<<20), 0))
			b.drive(func() {})
			b.drive(func() {})
			if how == "given up" {
				b.peer.Abort(errors.New("the check gives it up"))
				assert.Error(r, t.Wait(r.ctx))
			}
			assert.True(r, t.Cancel(), "it is quarantined, once %s", how)
			linger(func() { r.must(b.memory.Counts().Holds == 1, "memory that the peer may copy was let go once %s", how) })
			resume()
			r.until("the peer resumed, and the memory was not let go once "+how, func() bool { return b.memory.Counts().Holds == 0 })
		}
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
