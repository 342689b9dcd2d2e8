package report

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
)

func savePage(t *testing.T, text []byte) (url string) {
	path := filepath.Join(t.TempDir(), "report.html")
	require.NoError(t, os.WriteFile(path, text, 0o600))
	return "file://" + path
}

// visit checks what holds for every page, on a desktop and on a phone.
func (b *browser) visit(file string, results []measure.Result) {
	var page bytes.Buffer
	require.NoError(b.t, Write(&page, []string{file}, results))
	for _, width := range []int{1280, 360} {
		url := savePage(b.t, page.Bytes())
		b.open(url, width)
		require.True(b.t, evaluate[bool](b, `document.documentElement.scrollWidth <= innerWidth`), "the page is wider than %d", width)
		require.Empty(b.t, evaluate[[]string](b, `[...document.querySelectorAll('.chart .point, .chart text, .bar circle')].filter(e => {
			const r = e.getBoundingClientRect(), card = e.closest('.card').getBoundingClientRect()
			return !(r.width > 3 && r.left >= card.left && r.right <= card.right && r.top >= card.top && r.bottom <= card.bottom) || getComputedStyle(e).fill == 'rgb(0, 0, 0)'
		}).map(e => e.outerHTML)`), "not drawn within its card at %d", width)
		require.Empty(b.t, evaluate[[]string](b, `[...document.querySelectorAll('[href]')].map(e => e.getAttribute('href')).filter(h => h != 'data:,' && !document.querySelector(h))`))
		require.Equal(b.t, len(results), evaluate[int](b, `document.querySelectorAll('#all tbody tr').length`))
		require.Empty(b.t, b.trouble(url))
	}
}

func TestThePageInABrowser(t *testing.T) {
	b := startBrowser(t)
	_, results := saved(t)

	// The checks can fail.
	url := savePage(t, []byte(`<img src="absent.png"><script>console.error("x")</script>`))
	b.open(url, 800)
	require.Regexp(t, `(?s)request file:.*absent.png`, b.trouble(url))
	require.Regexp(t, `consoleAPICalled`, b.trouble(url))

	b.visit("results.json", results)
	require.Equal(t, []string{
		"peers: latency on shm, bandwidth on shm", "latency: latency, exchange, pushpull, pool", "bandwidth: bandwidth, exchange, pushpull, reduce",
		"tail: latency, exchange, pushpull", "budget: pushpull on shm", "workloads: ", "all: ",
	}, evaluate[[]string](b, `[...document.querySelectorAll('section')].map(s => s.id + ': ' +
		[...s.querySelectorAll('figure:has(.chart .point) h3')].map(h => h.textContent).join(', '))`))
	peers := filter(results, func(r measure.Result) bool { return r.Versus != nil })
	require.Equal(t, len(peers), evaluate[int](b, `document.querySelectorAll('.bar .range').length`))
	require.False(t, evaluate[bool](b, `!!document.querySelector('.alarm')`))

	hostile := `"'></title></svg></td><img src=absent.png onerror=console.error(1)><script>console.error(2)</script>{{.}}` + strings.Repeat("W", 100)
	results = slices.Clone(results)
	for i := range results {
		r := &results[i]
		r.Test, r.Provider, r.Verified = r.Test+hostile, hostile, i > 0
		if r.Versus != nil {
			r.Peer, r.PeerSettings = hostile, hostile
		}
		if r.Workload != "" {
			r.Workload = hostile
		}
	}
	b.visit(hostile, results)
	require.Zero(t, evaluate[int](b, `document.querySelectorAll('img, script, [onerror]').length`))
	for _, place := range []string{"header code", ".legend bdi", "h3", ".point title", ".comparison td bdi", "#workloads td", "#all td"} {
		require.Contains(t, evaluate[string](b, `[...document.querySelectorAll('`+place+`')].map(e => e.textContent).join()`), hostile, place)
	}
	require.Contains(t, evaluate[string](b, `document.querySelector('.alarm').innerText`), "1 result had wrong bytes")
}
