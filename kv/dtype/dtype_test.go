package dtype_test

import (
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/kv/dtype"
)

// The numbers are on the wire, so a new type may only go at the end of this list.
func TestNumbersNamesAndWidths(t *testing.T) {
	all := []struct {
		name string
		bits int
	}{
		{"float32", 32}, {"float64", 64}, {"float16", 16}, {"bfloat16", 16}, {"int32", 32}, {"int64", 64},
		{"bool", 8}, {"int8", 8}, {"int16", 16}, {"uint8", 8}, {"uint16", 16}, {"uint32", 32}, {"uint64", 64},
		{"complex64", 64}, {"float8_e4m3", 8}, {"float8_e5m2", 8}, {"float8_e8m0", 8},
		{"float8_e4m3fnuz", 8}, {"float8_e5m2fnuz", 8}, {"float6_e2m3", 6}, {"float6_e3m2", 6}, {"float4", 4},
		{"complex128", 128},
	}
	for i, want := range all {
		got, err := dtype.Parse(want.name)
		require.NoError(t, err)
		assert.Equal(t, dtype.Type(i+1), got)
		assert.True(t, got.Valid())
		assert.Equal(t, want.name, got.String())
		assert.Equal(t, want.bits, got.Bits(), want.name)
		assert.Equal(t, want.bits >= 8, got.Summable(), want.name)
		assert.Equal(t, want.bits >= 8 && !strings.HasPrefix(want.name, "float8"), got.Addable(), want.name)
	}
	for _, bad := range []dtype.Type{0, dtype.Type(len(all) + 1), math.MaxUint8} {
		assert.False(t, bad.Valid())
		assert.False(t, bad.Summable())
		assert.Zero(t, bad.Bits())
		_, err := dtype.Parse(bad.String())
		assert.ErrorContains(t, err, `unknown element type "dtype(`)
	}
}

func TestSize(t *testing.T) {
	const huge = math.MaxInt64
	for _, c := range []struct {
		t     dtype.Type
		shape []int64
		size  int64
		err   string
	}{
		{t: dtype.Float64, size: 8},
		{t: dtype.BFloat16, shape: []int64{3, 5}, size: 30},
		{t: dtype.Float32, shape: []int64{1<<29 + 1024}, size: 2<<30 + 4096},
		{t: dtype.Float4, shape: []int64{2, 3}, size: 3},
		{t: dtype.Float6E2M3, shape: []int64{4}, size: 3},
		{t: dtype.Int64, shape: []int64{huge, huge, 0}},
		{t: dtype.Bool, shape: slices.Repeat([]int64{1}, dtype.MaxDims), size: 1},
		{t: dtype.Bool, shape: slices.Repeat([]int64{1}, dtype.MaxDims+1), err: "65 dimensions"},
		{t: dtype.Float4, err: "float4[] does not fill a whole number of bytes"},
		{t: dtype.Int32, shape: []int64{0, -1}, err: "dimension 1 of the shape is negative"},
		{t: dtype.Int8, shape: []int64{huge}, err: "too large"},
		{t: dtype.Int8, shape: []int64{1 << 32, 1 << 32}, err: "int8[4294967296, 4294967296] is too large"},
		{t: 0, err: "dtype(0) is not an element type"},
	} {
		size, err := c.t.Size(c.shape)
		if c.err == "" {
			assert.NoError(t, err)
		} else {
			assert.ErrorContains(t, err, c.err)
		}
		assert.Equal(t, c.size, size, c.t.Describe(c.shape))
	}
}
