//go:build verbs

package gputest

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/kv"
)

// through gives the variables under which Soft-RoCE reaches the stand-in's memory by a path.
func through(path string) []string {
	return []string{standIns("gpu"), "LD_PRELOAD=" + filepath.Join(os.Getenv("PINION_TEST_BIN"), "card.so"), "CARD_GPU=" + path}
}

func TestVerbsGPUPaths(t *testing.T) {
	for name, c := range map[string]struct{ worker, server string }{
		"direct": {"dma-buf", "peer memory"}, "half staged": {"peer memory", ""}, "staged": {"", ""},
	} {
		t.Run(name, func(t *testing.T) {
			if rerun(t, through(c.worker)...) {
				return
			}
			const length = 270_001 // two pieces
			j := start(t, "ibverbs", 1, new(0), through(c.server)...)
			own, pooled := j.tensor(0, ownGPU, "t", length), j.tensor(0, poolGPU, "t", 8192)
			// The second time, the pool's memory is pinned already, and its key is in the offer.
			for scale, tensor := range []kv.Tensor{own, pooled, pooled} {
				fill(tensor, scale+1)
				j.sum([]kv.Tensor{tensor, tensor}, poolGPU, tensor)
				requireRamp(t, tensor, 2*scale+2)
			}
			worker, server := j.workers[0].Stats(), j.server()
			assert.Equal(t, [2]string{c.worker, c.server}, [2]string{worker.Pool.GPU.Path, server.Pool.GPU.Path})
			assert.Equal(t, [2]bool{c.worker == "", c.server == ""}, [2]bool{worker.Transport.Staged > 0, server.Transport.Staged > 0})
			assert.Positive(t, worker.Transport.Direct)
			j.checkMixes(8192, 85)
			j.checkReuse()
		})
	}
}

func TestVerbsGPURoundsInPlace(t *testing.T) {
	if !rerun(t, through("dma-buf")...) {
		start(t, "ibverbs", 2, nil).checkRoundsInPlace(70_001)
	}
}

// With too little memlock for a stage, and too little BAR1 for a tensor, bytes go through the reserve.
func TestVerbsGPUUnderSmallLimits(t *testing.T) {
	if rerun(t, append(through("dma-buf"), "STANDIN_BAR1=262144", "CARD_REGISTRATIONS=3")...) {
		return
	}
	j := start(t, "ibverbs", 2, nil)
	j.checkStoreAndRound(100_001)
	stats := j.workers[0].Stats()
	assert.Zero(t, stats.Pool.GPU.Pinned)
	assert.Positive(t, stats.Transport.Streamed)
}

func TestVerbsGPUDoctor(t *testing.T) {
	out, err := command(t, through("dma-buf"), "kvserver doctor --provider ibverbs,gdr --gpu 1 --log-level debug")
	require.NoError(t, err, out)
	assert.Regexp(t, `(?m)^GPU 0 .*paired with rxe0\nGPU 1 .*paired with rxe1$`, out)
	assert.Regexp(t, `(?m)^GPU 1 +a trial transfer over ibverbs worked, by dma-buf$`, out)
	assert.Regexp(t, `pinned where it lies.* gpu=1 device=rxe1 path=dma-buf`, out)
	assert.NotRegexp(t, `gpu=1 device=rxe0`, out)
}
