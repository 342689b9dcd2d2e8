package main

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/tensorfile"
)

// described writes a safetensors file of one empty tensor, with enough metadata for every server to get some.
func (j *job) described(name string) map[string]string {
	metadata := map[string]string{}
	for i := range 20 {
		metadata[fmt.Sprint("name ", i)] = fmt.Sprint("value ", i)
	}
	w, err := tensorfile.Create(j.path(name), tensorfile.Safetensors, []tensorfile.Entry{{Key: "a", DType: dtype.Int32, Shape: []int64{0}}}, metadata)
	require.NoError(j.t, err)
	require.NoError(j.t, w.Commit())
	return metadata
}

func TestMetadataOutlivesAServer(t *testing.T) {
	t.Parallel()
	j := local.newJob(t, "PINION_DATA=data").up(1, 1)
	want := j.described("in.safetensors")
	j.start("push in.safetensors").succeeds()
	for _, stop := range []func(){j.kill, j.down} { // The first leaves it in the log, and the second in a checkpoint.
		stop()
		j.up(1, 1).start("pull -o out.safetensors").succeeds()
		assert.Equal(t, want, j.open("out.safetensors").Metadata())
	}
}

func TestLostMetadataDoesNotStopAPull(t *testing.T) {
	t.Parallel()
	j := local.newJob(t).up(1, 2)
	want := j.described("in.safetensors")
	j.write("bare.safetensors", ramp("a", 0, 1))
	j.start("push in.safetensors").succeeds()
	require.NoError(t, j.services[2].cmd.Process.Kill())
	j.services[2].wait()
	j.start("server --rank 1").addr()

	j.start("push --set bare.safetensors").succeeds()
	p := j.start("pull -o out.safetensors")
	p.succeeds()
	p.logs("metadata was lost")
	assert.Subset(t, want, j.open("out.safetensors").Metadata())

	j.start("push --set in.safetensors").succeeds()
	j.start("pull -o out.safetensors").succeeds()
	assert.Equal(t, want, j.open("out.safetensors").Metadata())
}

func TestPullNamesTheTablesThatItLeavesOut(t *testing.T) {
	t.Parallel()
	j := local.newJob(t, "PINION_TOKEN="+testToken).up(1, 1)
	require.NoError(t, j.visit().PushRows(t.Context(), kv.Table{Key: "items", Width: 1}, kv.Set, []uint64{7}, []float32{1}))
	assert.Contains(t, j.start("pull -o out.npz").succeeds(), `tables are left out: "items"`)
	assert.Contains(t, j.start("pull --json -o out.npz").succeeds(), `"tables_left_out":["items"]`)
	j.start("pull -o out.npy").fails("there is none", `left out: "items"`)
	j.start("pull --key items -o out.npy").fails(`"items" is a table`, "pull_rows")
}
