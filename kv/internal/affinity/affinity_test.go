package affinity

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Pin changes its whole process, so apps/kvserver tests it.

func TestParse(t *testing.T) {
	for text, want := range map[string][]int{
		"3": {3}, "8, 0 - 2,1": {0, 1, 2, 8}, "1023": {1023},
		"": nil, "1,": nil, "-1": nil, "3-1": nil, "1-2-3": nil, "1024": nil, "all": nil,
	} {
		got, err := Parse(text)
		assert.Equal(t, want, got, text)
		assert.Equal(t, want == nil, err != nil, text)
	}
}

func FuzzParse(f *testing.F) {
	f.Add("0-3,8, 2")
	f.Fuzz(func(t *testing.T, text string) {
		cpus, err := Parse(text)
		if err != nil {
			return
		}
		require.True(t, slices.IsSorted(cpus) && cpus[0] >= 0 && cpus[len(cpus)-1] < maxCPUs)
		again, err := Parse(strings.ReplaceAll(strings.Trim(fmt.Sprint(cpus), "[]"), " ", ","))
		require.NoError(t, err)
		require.Equal(t, cpus, again)
	})
}
