package providertest

import (
	"bytes"
	"context"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
)

// checkHalt takes a caller's own, registered memory back while the peer's device has
// its key. That ends the links, and all else that was on them must go on over new ones.
func checkHalt(r *rig) {
	a, b := r.pair()
	const size, messages = 256 << 10, 20
	registered := func() []byte {
		mem := a.alloc(pool, size)
		a.memory.Disown(mem)
		return mem
	}
	for round, write := range []bool{false, true} {
		other, copied := fill(a.alloc(own, 2*size), round), b.alloc(own, 2*size)
		g, w := a.lend(b, other, false)
		var bystander, doomed fabric.Transfer
		lent, mine := fill(b.alloc(pool, size), round), registered()
		doomedGrant, doomedWindow := b.lend(a, lent, write)

		resume := b.stop(nil)
		require.NoError(r, w.Fetch(&bystander, copied, 0))
		require.NoError(r, start(&doomed, doomedWindow, mine, 0))
		for i := range messages {
			require.NoError(r, a.peer.Post(numbered(i, other[:100*i])))
		}
		time.Sleep(20 * time.Millisecond)
		a.drive(func() {})
		err := doomed.Wait(cancelled())
		require.ErrorIs(r, err, context.Canceled)
		require.NotErrorIs(r, err, core.ErrQuarantined)
		poison(mine)
		before := bytes.Clone(lent)
		resume()

		for i := range messages {
			b.expect(i, other[:100*i])
		}
		w.Release()
		doomedWindow.Release()
		require.NoError(r, bystander.Wait(r.ctx))
		require.NoError(r, g.Wait(r.ctx))
		require.NoError(r, doomedGrant.Wait(r.ctx))
		r.same(other, copied, "a transfer beside the cancelled one")
		r.stillPoisoned(mine, "registered memory of a cancelled transfer")
		r.same(before, lent, "the peer's side of a cancelled transfer")
		assert.Equal(r, int64(round+1), b.node.Stats().Moves)
		a.freeAll()
		b.freeAll()
	}
	r.transfer(a, b, registered(), b.alloc(pool, size), true, 1)
}

func checkStripes(r *rig) {
	a, b := r.pair()
	const size = 4 * core.MaxPin
	for i, write := range []bool{false, true} {
		r.transfer(a, b, a.alloc(own, size), b.alloc(own, size), write, i)
	}
	assert.Equal(r, a.peer.Rails(), b.peer.Rails())
	assert.GreaterOrEqual(r, b.node.Stats().Striped, int64(size), "bytes on other rails than the first")
	if _, exact := r.guard.lastLink().(core.RemoteWriter); exact {
		assert.Zero(r, a.node.Stats().Recopied+b.node.Stats().Recopied)
	}
}
