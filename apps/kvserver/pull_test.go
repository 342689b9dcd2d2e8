package main

import (
	"fmt"
	"slices"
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
	j.start("pull --key items -o out.npy").fails(`"items" is a table`, ".safetensors")
}

func TestATableGoesToAFileAndComesBack(t *testing.T) {
	t.Parallel()
	const count = 70_000
	j, addr := local.newJob(t, "PINION_TOKEN="+testToken).up(1, 2), vacantAddr(t)
	table := kv.Table{Key: "it\"ems", Width: 5, Init: kv.Normal, Scale: 1, Seed: 1 << 63, DType: dtype.BFloat16, MaxRows: 1 << 20, AdmitAfter: 2}
	ids, values := make([]uint64, count), make([]float32, 5*count)
	for i := range values {
		ids[i/5], values[i] = -uint64(i/5), float32(i%251)
	}
	require.NoError(t, j.visit().PushRows(t.Context(), table, kv.Set, ids, values))
	assert.Contains(t, j.start(`pull --key it"ems -o t.safetensors`).succeeds(), "a table of 70000 rows")
	assert.Contains(t, j.start(`pull --json --key it"ems -o t.npz`).succeeds(), `"rows":70000,"cursor":"`)
	assert.Regexp(t, `TABLE +ROWS.*\n"it\\"ems" +70000 +\S+ MiB +0 +70000 +0 +0`, j.start("status").succeeds())
	j.down()

	j.services = []*process{j.start("serve --listen %s:0 --metrics %s", j.host, addr)}
	j.meetAt(j.services[0].addr())
	j.start("push t.safetensors").succeeds()
	j.start("push --key plain t.npz").succeeds()
	j.start("push --key plain t.npz").succeeds()
	j.write("bad.safetensors", ramp("ids", 3, 1), ramp("values", 3, 1))
	j.start("push --key plain bad.safetensors").fails("3 ids needs as many rows")
	c, got := j.visit(), make([]float32, len(values))
	require.NoError(t, c.PullRows(t.Context(), table, ids, got))
	assert.True(t, slices.Equal(values, got))
	require.NoError(t, c.PullRows(t.Context(), kv.Table{Key: "plain", Width: 5}, []uint64{ids[1], 1}, got[:10]))
	assert.Equal(t, []float32{10, 12, 14, 16, 18, 0, 0, 0, 0, 0}, got[:10])
	tables, err := c.Tables(t.Context())
	require.NoError(t, err)
	assert.Equal(t, table, tables[0].Table)
	metrics := scrape(t, addr)
	for name, want := range map[string]float64{"rows": count, "misses_total": 1, "admissions_total": count} {
		assert.Equal(t, want, metrics["pinion_table_"+name+`{rank="0",role="server",table="plain"}`], name)
	}
}
