package channel

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
)

// A narrowLink takes up to room bytes in a write.
type narrowLink struct {
	core.Link
	room  int
	taken []byte
}

func (l *narrowLink) Write(parts [][]byte) (int, error) {
	all := bytes.Join(parts, nil)
	all = all[:min(len(all), l.room)]
	l.taken = append(l.taken, all...)
	return len(all), nil
}

func TestGatheredBodiesKeepTheirPlacesAndAreFreeAfterOneWrite(t *testing.T) {
	for seed := range uint64(500) {
		random := rand.New(rand.NewPCG(seed, 0))
		var o outbox
		var link narrowLink
		var want []byte
		var lent [][]byte
		fresh := func(n int) []byte {
			mem := make([]byte, n)
			for i := range mem {
				mem[i] = byte(1 + random.IntN(255))
			}
			want = append(want, mem...)
			return mem
		}
		for range 100 {
			switch step := random.IntN(5); {
			case step == 0:
				o.bytes = append(o.bytes, fresh(random.IntN(20))...)
			case step == 1:
				link.room = random.IntN(300)
				before := o.backlog()
				n, err := o.write(&link)
				require.NoError(t, err)
				require.Equal(t, min(before, link.room), n)
				for ; len(lent) > 0; lent = lent[1:] {
					clear(lent[0])
				}
			case len(o.body) == 0:
				o.attach(fresh(1 + random.IntN(100)))
			case step == 2:
				lent = append(lent, o.body)
				o.spill()
			default:
				lent = append(lent, o.body)
				o.gather()
			}
			require.Equal(t, len(want)-len(link.taken), o.backlog(), "seed %d", seed)
		}
		link.room = len(want)
		_, err := o.write(&link)
		require.NoError(t, err)
		require.Equal(t, want, link.taken, "seed %d", seed)
	}
}
