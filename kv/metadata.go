package kv

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"unicode/utf8"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/internal/client"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// The store's metadata is text by name, as a safetensors file has it. Each name is stored as a tensor that no
// listing shows, which holds a JSON object of one member. So it is committed, logged and saved as tensors are,
// and writers of different names cannot undo each other.

// SetMetadata sets names of the store's metadata, and leaves the others. Metadata describes the stored
// tensors, so if there are none, what is left of it from earlier ones is dropped.
func (t *Transaction) SetMetadata(ctx context.Context, metadata map[string]string) error {
	old, err := t.orphanedMetadata(ctx)
	if err != nil {
		return wrote(t.scope(), fmt.Errorf("%w\nnothing was applied", err))
	}
	var tensors []Tensor
	for name, value := range metadata {
		if !utf8.ValidString(name) || !utf8.ValidString(value) {
			return wrote(t.scope(), core.Errorf(core.ErrInvalid, "the metadata under %s is not UTF-8", wire.Quote(name)).Fix("encode binary data as text"))
		}
		key, text := fmt.Sprintf("%s%x", wire.MetadataPrefix, sha256.Sum256([]byte(name))), wire.JSON(map[string]string{name: value})
		old = append(old, key) // A stored key cannot change its length.
		tensors = append(tensors, Tensor{Info: Info{Key: key, DType: dtype.Uint8, Shape: []int64{int64(len(text))}}, Data: text})
	}
	if len(old) > 0 {
		err = t.Delete(ctx, old...)
	}
	if err == nil && len(tensors) > 0 {
		err = t.Push(ctx, Set, tensors...)
	}
	return err
}

// orphanedMetadata gives the keys of the metadata if the store has no tensor.
func (c *Client) orphanedMetadata(ctx context.Context) ([]string, error) {
	keys, err := c.client.OnlyMetadata(ctx, client.Scope{})
	if len(keys) == 0 {
		return nil, err
	}
	// That listing may have seen a commit's metadata and missed its tensors.
	s, err := c.Snapshot(ctx)
	if err != nil {
		return nil, err
	}
	defer s.Release()
	return c.client.OnlyMetadata(ctx, s.scope)
}

// Metadata gives the store's metadata. If the error matches [ErrLost], it still gives the names that remain.
func (s *Snapshot) Metadata(ctx context.Context) (metadata map[string]string, lost error) {
	infos, err := s.client.ListMetadata(ctx, s.scope)
	if err != nil {
		return nil, err
	}
	for _, info := range infos {
		size, _ := info.Size() // It is stored, and so valid.
		t := Tensor{Info: info, Data: make([]byte, size)}
		if err = s.Pull(ctx, t); err == nil {
			err = json.Unmarshal(t.Data, &metadata)
		}
		if errors.Is(err, ErrLost) {
			lost = core.Errorf(ErrLost, "some of the metadata was lost with a server that had no --data").Fix("push its file again with --set")
		} else if err != nil {
			return nil, fmt.Errorf("read the metadata: %w", err)
		}
	}
	return metadata, lost
}
