package tensorfile

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
)

const (
	indexName, shard1, shard2 = "model.safetensors.index.json", "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"

	goodIndex = `{"metadata": {"total_size": 3},
	"weight_map": {"a": "` + shard1 + `", "b": "` + shard2 + `", "é": "./` + shard1 + `"}}` + "\n"
)

// shardOf makes a file in which each key is one byte: the key's last.
func shardOf(metadata string, keys ...string) string {
	header, data := `{"__metadata__":`+metadata, ""
	for i, key := range keys {
		header += fmt.Sprintf(`,%q:{"dtype":"U8","shape":[],"data_offsets":[%d,%d]}`, key, i, i+1)
		data += key[len(key)-1:]
	}
	return string(safetensorsFile(header+"}", data))
}

// model makes a good model's folder the working one. Then it writes files by pairs of name and content, and removes those with none.
func model(t *testing.T, changes ...string) {
	t.Chdir(t.TempDir())
	files := append([]string{
		indexName, goodIndex, shard1, shardOf(`{"format":"pt","part":"1"}`, "a", "é"), shard2, shardOf(`{"part":"2"}`, "b"),
		"config.json", "{}", "tokenizer.model", "\x00", "._" + shard1, "\x00",
	}, changes...)
	for i := 0; i < len(files); i += 2 {
		if files[i+1] == "" {
			require.NoError(t, os.Remove(files[i]))
		} else {
			require.NoError(t, os.WriteFile(files[i], []byte(files[i+1]), 0o600))
		}
	}
}

func assertWholeModel(t *testing.T, paths ...string) {
	r := open(t, paths...)
	require.Len(t, r.Entries(), 3)
	for _, i := range []int{0, 2, 1} {
		key := []string{"a", "é", "b"}[i]
		assert.Equal(t, key, r.Entries()[i].Key)
		assert.Equal(t, key[len(key)-1:], string(readEntry(t, r, i)))
	}
	assert.Equal(t, map[string]string{"format": "pt", "part": "2"}, r.Metadata())
	assert.Equal(t, Safetensors, r.Format())
}

func TestEveryWayToNameAModel(t *testing.T) {
	model(t)
	assertWholeModel(t, indexName)
	assertWholeModel(t, ".")
	assertWholeModel(t, "./")
	assertWholeModel(t, shard1, shard2)

	wide, err := binary.Append(nil, binary.LittleEndian, utf16.Encode([]rune("\ufeff"+goodIndex)))
	require.NoError(t, err)
	for _, index := range []string{"", "\ufeff" + goodIndex, "\r\n" + strings.ReplaceAll(goodIndex, "\n", "\r\n"), string(wide)} {
		model(t, indexName, index)
		assertWholeModel(t, ".")
	}
	model(t, "consolidated.safetensors", shardOf("null", "a", "b"))
	assertWholeModel(t, ".")
	model(t, shard2, "")
	assert.Len(t, open(t, shard1).Entries(), 2)
}

func TestAModelInACacheOfLinks(t *testing.T) {
	model(t)
	require.NoError(t, os.MkdirAll("snapshots/main", 0o700))
	for i, name := range []string{indexName, shard1, shard2} {
		require.NoError(t, os.Rename(name, fmt.Sprint("blob", i)))
		require.NoError(t, os.Symlink(fmt.Sprint("../../blob", i), "snapshots/main/"+name))
	}
	assertWholeModel(t, "snapshots/main")
	assertWholeModel(t, "snapshots/main/"+indexName)
}

// badIndexes are by what their errors say.
var badIndexes = map[string]string{
	`"../x.safetensors", which is outside its folder`: `{"weight_map": {"a": "../x.safetensors"}}`,
	`"b/../../x", which is outside its folder`:        `{"weight_map": {"a": "b/../../x"}}`,
	`"/x", which is outside its folder`:               `{"weight_map": {"a": "/x"}}`,
	`the key "a" twice`:                               `{"weight_map": {"a": "x", "a": "y"}}`,
	"no weight_map":                                   `{"weight_map": {}}`,
	"expected a string":                               `{"weight_map": {"a": null}}`,
	"the index is malformed":                          goodIndex[:70],
	"is not a .safetensors file":                      `{"weight_map": {"a": "` + indexName + `"}}`,
	`the key "é", which the index lacks`:              strings.Replace(goodIndex, "é", "e", 1),
	`the key "c" in the shard "` + shard2:             strings.Replace(goodIndex, `"b"`, `"c": "`+shard2+`", "b"`, 1),
}

func TestBadModels(t *testing.T) {
	refused := func(want string, paths ...string) {
		t.Helper()
		_, err := Open(paths...)
		assert.ErrorIs(t, err, core.ErrInvalid)
		assert.ErrorContains(t, err, want)
		assert.ErrorContains(t, err, "\n", "it gives a remedy")
	}
	for want, index := range badIndexes {
		model(t, indexName, index)
		refused(want, indexName)
	}
	for _, missing := range []string{shard1, shard2} {
		model(t, missing, "")
		refused(missing+" is missing", indexName)
		model(t, missing, "", indexName, "")
		refused(missing+" is missing", ".")
	}
	model(t, "x-1-of-3.safetensors", shardOf("null", "x"), "x-3-of-3.safetensors", shardOf("null", "y"))
	refused("x-2-of-3.safetensors is missing", "x-1-of-3.safetensors", "x-3-of-3.safetensors")

	model(t, shard2, shardOf("null", "b", "a"), "a.npy", string(byteArray(nil)), "b.npy", string(byteArray(nil)))
	refused(`the key "a", which the index puts in "`+shard1, ".")
	refused(`the key "a" is in both `+shard1+" and "+shard2, shard1, shard2)
	refused("they are one file", shard1, "./"+shard1)
	refused("numpy.savez", "a.npy", "b.npy")
	refused("no file")

	model(t, "other.safetensors.index.json", goodIndex)
	refused("several indexes", ".")
	model(t, "model.safetensors", shardOf("null", "a"))
	refused("left from an older model", ".")
}

func TestShardsCountedFromZero(t *testing.T) {
	model(t, "x-0-of-2.safetensors", shardOf("null", "x"), "x-1-of-2.safetensors", shardOf("null", "y"))
	assert.Len(t, open(t, "x-0-of-2.safetensors", "x-1-of-2.safetensors").Entries(), 2)
}

func TestAShardThatIsReplacedIsNotRead(t *testing.T) {
	model(t, "new", shardOf(`{"format":"pt","part":"1"}`, "x", "è"))
	r := open(t, ".")
	require.NoError(t, os.Rename("new", shard1))
	assert.ErrorContains(t, r.ReadAt(0, make([]byte, 1), 0), shard1+": the file has changed")
	assert.Equal(t, "b", string(readEntry(t, r, 2)))
}

func TestManyShardsTakeOneDescriptor(t *testing.T) {
	const count = 200
	dir := t.TempDir()
	for i := range count {
		require.NoError(t, os.WriteFile(filepath.Join(dir, fmt.Sprint(i, shardSuffix)), []byte(shardOf("null", fmt.Sprint(i))), 0o600))
	}
	before := len(names(t, "/proc/self/fd"))
	r := open(t, dir)
	require.Len(t, r.Entries(), count)
	for i, e := range r.Entries() {
		require.True(t, strings.HasSuffix(e.Key, string(readEntry(t, r, i))))
	}
	assert.LessOrEqual(t, len(names(t, "/proc/self/fd")), before+1)
}
