package providertest

import (
	"errors"
	"fmt"
	"sync"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
)

// start begins a transfer in the window's direction.
func start(t *fabric.Transfer, w fabric.Window, mem []byte, offset int) error {
	if w.Writable() {
		return w.Write(t, mem, offset)
	}
	return w.Fetch(t, mem, offset)
}

// transfer has the borrower fetch lent into mine, or write mine into lent, and checks the bytes.
func (r *rig) transfer(lender, borrower *end, lent, mine []byte, write bool, seed int) {
	src, dst := lent, mine
	if write {
		src, dst = mine, lent
	}
	fill(src, seed)
	g, w := lender.lend(borrower, lent, write)
	var t fabric.Transfer
	require.NoError(r, start(&t, w, mine, 0))
	w.Release()
	require.NoError(r, t.Wait(r.ctx))
	require.NoError(r, g.Wait(r.ctx))
	r.same(src, dst, fmt.Sprintf("%d bytes, write=%v", len(src), write))
}

func checkTransfers(r *rig) {
	a, b := r.pair()
	for _, lent := range []string{own, pool} {
		for _, mine := range []string{own, pool} {
			for _, size := range []int{0, 1, 4097, 300_000, 2*core.MaxPin + 1} {
				r.transfer(a, b, a.alloc(lent, size), b.alloc(mine, size), false, size)
				a.freeAll()
				b.freeAll()
				r.transfer(b, a, b.alloc(lent, size), a.alloc(mine, size), true, size)
				a.freeAll()
				b.freeAll()
			}
		}
	}
}

// checkBothWays has far more transfers under way than any queue holds, each on
// its own part of a window, while messages share the link.
func checkBothWays(r *rig) {
	a, b := r.pair()
	const parts, size = 100, 5000
	var wg sync.WaitGroup
	type lending struct {
		grant      *fabric.Grant
		window     fabric.Window
		lent, mine []byte
		transfers  [parts]fabric.Transfer
	}
	var lendings []*lending
	for _, ends := range [][2]*end{{a, b}, {b, a}} {
		for _, kind := range []string{own, pool} {
			for _, write := range []bool{false, true} {
				l := &lending{lent: ends[0].alloc(kind, parts*size), mine: ends[1].alloc(kind, parts*size)}
				fill(l.lent, len(lendings))
				fill(l.mine, -1)
				l.grant, l.window = ends[0].lend(ends[1], l.lent, write)
				lendings = append(lendings, l)
			}
		}
	}
	for _, l := range lendings {
		wg.Go(func() {
			for i := range l.transfers {
				assert.NoError(r, start(&l.transfers[i], l.window, l.mine[i*size:][:size], i*size))
			}
			l.window.Release()
			for i := range l.transfers {
				assert.NoError(r, l.transfers[i].Wait(r.ctx))
			}
			assert.NoError(r, l.grant.Wait(r.ctx))
		})
	}
	for range 50 {
		a.sync(b)
	}
	wg.Wait()
	for i, l := range lendings {
		r.same(l.lent, l.mine, fmt.Sprint("lending ", i))
	}
}

func checkBorrow(r *rig) {
	a, b := r.pair()
	src, dst := fill(a.alloc(pool, 100_000), 1), a.alloc(pool, 100_000)
	_, from := a.lend(b, src, false)
	g, to := a.lend(b, dst, true)
	_, private := a.lend(b, a.alloc(own, 100), false)
	b.drive(func() {
		source, err := from.Borrow(0, len(src))
		assert.NoError(r, err)
		destination, err := to.Borrow(0, len(dst))
		assert.NoError(r, err)
		copy(destination, source)
		_, err = from.Borrow(1, len(src))
		assert.ErrorIs(r, err, core.ErrInvalid, "borrowing past the end")
		assert.False(r, private.Mapped(), "memory that is not the pool's")
	})
	for _, w := range []fabric.Window{from, private, to} {
		w.Release()
	}
	require.NoError(r, g.Wait(r.ctx))
	r.same(src, dst, "borrowed")

	// Pool memory is copied once into the peer's own, by the peer. Until then it is exposed.
	landing, out := a.alloc(own, 3<<20), fill(b.alloc(pool, 3<<20), 2)
	g, to = a.lend(b, landing, true)
	var t fabric.Transfer
	resume := a.stop(func() {})
	require.NoError(r, to.Write(&t, out, 0))
	b.drive(func() {})
	b.drive(func() {})
	assert.True(r, t.Cancel(), "the source is quarantined")
	resume()
	require.NoError(r, errors.Join(to.Write(&t, out, 0), t.Wait(r.ctx)))
	to.Release()
	require.NoError(r, g.Wait(r.ctx))
	r.same(out, landing, "written into the peer's own memory")

	// The peer's own memory is copied once into the pool, by the peer, if the fetch is open to that.
	fill(landing, 3)
	g, from = a.lend(b, landing, false)
	t.Open = true
	require.NoError(r, errors.Join(from.Fetch(&t, out, 0), t.Wait(r.ctx)))
	from.Release()
	require.NoError(r, g.Wait(r.ctx))
	r.same(landing, out, "fetched from the peer's own memory")
	assert.Zero(r, b.node.Stats().Streamed)
}

func checkNoCopy(r *rig) {
	a, b := r.pair()
	// Each rail may pin it anew.
	size := core.MaxPin/a.peer.Rails() + 4097
	lent, mine := a.alloc(pool, size), b.alloc(pool, size)
	// The first write asks for keys, and the later ones find the destination pinned.
	r.transfer(a, b, lent, mine, true, 0)
	registered := a.memory.Counts().Registrations + b.memory.Counts().Registrations
	for i := range 4 {
		r.transfer(a, b, lent, mine, i%2 == 0, 1+i)
	}
	assert.Zero(r, a.node.Stats().Streamed+b.node.Stats().Streamed, "bytes that were copied")
	assert.Equal(r, int64(5*len(mine)), b.node.Stats().Direct)
	assert.Equal(r, registered, a.memory.Counts().Registrations+b.memory.Counts().Registrations)
}

func checkSpentBudget(r *rig) {
	a, b := r.pair()
	a.memory.RefusePins()
	const size = 200_000
	for _, write := range []bool{false, true} {
		r.transfer(a, b, a.alloc(pool, size), b.alloc(pool, size), write, 1)
		r.transfer(b, a, b.alloc(pool, size), a.alloc(pool, size), write, 2)
	}
	assert.Equal(r, int64(4*size), a.node.Stats().Streamed)
}
