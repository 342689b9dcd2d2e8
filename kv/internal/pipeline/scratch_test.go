package pipeline

import (
	"flag"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/pinion-ps/pinion/mempool"
)

func TestTheArenaNeitherOverlapsNorLosesRoom(t *testing.T) {
	if flag.Lookup("rapid.seed").Value.String() == "0" {
		require.NoError(t, flag.Set("rapid.seed", "1"))
	}
	rapid.Check(t, func(t *rapid.T) {
		pool, err := mempool.New(mempool.Config{Limit: 2 << 20, Debug: true})
		require.NoError(t, err)
		p := New(0, Pace{}, pool, nil, func(func()) {})
		defer p.Close()
		s := &p.scratch
		var held []scratch
		give := func(i int, quarantined bool) {
			s.give(held[i], quarantined)
			held, s.waiting = slices.Delete(held, i, i+1), nil
		}
		t.Repeat(map[string]func(*rapid.T){
			"take": func(t *rapid.T) {
				waiting := len(s.waiting) > 0 && s.arena.steps > 0
				got, err := p.takeScratch(new(Lane), rapid.IntRange(1, 16).Draw(t, "size")*MinStep)
				if err != nil || waiting {
					require.ErrorIs(t, err, errNoScratch)
					require.NotEmpty(t, held, "only a step that is under way can make room")
					return
				}
				for _, other := range held {
					require.True(t, other.arena != got.arena || other.offset >= got.offset+len(got.mem) || got.offset >= other.offset+len(other.mem))
				}
				held, s.steps = append(held, got), s.steps+1
			},
			"give": func(t *rapid.T) {
				if len(held) == 0 {
					t.Skip("nothing is held")
				}
				i, quarantined := rapid.IntRange(0, len(held)-1).Draw(t, "step"), rapid.IntRange(0, 9).Draw(t, "fate") == 0
				from := held[i].arena
				give(i, quarantined)
				s.steps--
				require.False(t, quarantined && s.arena == from, "memory that a device may write is used again")
			},
			"": func(t *rapid.T) {
				if a := s.arena; a.steps > 0 {
					room := a.buffer.Len()
					for _, h := range held {
						if h.arena == a {
							room -= len(h.mem)
						}
					}
					for i, g := range a.gaps {
						room -= g.size
						require.True(t, i == 0 || a.gaps[i-1].offset+a.gaps[i-1].size < g.offset, "neighbours are merged")
					}
					require.Zero(t, room)
				}
			},
		})
		for len(held) > 0 {
			give(0, false)
		}
		require.NoError(t, pool.Close())
	})
}
