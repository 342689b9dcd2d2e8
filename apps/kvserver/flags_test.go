package main

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzSizeFlags(f *testing.F) {
	for _, seed := range []string{"8MiB", " Unlimited ", "8192", "64k", "1g,8m", "-1k", "9e99e", "1t,1", ","} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var limit memlockLimit
		if limit.Set(text) == nil {
			require.GreaterOrEqual(t, *limit.value, int64(0))
		}
		var page pageSize
		if page.Set(text) == nil {
			require.Contains(t, []pageSize{4 << 10, 8 << 10, 16 << 10, 32 << 10, 64 << 10}, page)
		}
		var tensors tensorSizes
		var total int64
		_ = tensors.Set(text) // What it took before an error is bounded too.
		for _, n := range tensors {
			require.GreaterOrEqual(t, n, int64(0))
			total += n
			require.LessOrEqual(t, total, int64(maxPlanned))
		}
	})
}
