package client

import (
	"context"
	"errors"

	"github.com/pinion-ps/pinion/kv/internal/tensor"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

var errFound = errors.New("the listing need not go on")

// ListMetadata returns the tensors that hold the store's metadata.
func (c *Client) ListMetadata(ctx context.Context, scope Scope) ([]tensor.Info, error) {
	return c.list(ctx, scope, true)
}

// OnlyMetadata returns the keys of the metadata if no other tensor is stored. It stops at the first other, so it is quick in a large store.
func (c *Client) OnlyMetadata(ctx context.Context, scope Scope) (keys []string, _ error) {
	err := c.readPages(ctx, wire.List, scope.reads(), "", func(page []byte) error {
		entries, err := wire.ParseEntries(page)
		for _, e := range entries {
			if !wire.IsMetadata(e.Key) {
				return errFound
			}
			keys = append(keys, e.Key)
		}
		return err
	})
	switch {
	case errors.Is(err, errFound):
		return nil, nil
	case err != nil:
		return nil, err
	}
	return keys, nil
}
