package main

import (
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil/promlint"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// get gives 0 if nothing answers.
func get(addr, path string) (int, string) {
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get("http://" + addr + path)
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return response.StatusCode, string(body)
}

func scrape(t testing.TB, addr string) map[string]float64 {
	code, text := get(addr, "/metrics")
	assert.Equal(t, http.StatusOK, code, text)
	values := map[string]float64{}
	for line := range strings.Lines(text) {
		if at := strings.LastIndexByte(line, ' '); line[0] != '#' {
			values[line[:max(at, 0)]], _ = strconv.ParseFloat(strings.TrimSpace(line[at+1:]), 64)
		}
	}
	return values
}

func TestMetricsKnowVersionsAndTheirReaders(t *testing.T) {
	t.Parallel()
	j, addr := local.newJob(t), vacantAddr(t)
	j.services = []*process{j.start("serve --listen %s:0 --metrics %s", j.host, addr)}
	j.meetAt(j.services[0].addr())
	j.write("in.safetensors", ramp("a", 100, 1))
	const name = `--name a"\b`
	j.start("publish %s in.safetensors", name).succeeds()
	reader := j.start("fetch %s --after 1 -o out.npz", name)
	j.awaitReaders(1)
	reader.signal(syscall.SIGSTOP)
	for range 3 {
		j.start("publish %s in.safetensors", name).succeeds()
	}
	got := scrape(t, addr)
	for metric, want := range map[string]float64{"version_newest": 4, "versions_kept": 2, "version_bytes": 800, "version_readers": 1, "version_lag": 3} {
		assert.Equal(t, want, got["pinion_"+metric+`{name="a\"\\b",rank="0",role="server"}`], metric)
	}
}

func TestMetricsAndStatusSayWhatTheJobDid(t *testing.T) {
	j, addr := local.newJob(t), vacantAddr(t)
	j.services = []*process{j.start("serve --listen %s:0 --workers 2 --data data --metrics %s", j.host, addr)}
	j.meetAt(j.services[0].addr())
	j.write("in.safetensors", ramp("a \"secret\"\n\x1b[2Jname", 1<<18, 1), ramp("small", 4, 1))
	j.start("push --provider tcp in.safetensors").succeeds()
	j.round(each(2, "--provider shm in.safetensors -o /dev/null")...)
	j.start("checkpoint").succeeds()

	const size, own = 1<<20 + 16, `rank="0",role="server"`
	got := scrape(t, addr)
	for name, want := range map[string]float64{
		`pinion_bytes_total{direction="received",provider="tcp",` + own + `}`:          size,
		`pinion_bytes_total{direction="sent",provider="shm",` + own + `}`:              2 * size,
		`pinion_request_duration_seconds_count{provider="shm",` + own + `}`:            4,
		`pinion_pool_bytes{` + own + `,state="in_use",tier="reserve"}`:                 0,
		`pinion_transport_bytes_total{path="borrowed",` + own + `}`:                    4 << 20,
		`pinion_stored_bytes{` + own + `}`:                                             size,
		`pinion_checkpoint_version{` + own + `}`:                                       1,
		`pinion_request_duration_seconds_bucket{provider="tcp",` + own + `,le="+Inf"}`: 2,
	} {
		if assert.Contains(t, got, name) {
			assert.Equal(t, want, got[name], name)
		}
	}
	assert.Contains(t, got, "pinion_slowest_worker{"+own+"}")
	_, text := get(addr, "/metrics")
	assert.NotContains(t, text, "secret")
	problems, err := promlint.New(strings.NewReader(text)).Lint()
	require.NoError(t, err)
	assert.Empty(t, problems)
	code, _ := get(addr, "/debug/pprof/")
	assert.Equal(t, http.StatusNotFound, code)

	status := j.start("status").succeeds()
	assert.Regexp(t, `(?s)last checkpoint: 1\n.*LARGEST KEYS.*\n"a \\"secret\\"\\n\\x1b\[2Jname" +tensor +1.0 MiB\n"small" +tensor +16 B\n`, status)
	assert.NotContains(t, j.start("list").succeeds(), "\x1b")
	j.down()
}

func TestHealthAndReadiness(t *testing.T) {
	j, addr := local.newJob(t, "PINION_DURABILITY=checkpoint"), vacantAddr(t)
	notices, err := net.ListenPacket("unixgram", "@"+j.dir)
	require.NoError(t, err)
	defer notices.Close()
	told := func(wait time.Duration) string {
		text := make([]byte, 100)
		require.NoError(t, notices.SetReadDeadline(time.Now().Add(wait)))
		n, _, _ := notices.ReadFrom(text)
		return string(text[:max(n, 0)])
	}
	j.meetAt(j.start("scheduler --listen %s:0 --workers 1 --servers 2", j.host).addr())
	first := j.prepare("server --data data --metrics %s --pprof", addr)
	first.cmd.Env = append(first.cmd.Env, "NOTIFY_SOCKET=@"+j.dir)
	first.launch().watch("its routes", func() bool { code, _ := get(addr, "/healthz"); return code == http.StatusOK })
	routes := func(want int, text string) {
		first.watch("readiness", func() bool { code, got := get(addr, "/readyz"); return code == want && strings.Contains(got, text) })
	}
	routes(http.StatusServiceUnavailable, "waits for the other servers")
	assert.Empty(t, told(time.Millisecond))

	second := j.start("server --data data")
	assert.Equal(t, "READY=1", told(j.patience))
	routes(http.StatusOK, "ok")
	code, _ := get(addr, "/debug/pprof/heap")
	assert.Equal(t, http.StatusOK, code)
	j.start("list --metrics %s", addr).fails("serve metrics", "its own port")

	second.addr()
	second.signal(syscall.SIGTERM)
	second.succeeds()
	routes(http.StatusServiceUnavailable, "refuses writes")
	first.signal(syscall.SIGTERM)
	assert.Equal(t, "STOPPING=1", told(j.patience))
	first.succeeds()
}
