package tune

import (
	"strings"
	"testing"

	"github.com/spf13/pflag"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
	"github.com/pinion-ps/pinion/kv/settings"
)

func TestOnlyWhatCanMatterIsTriedWithValuesThatTheFlagsTake(t *testing.T) {
	verbs := measure.Result{Provider: "ibverbs", PinnedPeakBytes: 7_000_001, PinBudgetBytes: 7 << 20}
	for _, c := range []struct {
		job   Job
		r     measure.Result
		tried string
	}{
		{Job{Rounds: true, Calls: [][]int64{{4096}}}, measure.Result{Provider: "shm"}, "eager-limit spin-time"},
		{Job{Rounds: true, Calls: [][]int64{{64 << 20}}}, measure.Result{Provider: "tcp"}, "part-size streams spin-time depth"},
		{Job{Calls: [][]int64{{1 << 20, 8}}}, measure.Result{Provider: "tcp"}, "streams eager-limit spin-time"},
		{Job{Rounds: true, Calls: [][]int64{{8, 512, 4096, 16384, 1 << 20}}}, verbs, "part-size streams eager-limit spin-time depth pin-budget"},
	} {
		c.job.Given = func(string) string { return "" }
		var tried []string
		for _, s := range c.job.Plan([]measure.Result{c.r}) {
			if s.Skip != "" {
				continue
			}
			tried = append(tried, s.Name)
			require.NotEmpty(t, s.Candidates)
			for _, value := range s.Candidates {
				_, err := settings.Parse([]string{s.Name + "=" + value}, settings.Providers{}, func(*pflag.FlagSet) {})
				require.NoError(t, err)
			}
		}
		require.Equal(t, c.tried, strings.Join(tried, " "))
	}
}
