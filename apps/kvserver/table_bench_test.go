package main

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/providers/all"
)

const rowWidth, rowBatch = 64, 4096

var benchTable = kv.Table{Key: "rows", Width: rowWidth, Init: kv.Uniform, Scale: 1}

func rowID(i int) uint64 { return uint64(i) * 0x9E3779B97F4A7C15 }

func (j *job) visitOver(provider string) *kv.Client {
	providers := slices.DeleteFunc(all.Providers(), func(p core.Provider) bool { return p.Name() != provider })
	c, err := kv.Visit(j.t.Context(), kv.Config{Scheduler: j.addr, Token: "test", Providers: providers})
	require.NoError(j.t, err)
	j.t.Cleanup(func() { _ = c.Close() })
	return c
}

// memory is what a process has resident, with what its pool has in the memfd.
func memory(t testing.TB, pid int) float64 {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	require.NoError(t, err)
	kib, _ := strconv.ParseFloat(string(regexp.MustCompile(`VmRSS:\s*(\d+)`).FindSubmatch(text)[1]), 64)
	return kib * 1024
}

// A redis is the least client that there can be, on a Unix socket, so that Redis is timed at its best.
type redis struct {
	*bufio.ReadWriter
	pid int
}

func startRedis(j *job) redis {
	cmd := exec.CommandContext(j.t.Context(), "redis-server", "--port", "0", "--unixsocket", j.path("redis"), "--save", "", "--dir", j.dir)
	require.NoError(j.t, cmd.Start(), "run \"make compare-tables\"")
	j.t.Cleanup(func() { _ = cmd.Wait() })
	var conn net.Conn
	j.until("Redis", func() bool { conn, _ = net.Dial("unix", j.path("redis")); return conn != nil })
	return redis{bufio.NewReadWriter(bufio.NewReaderSize(conn, 1<<20), bufio.NewWriterSize(conn, 1<<20)), cmd.Process.Pid}
}

// send gives MGET, or with rows MSET, and reads the first line of the answer.
func (r redis) send(command string, ids []uint64, rows []byte) error {
	b := fmt.Appendf(r.AvailableBuffer(), "*%d\r\n$4\r\n%s\r\n", 1+len(ids)+len(rows)/(4*rowWidth), command)
	for i, id := range ids {
		if b = append(binary.LittleEndian.AppendUint64(append(b, "$8\r\n"...), id), "\r\n"...); rows != nil {
			b = append(append(append(b, "$256\r\n"...), rows[4*rowWidth*i:][:4*rowWidth]...), "\r\n"...)
		}
	}
	_, _ = r.Write(b) // Flush reports it.
	err := r.Flush()
	if err == nil {
		_, err = r.ReadSlice('\n')
	}
	return err
}

func (r redis) get(ids []uint64, rows []byte) error {
	err := r.send("MGET", ids, nil)
	for row := range slices.Chunk(rows, 4*rowWidth) {
		if err == nil {
			_, _ = r.Discard(len("$256\r\n"))
			_, err = io.ReadFull(r, row)
			_, _ = r.Discard(len("\r\n"))
		}
	}
	return err
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

// BenchmarkTableBesideRedis needs 8 GiB of memory. Each way pulls other random rows, in turns.
func BenchmarkTableBesideRedis(b *testing.B) {
	const rows, turns, batches = 10_000_000, 15, 100
	j := local.newJob(b, "PINION_TOKEN=test").up(1, 1)
	peer, shm, tcp := startRedis(j), j.visitOver("shm"), j.visitOver("tcp")
	pooled, err := shm.Alloc("", dtype.Float32, rowBatch, rowWidth)
	require.NoError(b, err)
	ordinary, ids := kv.Wrap("", make([]float32, rowBatch*rowWidth)), make([]uint64, rowBatch)
	limited := benchTable
	limited.MaxRows, limited.ExpireAfter = rows, time.Hour
	pull := func(c *kv.Client, into kv.Tensor) error {
		return c.PullRows(b.Context(), benchTable, ids, kv.Values[float32](into))
	}
	for first := 0; first < rows; first += rowBatch {
		for i := range ids {
			ids[i] = rowID(min(first+i, rows-1))
		}
		require.NoError(b, pull(shm, pooled))
		require.NoError(b, shm.PushRows(b.Context(), limited, kv.Set, ids, kv.Values[float32](pooled)))
		require.NoError(b, peer.send("MSET", ids, pooled.Data))
	}
	const data = rows * rowWidth * 4
	b.Logf("resident beyond the rows' %d MB: Pinion %.1f%%, Redis %.1f%%", data/1_000_000, 100*(memory(b, j.services[0].cmd.Process.Pid)/data-1), 100*(memory(b, peer.pid)/data-1))

	ways := []struct {
		name  string
		table kv.Table
		run   func() error
	}{
		{"Redis MGET", benchTable, func() error { return peer.get(ids, ordinary.Data) }},
		{"shm, pool", benchTable, func() error { return pull(shm, pooled) }},
		{"shm, ordinary", benchTable, func() error { return pull(shm, ordinary) }},
		{"shm, cap, expiry", limited, func() error { return pull(shm, ordinary) }},
		{"tcp, ordinary", benchTable, func() error { return pull(tcp, ordinary) }},
		{"tcp, cap, expiry", limited, func() error { return pull(tcp, ordinary) }},
	}
	random, times, ratios := rand.New(rand.NewPCG(1, 2)), make([][]float64, len(ways)), make([][]float64, len(ways))
	for turn := range turns {
		for w, way := range ways {
			require.NoError(b, shm.DeleteRows(b.Context(), way.table, nil))
			var each []float64
			for range batches {
				for i := range ids {
					ids[i] = rowID(random.IntN(rows))
				}
				start := time.Now()
				require.NoError(b, way.run())
				each = append(each, float64(time.Since(start).Microseconds()))
			}
			if w != 1 {
				require.NoError(b, pull(shm, pooled))
				require.True(b, slices.Equal(pooled.Data, ordinary.Data), way.name)
			}
			times[w] = append(times[w], median(each))
			ratios[w] = append(ratios[w], times[0][turn]/times[w][turn])
		}
	}
	for w, way := range ways {
		b.Logf("%-16s %6.0f µs, %.1f times as fast as Redis (%.1f to %.1f)", way.name, median(times[w]), median(ratios[w]), slices.Min(ratios[w]), slices.Max(ratios[w]))
	}
}

// BenchmarkStream steps 100 million ids, each once, in a table that keeps a million.
func BenchmarkStream(b *testing.B) {
	const all, reports = 100_000_000, 10
	j, table := local.newJob(b, "PINION_TOKEN=test").up(1, 1), kv.Table{Key: "rows", Width: rowWidth, MaxRows: 1_000_000}
	c, ids, gradients := j.visitOver("shm"), make([]uint64, rowBatch), make([]float32, rowBatch*rowWidth)
	var lines []string
	for report, next := 1, 0; report <= reports; report++ {
		var each []float64
		for next < report*all/reports {
			for i := range ids {
				ids[i], next = rowID(next), next+1
			}
			start := time.Now()
			require.NoError(b, c.StepRows(b.Context(), table, kv.RowWiseAdagrad(0.1), ids, gradients))
			each = append(each, float64(time.Since(start).Microseconds()))
		}
		lines = append(lines, fmt.Sprintf("%d million ids: %.0f MiB resident, %.0f µs a step", next/1_000_000, memory(b, j.services[0].cmd.Process.Pid)/(1<<20), median(each)))
	}
	fmt.Println(strings.Join(lines, "\n"))
}

// BenchmarkGrowth gives the cost of each key or row, which should not grow with their number.
func BenchmarkGrowth(b *testing.B) {
	for _, c := range []struct{ keys, rows int }{{keys: 100_000}, {keys: 1_000_000}, {rows: 1_000_000}, {rows: 10_000_000}} {
		b.Run(fmt.Sprintf("%d keys, %d rows", c.keys, c.rows), func(b *testing.B) {
			j := local.newJob(b, "PINION_TOKEN=test", "PINION_DATA=data").up(1, 1)
			client, server, count := j.visitOver("shm"), j.services[0], float64(c.keys+c.rows)
			timed := func(unit string, f func()) {
				start := time.Now()
				f()
				b.ReportMetric(float64(time.Since(start))/count, unit)
			}
			before, values := memory(b, server.cmd.Process.Pid), make([]float32, 1000*rowWidth)
			timed("ns/fill", func() {
				for first := 0; first < c.keys+c.rows; first += 1000 {
					var tensors []kv.Tensor
					var ids []uint64
					for i := first; i < first+1000; i++ {
						if ids = append(ids, rowID(i)); c.keys > 0 {
							tensors = append(tensors, kv.Wrap(fmt.Sprint("layer.", i), values[:rowWidth]))
						}
					}
					if c.keys > 0 {
						require.NoError(b, client.Push(b.Context(), kv.Set, tensors...))
					} else {
						require.NoError(b, client.PushRows(b.Context(), benchTable, kv.Set, ids, values))
					}
				}
			})
			b.ReportMetric((memory(b, server.cmd.Process.Pid)-before)/count, "B/each")
			timed("ns/save", j.down)
			timed("ns/load", func() { j.up(1, 1) })
			b.ReportMetric(0, "ns/op")
		})
	}
}
