package compare

import (
	"context"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// These programs never write their source, and would send the kernel's one page of zeros
// from the cache. With these settings glibc fills it, on huge pages.
var writtenSource = []string{"MALLOC_PERTURB_=1", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"}

var ucx = peer{
	name:    "ucx",
	install: `run "apt install ucx-utils", or "micromamba create -p DIR -c conda-forge ucx" and give --prefix DIR`,
	entries: func(ctx context.Context, m *machine, w Work) (entries []entry, err error) {
		tests := map[string][]string{Latency: {"tag_lat"}, Bandwidth: {"tag_bw"}}[w.Test]
		choices := map[string][][]string{
			"shm":     {{"UCX_TLS=sm"}, {"UCX_TLS=sm", "UCX_RNDV_THRESH=inf"}},
			"tcp":     {{"UCX_TLS=tcp"}, {"UCX_TLS=tcp", "UCX_TCP_TX_SEG_SIZE=256k", "UCX_TCP_RX_SEG_SIZE=256k", "UCX_RNDV_THRESH=inf"}},
			"ibverbs": {{"UCX_TLS=rc"}},
		}[w.Provider]
		if len(tests) == 0 || len(choices) == 0 {
			return nil, nil
		}
		if w.Test == Bandwidth && w.Provider != "tcp" {
			tests = append(tests, "ucp_put_bw")
		}
		programs := m.installed("ucx_perftest")
		if len(programs) == 0 {
			return nil, errAbsent
		}
		for _, program := range programs {
			for _, test := range tests {
				for i, settings := range choices {
					if i == 0 || test != "ucp_put_bw" {
						entries = append(entries, m.ucxEntry(ctx, w, program, test, settings))
					}
				}
			}
		}
		return entries, nil
	},
}

var version = regexp.MustCompile(`\d+\.\d+\.\d+`)

func (m *machine) ucxEntry(ctx context.Context, w Work, program, test string, settings []string) entry {
	release, _ := m.once(program, func() (string, error) {
		out, err := m.run(ctx, m.cores[:], nil, filepath.Join(filepath.Dir(program), "ucx_info"), "-v")
		return version.FindString(out), err
	})
	// On Soft-RoCE, UCX's check of the address drops every datagram by which it connects.
	env := slices.Concat(writtenSource, settings, []string{"UCX_WARN_UNUSED_ENV_VARS=n", "UCX_LOG_LEVEL=error", "UCX_UD_VERBS_ETH_DGID_CHECK=n"})
	if w.Provider != "ibverbs" {
		env = append(env, "UCX_NET_DEVICES=lo")
	} else if m.Device != "" {
		env = append(env, "UCX_NET_DEVICES="+m.Device+":1")
	}
	return entry{strings.Join(append([]string{release, test}, settings[1:]...), " "), func(ctx context.Context, count int) (figure, error) {
		out, err := m.pair(ctx, env, func(port string) (server, client []string) {
			return []string{program, "-p", port}, []string{
				program, loopback, "-p", port, "-t", test, "-s", fmt.Sprint(w.Bytes), "-n", fmt.Sprint(count), "-w", fmt.Sprint(count/10 + 2), "-f", "-v",
			}
		})
		// The columns are iterations, median, recent mean and overall mean, in µs.
		if w.Test == Bandwidth {
			return reading(out, err, 3)
		}
		return reading(out, err, 3, 1)
	}}
}

// fi_pingpong has no stream, so its bandwidth is that of payloads that go back and forth.
var libfabric = peer{
	name:    "libfabric",
	install: `run "apt install libfabric-bin"`,
	entries: func(_ context.Context, m *machine, w Work) (entries []entry, err error) {
		choices := map[string][][2]string{
			"shm":     {{"shm", "rdm"}},
			"tcp":     {{"tcp", "msg"}, {"net", "msg"}},
			"ibverbs": {{"verbs", "msg"}},
		}[w.Provider]
		if w.sums() || len(choices) == 0 {
			return nil, nil
		}
		programs := m.installed("fi_pingpong")
		if len(programs) == 0 {
			return nil, errAbsent
		}
		for _, program := range programs {
			for _, c := range choices {
				settings := []string{"-p", c[0], "-e", c[1]}
				if w.Provider == "tcp" {
					settings = append(settings, "-d", "lo")
				} else if w.Provider == "ibverbs" && m.Device != "" {
					settings = append(settings, "-d", m.Device)
				}
				entries = append(entries, entry{strings.Join(settings, " "), func(ctx context.Context, count int) (figure, error) {
					command := slices.Concat([]string{program, "-S", fmt.Sprint(w.Bytes), "-I", fmt.Sprint(count/2 + 1)}, settings)
					out, err := m.pair(ctx, writtenSource, func(port string) (server, client []string) {
						return slices.Concat(command, []string{"-B", port}), slices.Concat(command, []string{"-P", port, loopback})
					})
					return reading(out, err, 6) // usec/xfer
				}})
			}
		}
		return entries, nil
	},
}

var perftest = peer{
	name:    "perftest",
	install: `run "apt install perftest"`,
	entries: func(_ context.Context, m *machine, w Work) (entries []entry, err error) {
		if w.sums() || w.Provider != "ibverbs" {
			return nil, nil
		}
		name := map[string]string{Latency: "ib_send_lat", Bandwidth: "ib_write_bw"}[w.Test]
		programs := m.installed(name)
		if len(programs) == 0 {
			return nil, errAbsent
		}
		// The right GID differs between InfiniBand, Soft-RoCE and RoCE cards.
		for _, settings := range [][]string{nil, {"-x", "1"}, {"-x", "3"}} {
			if m.Device != "" {
				settings = append(settings, "-d", m.Device)
			}
			entries = append(entries, entry{strings.Join(append([]string{name}, settings...), " "), func(ctx context.Context, count int) (figure, error) {
				out, err := m.pair(ctx, nil, func(port string) (server, client []string) {
					server = slices.Concat([]string{programs[0], "-p", port, "-s", fmt.Sprint(w.Bytes), "-n", fmt.Sprint(count), "-F"}, settings)
					return server, slices.Concat(server, []string{loopback})
				})
				if w.Test == Latency {
					return reading(out, err, 5, 4) // t_avg and t_typical
				}
				f, err := reading(out, err, 4) // millions of messages in a second
				return figure{meanMicros: 1 / f.meanMicros}, err
			}})
		}
		return entries, nil
	},
}
