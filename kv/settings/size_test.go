package settings

import (
	"math"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var sizes = map[string]int64{
	"0": 0, "8": 8, "010": 10, "8B": 8, "8m": 8 << 20, "8M": 8 << 20, "8MiB": 8 << 20, "8Mi": 8 << 20, "8 mib": 8 << 20,
	"8MB": 8e6, "8kb": 8000, "1.5g": 3 << 29, "1.1k": 1126, "0.5k": 512, "2T": 2 << 40, "9223372036854775807": math.MaxInt64,
}

func TestParseSize(t *testing.T) {
	for text, want := range sizes {
		got, err := ParseSize(text)
		require.NoError(t, err, text)
		assert.Equal(t, want, got, text)
	}
	for _, text := range []string{"", "m", "-1", "1.5", "1,5m", "1,000", "1e3", "0x10", "8ib", "8mm", "8e", "9223372036854775808", "NaN"} {
		_, err := ParseSize(text)
		assert.Error(t, err, text)
	}
}

func FuzzParseSize(f *testing.F) {
	for text := range sizes {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if n, err := ParseSize(text); err == nil {
			again, err := ParseSize(strconv.FormatInt(n, 10))
			require.NoError(t, err)
			assert.Equal(t, n, again)
		}
	})
}
