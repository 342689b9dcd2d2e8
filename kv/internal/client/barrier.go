package client

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/tensor"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// Barrier returns when every member in the scopes has called it as many times.
func (c *Client) Barrier(ctx context.Context, scopes ...wire.Scope) error {
	if err := c.awaitGeneration(ctx); err != nil {
		return err
	}
	return c.Member.Barrier(ctx, scopes...)
}

// CompareKeys is a barrier at which the workers compare a digest of their tensors.
// If the digests differ, further barriers search for the first key that does.
func (c *Client) CompareKeys(ctx context.Context, infos []tensor.Info) error {
	if err := c.awaitGeneration(ctx); err != nil {
		return err
	}
	infos = slices.SortedFunc(slices.Values(infos), func(a, b tensor.Info) int { return strings.Compare(a.Key, b.Key) })
	// digests[i] covers the first i tensors.
	digests, hash := [][]byte{[]byte("no tensors")}, sha256.New()
	for _, info := range infos {
		_, _ = fmt.Fprintf(hash, "%q %v", info.Key, tensor.Spec(info))
		digests = append(digests, hash.Sum(nil))
	}
	differUpTo := func(i int) (bool, error) {
		dissent, err := c.Member.Agree(ctx, 0, digests[min(i+1, len(infos))])
		return dissent != nil, err
	}
	low, high := 0, wire.MaxKeys
	if differ, err := differUpTo(high); err != nil || !differ {
		return err
	}
	for low < high {
		middle := (low + high) / 2
		switch differ, err := differUpTo(middle); {
		case err != nil:
			return err
		case differ:
			high = middle
		default:
			low = middle + 1
		}
	}
	mine := "no further key"
	if low < len(infos) {
		mine = fmt.Sprintf("key %s as %v", wire.Quote(infos[low].Key), tensor.Spec(infos[low]))
	}
	dissent, err := c.Member.Agree(ctx, 0, []byte(mine[:min(len(mine), wire.MaxBarrierValue)]))
	if err != nil {
		return err
	}
	if dissent == nil { // The keys differ only past the length that errors print.
		return core.Errorf(wire.ErrMismatch, "the workers' keys differ at %s", mine)
	}
	return core.Errorf(wire.ErrMismatch, "the workers' tensors differ: worker %d has %s, where worker %d has %s", dissent.FirstRank, dissent.First, dissent.Rank, dissent.Other).
		Fix("every worker must give the same keys, with the same types and shapes")
}
