//go:build long

package main

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTensorOver2GiB(t *testing.T) {
	// Filling fresh pages takes most of the time, so the store is tried on one provider.
	onEachProvider(t, func(j *job, provider string) { tensorOver2GiB(j, provider, provider == "shm") })
}

// marked writes in.npy, and returns a check that a file holds a multiple of it.
func (j *job) marked(size int64) (check func(name string, factor uint32)) {
	const chunk = 1 << 20
	// A mark on both sides of each range's edge shows a range that is lost or misplaced.
	var marks []int64
	for offset := int64(0); offset < size; offset += chunk {
		marks = append(marks, offset, min(offset+chunk, size)-4)
	}
	j.sparse("in.npy", size, marks...)
	return func(name string, factor uint32) {
		r := j.open(name)
		require.Equal(j.t, []int64{size / 4}, r.Entries()[0].Shape)
		got, want := make([]byte, chunk), make([]byte, chunk)
		for i := 0; i < len(marks); i += 2 {
			first, last := marks[i], marks[i+1]
			binary.LittleEndian.PutUint32(want, factor*uint32(first/4+1))
			binary.LittleEndian.PutUint32(want[last-first:], factor*uint32(last/4+1))
			n := last - first + 4
			require.NoError(j.t, r.ReadAt(0, got[:n], first))
			require.True(j.t, bytes.Equal(want[:n], got[:n]), "%s differs in the range at %d", name, first)
		}
		require.NoError(j.t, os.Truncate(j.path(name), 0)) // It is still open, so removing it would free nothing.
	}
}

func tensorOver2GiB(j *job, provider string, store bool) {
	const size = 2<<30 + 4<<10
	check := j.marked(size)
	streams := func(p *process) {
		assert.Contains(j.t, p.succeeds(), fmt.Sprintf(`"bytes":%d,"providers":[%q]`, int64(size), provider))
		// The figure includes what the test binary held when it started the process.
		assert.Less(j.t, p.cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss<<10, int64(size/4), "resident memory")
	}

	j.up(2, 2)
	for _, p := range j.workers("--pool-limit 8m in.npy -o sum.npy", "--pool-limit 16m in.npy -o /dev/null") {
		streams(p)
	}
	check("sum.npy", 2)

	if store {
		streams(j.start("push --json --pool-limit 8m in.npy"))
		streams(j.start("pull --json --pool-limit 8m -o stored.npy"))
		check("stored.npy", 1)
	}
	j.down()
}
