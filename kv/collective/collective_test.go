package collective

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/internal/tensor"
)

// layouts has a letter for each rank's host.
var layouts = []string{"a", "aa", "ab", "aaa", "abab", "aaaabc", "aaaaaaaaaaa", "abcabcabca", "aaaaaaaaaab", "abcdefghijklmnopqr"}

// A trial is one call of every rank, with what each must find in its outputs.
type trial struct {
	calls []Call
	want  [][][]int32
}

func randomTrial(r *rand.Rand, kind Kind, ranks int) trial {
	most := []int{0, 3, 700, 5000, 400_000 / ranks}[r.IntN(5)]
	length, root, op := r.IntN(most+1), r.IntN(ranks), Op(r.IntN(8))
	random := func(n int) []int32 {
		values := make([]int32, n)
		for i, x := 0, r.Uint32(); i < n; i++ {
			x = x*1664525 + 1013904223
			values[i] = int32(x)
		}
		return values
	}
	combine := func(term func(rank int) []int32) []int32 {
		result := make([]int32, len(term(0)))
		for i := range result {
			x := int64(term(0)[i])
			for rank := 1; rank < ranks; rank++ {
				y := int64(term(rank)[i])
				x = [...]int64{x + y, x + y, x * y, min(x, y), max(x, y), x & y, x | y, x ^ y}[op]
			}
			if op == Mean {
				x /= int64(ranks)
			}
			result[i] = int32(x)
		}
		return result
	}
	// ins has what each rank gives for each other.
	unequal, sizes, ins := r.IntN(2) == 0, make([]int, ranks), make([][][]int32, ranks)
	for rank := range sizes {
		if sizes[rank] = length; unequal && (kind == AllGather || kind == ReduceScatter) {
			sizes[rank] = r.IntN(most + 1)
		}
	}
	for rank := range ins {
		ins[rank] = [][]int32{random(sizes[rank])}
		if in, _ := kind.sides(true); in == list {
			ins[rank] = nil
			for _, size := range sizes {
				if kind == AllToAll {
					size /= ranks
				}
				if kind == AllToAll && unequal {
					size = r.IntN(size + 1)
				}
				ins[rank] = append(ins[rank], random(size))
			}
		}
	}
	var sum []int32
	if kind == AllReduce || kind == Reduce {
		sum = combine(func(from int) []int32 { return ins[from][0] })
	}
	t := trial{make([]Call, ranks), make([][][]int32, ranks)}
	for rank := range ranks {
		var want [][]int32
		switch {
		case kind == AllReduce, kind == Reduce && rank == root:
			want = append(want, sum)
		case kind == ReduceScatter:
			want = append(want, combine(func(from int) []int32 { return ins[from][rank] }))
		case kind == Scatter, kind == Broadcast:
			want = append(want, slices.Clone(ins[root][min(rank, len(ins[root])-1)]))
		case kind == AllGather, kind == AllToAll, kind == Gather && rank == root:
			for from := range ranks {
				want = append(want, slices.Clone(ins[from][min(rank, len(ins[from])-1)]))
			}
		}
		t.want[rank], t.calls[rank] = want, Call{Kind: kind, Op: op, Peer: root}
		t.calls[rank].In, t.calls[rank].Out = arrange(r, ins[rank], want, kind == Broadcast && rank == root)
	}
	return t
}

// arrange lays a call's tensors out in one piece of memory: apart, in place, or overlapping anyhow.
func arrange(r *rand.Rand, ins, wants [][]int32, inPlace bool) (in, out []kv.Tensor) {
	inLength, outLength := len(slices.Concat(ins...)), len(slices.Concat(wants...))
	memory, start := make([]int32, inLength+outLength), []int{inLength, 0, r.IntN(inLength + 1)}[r.IntN(3)]
	if inPlace {
		start = 0
	}
	view := func(parts [][]int32, at int) (tensors []kv.Tensor) {
		first := at
		for _, part := range parts {
			tensors, at = append(tensors, kv.Wrap("", memory[at:][:len(part)])), at+len(part)
		}
		if len(parts) > 0 && r.IntN(2) == 0 && !slices.ContainsFunc(parts, func(part []int32) bool { return len(part) != len(parts[0]) }) {
			return only(kv.Wrap("", memory[first:at]))
		}
		return tensors
	}
	copy(memory, slices.Concat(ins...))
	return view(ins, 0), view(wants, start)
}

func (t trial) check(rank int) error {
	var got []byte
	for _, out := range t.calls[rank].Out {
		got = append(got, out.Data...)
	}
	if !bytes.Equal(got, tensor.Bytes(slices.Concat(t.want[rank]...))) {
		return fmt.Errorf("%v (%v) of %d bytes with the root %d is wrong", t.calls[rank].Kind, t.calls[rank].Op, len(got), t.calls[rank].Peer)
	}
	return nil
}

func TestRandomCallsGiveWhatOneProcessWould(t *testing.T) {
	for seed, hosts := range layouts {
		t.Run(hosts, func(t *testing.T) {
			w, r := start(t, len(hosts), kv.Config{}), rand.New(rand.NewPCG(uint64(seed), 0))
			for turn := range max(24/len(hosts), 4) {
				w.place(hosts, turn%2 == 0)
				var trials []trial
				for kind := AllReduce; kind <= AllToAll; kind++ {
					trials = append(trials, randomTrial(r, kind, len(hosts)))
				}
				w.must(t, func(g *Group) (err error) {
					var handles []kv.Handle
					for i, trial := range trials {
						if (i+g.rank+turn)%3 == 0 {
							err = errors.Join(err, g.Do(w.ctx, trial.calls[g.rank]))
							continue
						}
						h, failure := g.Start(trial.calls[g.rank])
						handles, err = append(handles, h), errors.Join(err, failure)
					}
					for _, h := range slices.Backward(handles) {
						err = errors.Join(err, h.Wait(w.ctx))
					}
					for _, trial := range trials {
						err = errors.Join(err, trial.check(g.rank))
					}
					return err
				})
			}
		})
	}
}

func TestFloatsAreTheSameOnEveryRankAndRoundedOnceOnAHost(t *testing.T) {
	for _, hosts := range []string{"aaa", "aaaaaaaaaaa", "aaabcc"} {
		w := start(t, len(hosts), kv.Config{}).place(hosts, true)
		for _, of := range []dtype.Type{dtype.Float32, dtype.BFloat16, dtype.Float16} {
			for _, size := range []int{64, 300_000} {
				r, terms := rand.New(rand.NewPCG(1, 2)), make([][]byte, len(hosts))
				for rank := range terms {
					for range size / 2 {
						terms[rank] = le.AppendUint16(terms[rank], uint16(0x3800+r.IntN(0x800)))
					}
				}
				results := make([][]byte, 2*len(hosts))
				w.must(t, func(g *Group) (err error) {
					for run := range 2 {
						x := kv.Tensor{Info: kv.Info{DType: of, Shape: []int64{int64(size * 8 / of.Bits())}}, Data: slices.Clone(terms[g.rank])}
						results[2*g.rank+run], err = x.Data, errors.Join(err, g.AllReduce(w.ctx, Sum, x, x))
					}
					return err
				})
				want := slices.Clone(results[0])
				if !strings.Contains(hosts, "b") && (of != dtype.Float32 || len(hosts) == 3) {
					require.NoError(t, Sum.Apply(of, want, terms))
				}
				for _, got := range results {
					require.True(t, bytes.Equal(want, got), "%v of %d bytes on %s", of, size, hosts)
				}
			}
		}
	}
}

func TestAMeanAcrossUnequalHostsWeighsEachRankAlikeAndIsFinite(t *testing.T) {
	w := start(t, 6, kv.Config{}).place("aaaabc", true)
	w.must(t, func(g *Group) error {
		values := slices.Repeat([]float32{float32(g.rank), math.MaxFloat32}, 50_000)
		err := g.AllReduce(w.ctx, Mean, floats(values...), floats(values...))
		assert.True(t, slices.Equal(slices.Repeat([]float32{2.5, math.MaxFloat32}, 50_000), values), "rank %d has %v", g.rank, values[:2])
		return err
	})
}

func TestSubgroupsRunBesideEachOther(t *testing.T) {
	w, lists := start(t, 4, kv.Config{}), [][]int{{0, 1}, {3, 2}, {2, 0}, {1, 3}, {0, 1}, {2}, {3, 1, 0, 2}}
	w.must(t, func(g *Group) (err error) {
		var finish []func()
		for _, list := range lists {
			if !slices.Contains(list, g.rank) {
				continue
			}
			sub, err := g.Sub(list)
			require.NoError(t, err)
			var want []int32
			for _, rank := range list {
				want = append(want, slices.Repeat([]int32{int32(rank)}, 30_000)...)
			}
			got := make([]int32, len(want))
			call := Call{Kind: AllGather, In: only(kv.Wrap("", want[sub.Rank()*30_000:][:30_000])), Out: only(kv.Wrap("", got))}
			finish = append(finish, func() {
				h, err := sub.Start(call)
				assert.NoError(t, err)
				assert.NoError(t, errors.Join(h.Wait(w.ctx), sub.Close()))
				assert.True(t, slices.Equal(want, got))
			})
		}
		each(len(finish), func(i int) error { finish[i](); return nil })
		return g.Barrier(w.ctx)
	})
}

func TestSendsMatchByTagAndOrder(t *testing.T) {
	w := start(t, 3, kv.Config{})
	for _, length := range []int{0, 2, 600_000} {
		filled := func(value int) []int32 { return slices.Repeat([]int32{int32(value)}, length) }
		w.must(t, func(g *Group) (err error) {
			if g.rank > 0 {
				var handles []kv.Handle
				for i, tag := range []int64{1, 1, 2, -3} {
					h, failure := g.Start(Call{Kind: Send, Tag: tag, In: only(kv.Wrap("", filled(10*g.rank+i)))})
					handles, err = append(handles, h), errors.Join(err, failure)
				}
				for _, h := range handles {
					err = errors.Join(err, h.Wait(w.ctx))
				}
				return err
			}
			var sources []int
			for _, want := range [][3]int{{2, 2, 2}, {1, 1, 0}, {AnySource, -3, 3}, {2, 1, 0}, {1, 2, 2}, {AnySource, -3, 3}, {1, 1, 1}, {2, 1, 1}} {
				got, source := filled(-1), -1
				err = errors.Join(err, g.Do(w.ctx, Call{Kind: Receive, Peer: want[0], Tag: int64(want[1]), Out: only(kv.Wrap("", got)), Source: &source}))
				assert.True(t, slices.Equal(filled(10*source+want[2]), got), "%v", want)
				sources = append(sources, source)
			}
			assert.Equal(t, []int{2, 1, sources[2], 2, 1, 3 - sources[2], 1, 2}, sources)
			return err
		})
	}
}
