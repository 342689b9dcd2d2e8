package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func (p *process) report() (r report) {
	p.job.t.Helper()
	require.NoError(p.job.t, json.Unmarshal([]byte(p.succeeds()), &r))
	return r
}

func (j *job) awaitReaders(count int) {
	j.until("the readers", func() bool {
		names := j.status().Names
		return len(names) == 1 && len(names[0].Readers) == count
	})
}

// stepped changes one 16-bit value in 50 for each step.
func stepped(key string, length, step int) tensor {
	t := ramp(key, length, 1)
	for at := 0; at < len(t.data); at += 100 {
		t.data[at] += byte(step)
	}
	return t
}

func TestVersionsFromTheCommandLine(t *testing.T) {
	inParallel(t, localProviders, func(t *testing.T, provider string) {
		const length = 1<<20 + 3
		j := local.newJob(t, "PINION_PROVIDER="+provider).up(1, 2)
		j.start("fetch --name m -o out.safetensors").fails(`unknown name "m"`)
		j.start("fetch --name m --after 0 --timeout 50ms -o out.safetensors").fails("--timeout of 50ms")
		for step := 1; step <= 3; step++ {
			want := []tensor{stepped("a", length, step), ramp("empty", 0, 1), stepped("z", 100, step)}
			j.write("in.safetensors", want...)
			base := "--base out.safetensors"
			if step == 1 {
				base = ""
			}
			reader := j.start("fetch --json --name m --after %d %s -o out.safetensors", step-1, base)
			published := j.start("publish --json --name m --metadata step=%d in.safetensors", step).report()
			assert.Equal(t, []int64{int64(step), 4*length + 400, 4*length + 400}, []int64{int64(published.Version), published.Bytes, published.Moved})
			fetched := reader.report()
			j.holds("out.safetensors", want...)
			assert.Equal(t, step, fetched.Version)
			assert.Contains(t, reader.stdout.String(), fmt.Sprintf(`"metadata":{"step":"%d"}`, step))
			assert.Equal(t, provider == "tcp" && step > 1, fetched.Moved < fetched.Bytes/20)
		}
		j.write("other.safetensors", ramp("a", length, 7))
		j.start("fetch --name m --version 2 --base other.safetensors -o out.npz").succeeds()
		j.holds("out.npz", stepped("a", length, 2), ramp("empty", 0, 1), stepped("z", 100, 2))
		j.start("fetch --name m --version 1 -o out.npz").fails("has gone: those that remain are 3, 2")
		assert.Regexp(t, `"m" +2 +4.0 MiB.*\n"m" +3 `, j.start("list").succeeds())

		reader := j.start("fetch --name m --after 3 -o out.npz")
		j.awaitReaders(1)
		reader.signal(syscall.SIGSTOP)
		j.start("publish --name m in.safetensors").succeeds()
		assert.Regexp(t, `"m" +4 +2 +8.0 MiB +1\n\nREADER.*\n".*:`+strconv.Itoa(reader.cmd.Process.Pid)+`" +"m" +3 +1 `, j.start("status").succeeds())
		j.start("delete --name m").succeeds()
		j.start("delete --name m").fails(`unknown name "m"`)
		j.start("publish --name m in.safetensors").succeeds()
		j.start("delete --key m").succeeds()
		assert.Zero(t, j.status().Bytes)
	})
}

func TestAModelsFolderComesBack(t *testing.T) {
	t.Parallel()
	j := local.newJob(t).up(1, 2)
	require.NoError(t, os.Mkdir(j.path("model"), 0o777))
	a, b := ramp("a", 1000, 1), ramp("b", 400_000, 2)
	j.write("model/model-00001-of-00002.safetensors", a)
	j.write("model/model-00002-of-00002.safetensors", b)
	extras := map[string]string{"config.json": `{"n": 1}`, "merges.txt": "", "tokenizer.model": strings.Repeat("\x00\xff", 1<<20)}
	for name, content := range extras {
		require.NoError(t, os.WriteFile(j.path("model/"+name), []byte(content), 0o666))
	}
	for name, content := range map[string]string{
		"model.safetensors.index.json": `{"weight_map": {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}}`,
		"optimizer.pt":                 "", ".hidden.json": "",
	} {
		require.NoError(t, os.WriteFile(j.path("model/"+name), []byte(content), 0o666))
	}
	j.start("publish --name m model").succeeds()
	j.start("fetch --name m -o one.safetensors").succeeds()
	j.holds("one.safetensors", a, b)
	j.start("fetch --name m -o out/").succeeds()
	j.holds("out/model.safetensors", a, b)
	files, err := os.ReadDir(j.path("out"))
	require.NoError(t, err)
	assert.Len(t, files, len(extras)+1)
	for name, content := range extras {
		got, err := os.ReadFile(j.path("out/" + name))
		require.NoError(t, err)
		assert.True(t, bytes.Equal([]byte(content), got), name)
	}
	j.start("fetch --name m -o model").fails("has the shards of a model")
}

// star has a server's host and 16 others on a bridge.
const star = `
	mount -t tmpfs none /run; ip link set lo up; ip link add name bridge0 type bridge; ip link set bridge0 up; ip addr add 10.0.0.254/24 dev bridge0
	for n in $(seq 17); do
		ip netns add host$n; ip link add name host$n type veth peer name eth0 netns host$n; ip link set dev host$n master bridge0 up
		ip -n host$n link set lo up; ip -n host$n link set eth0 up; ip -n host$n addr add 10.0.0.$n/24 dev eth0
	done
`

// carried gives the bytes that have left a host, and those that have come to it.
func carried(t testing.TB, host int) (sent, received int64) {
	text, err := os.ReadFile("/proc/net/dev")
	require.NoError(t, err)
	_, line, _ := strings.Cut(string(text), fmt.Sprintf("host%d:", host))
	_, err = fmt.Sscan(strings.Join(slices.Delete(strings.Fields(line), 1, 8), " "), &sent, &received)
	require.NoError(t, err)
	return sent, received
}

func TestAVersionLeavesTheServerOnceAndComesToAHostOnce(t *testing.T) {
	within(t, star, func(j *job) {
		const size, serverHost = 8 << 20, 17
		addr := j.on("host17", "").start("serve --listen 10.0.0.17:0").addr()
		j.meetAt(addr)
		for step, c := range []struct{ hosts, each int }{{2, 1}, {16, 1}, {2, 3}} {
			want := ramp("w", size/4, int32(step+1))
			j.write("in.safetensors", want)
			var readers []*process
			for i := range c.hosts * c.each {
				readers = append(readers, j.on(fmt.Sprint("host", 1+i%c.hosts), addr).start("fetch --name m --after %d -o %d.safetensors", step, i))
			}
			j.awaitReaders(len(readers))
			left, _ := carried(t, serverHost)
			_, came := carried(t, 1)
			j.on("host17", addr).start("publish --name m in.safetensors").succeeds()
			for i, p := range readers {
				p.succeeds()
				j.holds(fmt.Sprint(i, ".safetensors"), want)
			}
			sent, _ := carried(t, serverHost)
			_, received := carried(t, 1)
			t.Logf("%d hosts with %d readers each: the server sent %.3f copies, and a host received %.3f", c.hosts, c.each, float64(sent-left)/size, float64(received-came)/size)
			assert.InDelta(t, size, sent-left, size/5)
			assert.InDelta(t, size, received-came, size/5)
		}
	})
}
