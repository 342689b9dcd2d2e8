package main

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/pinion-ps/pinion/kv/dtype"
)

// onEachProvider runs a test on the providers that every machine has.
func onEachProvider(t *testing.T, test func(j *job, provider string)) {
	for _, provider := range localProviders {
		t.Run(provider, func(t *testing.T) { test(local.newJob(t, "PINION_PROVIDER="+provider), provider) })
	}
}

func TestNumPyAgreesWithTheSums(t *testing.T) { onEachProvider(t, numPyAgrees) }

func numPyAgrees(j *job, provider string) {
	const inputs = `
shapes = {'f2': (70, 33), 'f4': (700, 601), 'f8': (), 'i4': (3, 0), 'i8': (9001,)}
def tensors(rank):
    random = np.random.default_rng(rank)
    return {code: np.array(random.normal(0, 1000, shape), code) for code, shape in shapes.items()}
a, b = tensors(0), tensors(1)
`
	j.numpy(inputs + `
save('0.safetensors', a)
save('1.safetensors', b)
np.save('0.npy', a['f4'])
np.lib.format.write_array(open('1.npy', 'wb'), np.asfortranarray(b['f4'].astype('>f4')), version=(3, 0))`)
	j.up(2, 2)
	for rank, r := range j.round(each(2, "#.safetensors -o sum#.safetensors")...) {
		assert.Equal(j.t, report{5, 70*33*2 + 700*601*4 + 8 + 9001*8, []string{provider}, r.PinnedPeak, rank, r.GBPerS, 0, 0}, r)
		assert.Positive(j.t, r.GBPerS)
		assert.Equal(j.t, provider == "ibverbs", r.PinnedPeak > 0)
	}
	j.round(each(2, "--mean #.npy -o #.npy")...)
	j.numpy(inputs + `
for rank in 0, 1:
    sums, _ = load(f'sum{rank}.safetensors')
    assert sums.keys() == shapes.keys()
    for key in shapes:
        same(sums[key], a[key] + b[key])
    same(np.load(f'{rank}.npy'), (a['f4'] + b['f4']) / 2)`)
	j.down()
}

func TestSameBitsOnEveryProviderAndNumberOfServers(t *testing.T) {
	for servers := 1; servers <= 3; servers++ {
		t.Run(fmt.Sprint(servers, " servers"), func(t *testing.T) {
			sameBits(local.newJob(t).up(3, servers), []string{"shm", "shm", "shm"}, []string{"tcp", "tcp", "tcp"}, []string{"tcp", "shm", "tcp"})
		})
	}
}

// sameBits compares rounds of three workers, on the given providers, with a sum in rank order.
func sameBits(j *job, rounds ...[]string) {
	const n = 300_001
	sum := make([]float32, n)
	for rank := range 3 {
		values := noise(n, rank)
		for i, v := range values {
			sum[i] += v
		}
		j.write(fmt.Sprint(rank, ".npy"), vector("tensor", dtype.Float32, values...))
	}
	want := vector("tensor", dtype.Float32, sum...)
	for i, providers := range rounds {
		lines := each(3, fmt.Sprintf("#.npy -o sum%d-#.npy --provider ", i))
		for rank := range lines {
			lines[rank] += providers[rank]
		}
		for rank, r := range j.round(lines...) {
			assert.Equal(j.t, providers[rank:rank+1], r.Providers)
			j.holds(fmt.Sprintf("sum%d-%d.npy", i, rank), want)
		}
	}
	j.down()
}

func TestBFloat16IsRoundedOnce(t *testing.T) {
	const one, start, want uint16 = 0x3f80, 0x4380, 0x4384 // 1, 256 and 264
	j := local.newJob(t).up(9, 1)
	j.write("256.safetensors", vector("w", dtype.BFloat16, start))
	j.write("1.safetensors", vector("w", dtype.BFloat16, one))

	lines := each(9, "1.safetensors -o sum#.safetensors")
	lines[0] = "256.safetensors -o sum0.safetensors"
	for rank := range j.round(lines...) {
		j.holds(fmt.Sprintf("sum%d.safetensors", rank), vector("w", dtype.BFloat16, want))
	}

	j.start("push 256.safetensors").succeeds()
	for range 8 {
		j.start("push 1.safetensors").succeeds()
	}
	j.start("pull -o stored.safetensors").succeeds()
	j.holds("stored.safetensors", vector("w", dtype.BFloat16, want))
}

func TestFloat16MeanDoesNotOverflow(t *testing.T) {
	j := local.newJob(t).up(2, 1)
	value := vector("tensor", dtype.Float16, uint16(0x78e2)) // 40000
	j.write("in.npy", value)
	j.round(each(2, "--mean in.npy -o mean#.npy")...)
	j.holds("mean0.npy", value)
	j.holds("mean1.npy", value)
}

func TestEmptyTensor(t *testing.T) { onEachProvider(t, emptyTensor) }

func emptyTensor(j *job, _ string) {
	empty := tensor{"tensor", dtype.Float32, []int64{3, 0, 2}, []byte{}}
	j.write("in.npy", empty)
	j.up(1, 1).round("in.npy -o sum.npy")
	j.holds("sum.npy", empty)
	j.start("push in.npy").succeeds()
	j.start("pull -o stored.npy").succeeds()
	j.holds("stored.npy", empty)
	j.down()
}

func TestKeysInDifferentOrders(t *testing.T) {
	onEachProvider(t, func(j *job, _ string) { keysInDifferentOrders(j, 2500) })
}

const smallBudget = 1 << 20

// keysInDifferentOrders gives one worker a single buffer, and the other many.
func keysInDifferentOrders(j *job, smallKeys int) []report {
	file := func(step int32) (tensors []tensor) {
		for i, n := range []int{600_000, 1 << 18, 70_000, 300_001} {
			tensors = append(tensors, ramp(fmt.Sprint(3-i, " large"), n, step))
		}
		for i := range smallKeys {
			tensors = append(tensors, ramp(fmt.Sprint(i), i%50, step))
		}
		return tensors
	}
	backward := func(tensors []tensor) []tensor { slices.Reverse(tensors); return tensors }
	j.write("0.safetensors", file(1)...)
	j.write("1.safetensors", backward(file(2))...)
	j.env = append(j.env, fmt.Sprint("PINION_PIN_BUDGET=", smallBudget))
	reports := j.up(2, 2).round("0.safetensors -o 0.safetensors --pool-limit 1m", "1.safetensors -o 1.safetensors")
	j.holds("0.safetensors", file(3)...)
	j.holds("1.safetensors", backward(file(3))...)
	j.down()
	return reports
}

func TestEveryWorkerIsToldOfAMismatch(t *testing.T) {
	j := local.newJob(t).up(3, 2)
	first, usual := ramp("a", 5, 1), ramp("w", 400_000, 1)
	j.write("usual.safetensors", first, usual)
	j.start("push usual.safetensors").succeeds()
	for name, c := range map[string]struct {
		odd  []tensor
		flag string
		want []string
	}{
		"length":     {odd: []tensor{ramp("w", 7, 1)}, want: []string{`"w"`, `int32\[400000\]`, `int32\[7\]`}},
		"shape":      {odd: []tensor{{"w", dtype.Int32, []int64{400, 1000}, usual.data}}, want: []string{`"w"`, `\[400000\]`, `\[400, 1000\]`}},
		"type":       {odd: []tensor{{"w", dtype.Float32, usual.shape, usual.data}}, want: []string{`"w"`, `int32\[`, `float32\[`}},
		"unsummable": {odd: []tensor{{"w", dtype.Uint32, usual.shape, usual.data}}, want: []string{`"w"`, ` int32\[`, `uint32\[`}},
		"missing":    {want: []string{`"w"`, "no further key"}},
		"mean":       {odd: []tensor{usual}, flag: "--mean", want: []string{`"[aw]"`, "for a sum", "for a mean"}},
	} {
		t.Log(name)
		j.write("odd.safetensors", append(c.odd, first)...)
		lines := each(3, "usual.safetensors -o sum#.safetensors")
		lines[1] = "odd.safetensors -o sum1.safetensors " + c.flag
		for _, p := range j.workers(lines...) {
			p.fails(append(c.want, "worker 1")...)
			assert.Empty(t, p.stdout.String())
		}
		assert.Equal(t, []string{"odd.safetensors", "usual.safetensors"}, j.names())
	}
	j.round(each(3, "usual.safetensors -o sum#.safetensors")...)
	j.holds("sum2.safetensors", ramp("a", 5, 3), ramp("w", 400_000, 3))
	j.start("pull -o stored.safetensors").succeeds()
	j.holds("stored.safetensors", first, usual)
	j.down()
}
