package main

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestPublish(t *testing.T) {
	for provider, moved := range map[string]float64{"shm": 1, "tcp": 0.03} {
		got := results(t, "publish --size 2m --keys 7 --servers 2 --changed 2 --provider "+provider)
		require.Len(t, got, 1)
		require.Equal(t, []any{"publish", provider, 3, 2}, []any{got[0].Test, got[0].Provider, got[0].Workers, got[0].Servers})
		require.InEpsilon(t, moved*(2<<20), got[0].MovedBytes, 0.1)
		require.Positive(t, got[0].Publish)
	}
}
