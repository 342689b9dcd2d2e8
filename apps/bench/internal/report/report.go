// Package report reads saved results, and shows them as one HTML page that needs nothing else.
package report

import (
	_ "embed"
	"html/template"
	"io"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
)

var (
	//go:embed page.html
	layout string

	//go:embed page.css
	style string
)

type page struct {
	Style   template.CSS
	Files   []string
	Results []measure.Result

	// Wrong counts the results that are not verified. They are in the table alone.
	Wrong int

	Comparisons []comparison
	Sections    []section
	Workloads   []measure.Result
}

// A section without charts shows the command that would give some.
type section struct {
	ID, Title, About, Command string
	Charts                    []chart
}

var (
	timePlot   = plot{xLabel: "size", log: true, unit: duration}
	speedPlot  = plot{xLabel: "size", unit: speed}
	budgetPlot = plot{xLabel: "pin budget", unit: speed}
)

func p50(r measure.Result) float64         { return r.P50 }
func p99(r measure.Result) float64         { return r.P99 }
func gbPerSecond(r measure.Result) float64 { return r.GBPerSecond }

// Write writes the page for results that [Read] has read from the named files.
func Write(out io.Writer, files []string, results []measure.Result) error {
	t, err := template.New("").Funcs(template.FuncMap{
		"size": func(n int64) string { return size(float64(n)) }, "duration": duration, "speed": speed, "figure": figure, "count": count,
	}).Parse(layout)
	if err != nil {
		return err
	}
	right := filter(results, func(r measure.Result) bool { return r.Verified })
	own := withoutPeers(right)
	best := atLargestBudget(own)
	return t.Execute(out, page{
		Style: template.CSS(style), Files: files, Results: results, Wrong: len(results) - len(right),
		Comparisons: comparisons(right), Workloads: filter(best, func(r measure.Result) bool { return r.Workload != "" }),
		Sections: []section{
			{"latency", "Latency", "The median time of one operation. Lower is better.", "bench latency --json",
				bySize(best, timePlot, p50, nil, "bandwidth", "reduce")},
			{"bandwidth", "Bandwidth", "The bytes that one worker moves. Higher is better.", "bench bandwidth --json",
				bySize(best, speedPlot, gbPerSecond, nil, "latency", "pool")},
			{"tail", "Tail latency", "The time that 99 operations in 100 stay under. The dotted line below it is the median: the closer, the steadier.", "bench exchange --json",
				bySize(best, timePlot, p99, p50, "bandwidth", "reduce", "pool")},
			{"budget", "Pin budget", "The same work under several budgets. The other charts show it under the largest.",
				"for b in 1m 8m 64m; do bench pushpull --pin-budget $b --json; done", byBudget(own)},
		},
	})
}
