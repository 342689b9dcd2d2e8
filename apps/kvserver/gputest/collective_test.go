//go:build gpu

package gputest

import (
	"bytes"
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pinion-ps/pinion/apps/kvserver/internal/collectivetest"
	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/collective"
	"github.com/pinion-ps/pinion/kv/dtype"
)

func startGroup(t *testing.T, provider string, ranks int) []*collective.Group {
	cfg := config(provider)
	cfg.Workers = ranks
	return collectivetest.Start(t, cfg)
}

func TestGPUCollectivesBesideHostTensors(t *testing.T) {
	eachProvider(t, func(t *testing.T, provider string) {
		groups := startGroup(t, provider, 3)
		// The last rank is the root.
		for _, mix := range [][]place{{ownGPU, heap, ownGPU}, {managed, ownGPU, heap}} {
			for _, length := range []int{3, 100_001} {
				var ranks errgroup.Group
				for rank, g := range groups {
					ranks.Go(func() (err error) {
						for _, c := range collectivetest.Cases(rank, len(groups), length) {
							err = errors.Join(err, checkCall(t, g, c, mix[rank]))
						}
						return err
					})
				}
				require.NoError(t, ranks.Wait(), "%v, %d elements", mix, length)
			}
		}
	})
}

func checkCall(t *testing.T, g *collective.Group, c collectivetest.Case, at place) error {
	call := c.Call(func(values []int32) kv.Tensor {
		tensor, free := newTensor(nil, at, "", len(values))
		t.Cleanup(free)
		tensor.DType = dtype.Int32
		move(tensor.Data, kv.Wrap("", values).Data)
		return tensor
	})
	if err := g.Do(t.Context(), call); err != nil || c.Want == nil {
		return err
	}
	got := make([]byte, 4*len(c.Want))
	if move(got, call.Out[0].Data); !bytes.Equal(kv.Wrap("", c.Want).Data, got) {
		return fmt.Errorf("rank %d has a wrong %v", g.Rank(), c.Kind)
	}
	return nil
}

func TestGPUCollectivesWaitForTheirStream(t *testing.T) {
	eachProvider(t, func(t *testing.T, provider string) {
		groups, stream := startGroup(t, provider, 2), newStream()
		for _, length := range []int{3, several} {
			late, free := newTensor(nil, ownGPU, "", length)
			t.Cleanup(free)
			late.Ready = core.Ready{Stream: stream}
			host, _ := newTensor(nil, heap, "", length)
			gpuSide, hostSide := []kv.Tensor{late}, []kv.Tensor{host}

			// The stream fills the GPU's tensor with 2, and the host's has 3. A destination waits too, or that would overwrite it.
			for _, c := range []struct {
				calls [2]collective.Call
				want  int
			}{
				{[2]collective.Call{{Kind: collective.AllReduce, In: gpuSide, Out: gpuSide}, {Kind: collective.AllReduce, In: hostSide, Out: hostSide}}, 5},
				{[2]collective.Call{{Kind: collective.Broadcast, Peer: 1, Out: gpuSide}, {Kind: collective.Broadcast, Peer: 1, Out: hostSide}}, 3},
				{[2]collective.Call{{Kind: collective.Send, Peer: 1, In: gpuSide}, {Kind: collective.Receive, Out: hostSide}}, 2},
				{[2]collective.Call{{Kind: collective.Receive, Peer: 1, Out: gpuSide}, {Kind: collective.Send, In: hostSide}}, 3},
			} {
				fill(late, 100)
				fill(host, 3)
				b := fillLate(t, late, 2, stream)
				var handles [2]kv.Handle
				for rank, g := range groups {
					var err error
					handles[rank], err = g.Start(c.calls[rank])
					require.NoError(t, err)
				}
				require.False(t, handles[0].Await(moment(t)), c.calls[0].Kind)
				b.letGo()
				require.NoError(t, errors.Join(handles[0].Wait(t.Context()), handles[1].Wait(t.Context())))
				cu("cuStreamSynchronize", stream)
				requireRamp(t, late, c.want, c.calls[0].Kind)
				requireRamp(t, host, c.want, c.calls[0].Kind)
			}
		}
	})
}
