package kv_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
)

func (j *job) describe(c *kv.Client, metadata map[string]string, tensors ...kv.Tensor) error {
	tx := c.Begin()
	defer tx.Abort()
	if err := tx.SetMetadata(j.ctx, metadata); err != nil {
		return err
	}
	if err := tx.Push(j.ctx, kv.Set, tensors...); err != nil {
		return err
	}
	return tx.Commit(j.ctx)
}

func (j *job) metadata(c *kv.Client) map[string]string {
	s, err := c.Snapshot(j.ctx)
	require.NoError(j.t, err)
	defer s.Release()
	metadata, err := s.Metadata(j.ctx)
	require.NoError(j.t, err)
	return metadata
}

func TestMetadata(t *testing.T) {
	j := startJob(t, 1, 2, kv.Config{})
	c, a, long := j.visit(), ramp("a", 3, 1), strings.Repeat("é", 100_000)
	assert.Empty(t, j.metadata(c))
	require.NoError(t, j.describe(c, map[string]string{"step": "9", "": "", long: long}, a))
	require.NoError(t, j.describe(c, map[string]string{"step": "10"}, a))
	require.NoError(t, j.describe(c, nil, a))
	require.ErrorIs(t, j.describe(c, map[string]string{"step": "11"}, ramp("a", 4, 1)), kv.ErrMismatch)
	require.ErrorIs(t, j.describe(c, map[string]string{"step": "\xff"}, a), core.ErrInvalid)
	assert.Equal(t, map[string]string{"step": "10", "": "", long: long}, j.metadata(c))

	infos, err := c.List(j.ctx)
	require.NoError(t, err)
	assert.Equal(t, []kv.Info{a.Info}, infos)
	status, err := kv.Status(j.ctx, j.cfg)
	require.NoError(t, err)
	assert.Equal(t, []kv.KeySize{{Key: "a", Bytes: 12}}, status.Largest)
	assert.Equal(t, 1, status.Servers[0].Keys+status.Servers[1].Keys)

	require.NoError(t, c.Delete(j.ctx, "a"))
	require.NoError(t, j.describe(c, map[string]string{"model": "b"}, a))
	assert.Equal(t, map[string]string{"model": "b"}, j.metadata(c))
}

func TestWritersOfMetadataKeepEachOthersNames(t *testing.T) {
	const writers = 4
	j := startJob(t, 1, 2, kv.Config{})
	clients, want := startRanks(j, writers, kv.Visit), map[string]string{"format": "pt"}
	allSucceed(t, writers, func(rank int) error {
		return j.describe(clients[rank], map[string]string{"format": "pt", fmt.Sprint(rank): "here"}, ramp(fmt.Sprint(rank), 1, 1))
	})
	for rank := range writers {
		want[fmt.Sprint(rank)] = "here"
	}
	assert.Equal(t, want, j.metadata(clients[0]))
}
