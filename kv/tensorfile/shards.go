package tensorfile

import (
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/textfile"
)

// A sharded model is several safetensors files, and an index: a JSON object whose
// weight_map gives the name of each key's file, counted from the index's folder.
const (
	shardSuffix = ".safetensors"
	indexSuffix = ".index.json"
	maxIndex    = maxSafetensorsHeader

	fetchAgain = "download or save the model again, into an empty folder"
)

// find reads the header of every tensor file that paths stand for. There is at least one.
func (r *Reader) find(paths []string) (sources []*source, _ error) {
	var files []string
	for _, path := range paths {
		within, err := filesOf(path)
		if err != nil {
			return nil, named("read", path, err)
		}
		files = append(files, within...)
	}
	for _, path := range files {
		s, err := r.load(path)
		if err != nil {
			return nil, err
		}
		found := []*source{s}
		if s.format == shardIndex {
			if found, err = r.loadShards(s); err != nil {
				return nil, named("read", path, err)
			}
		}
		sources = append(sources, found...)
	}
	if len(files) == 1 && files[0] == paths[0] {
		return sources, nil // A shard that is named alone is meant to be alone.
	}
	return sources, checkNumbers(files)
}

// filesOf gives the files that a folder stands for, and any other path as it is.
func filesOf(path string) ([]string, error) {
	if info, err := os.Stat(path); err != nil || !info.IsDir() {
		return []string{path}, nil
	}
	all, err := os.ReadDir(path)
	if err != nil {
		return nil, bare(err)
	}
	var indexes, shards []string
	for _, file := range all {
		switch name := strings.TrimSuffix(path, "/") + "/" + file.Name(); {
		case strings.HasPrefix(file.Name(), "."): // such as the "._" files of macOS
		case strings.HasSuffix(name, shardSuffix+indexSuffix):
			indexes = append(indexes, name)
		case strings.HasSuffix(name, shardSuffix):
			shards = append(shards, name)
		}
	}
	switch {
	case len(indexes) > 1:
		return nil, invalid("the folder has several indexes: %s", strings.Join(indexes, ", ")).Fix("name the one that you want")
	case len(indexes) == 1:
		if whole := strings.TrimSuffix(indexes[0], indexSuffix); len(shards) > 1 && slices.Contains(shards, whole) {
			return nil, invalid("the folder has both %s and its index, and either may be left from an older model", whole).Fix("name the one that you want")
		}
		return indexes, nil
	case len(shards) == 0:
		return nil, invalid("it is a directory with no .safetensors file").
			Fix("name the files, or the folder that has them; in Hugging Face's cache, that is snapshots/REVISION")
	}
	return shards, nil
}

// numbered matches the names that Hugging Face gives to shards, such as model-00001-of-00003.safetensors.
var numbered = regexp.MustCompile(`^(.*-)(\d{1,9})(-of-(\d{1,9})(?:\.\w+)?\.safetensors)$`)

// checkNumbers finds a shard that a folder or a shell's pattern has missed because it does not exist.
func checkNumbers(files []string) error {
	known := map[string]bool{}
	for _, path := range files {
		known[filepath.Base(path)] = true
	}
	for _, path := range files {
		parts := numbered.FindStringSubmatch(filepath.Base(path))
		if parts == nil {
			continue
		}
		name := func(n int) string { return fmt.Sprintf("%s%0*d%s", parts[1], len(parts[2]), n, parts[3]) }
		exists := func(n int) bool { return known[name(n)] || !absent(folder(path)+name(n)) }
		number, _ := strconv.Atoi(parts[2]) // The pattern has matched.
		count, _ := strconv.Atoi(parts[4])
		// Each shard looks for its neighbours. Some programs count from 0, and then there is no shard with the count's number.
		for _, n := range []int{number - 1, number + 1} {
			if n >= 1 && n <= count && !exists(n) && (n < count || !exists(0)) {
				return invalid("the shard %s is missing", folder(path)+name(n)).Fix("%s, or take the other shards one at a time", fetchAgain)
			}
		}
	}
	return nil
}

// loadShards reads the headers of an index's shards, which must have just the keys that it gives them.
func (r *Reader) loadShards(index *source) (shards []*source, _ error) {
	counts := map[string]int{}
	for _, name := range index.shards {
		counts[name]++
	}
	for _, name := range slices.Sorted(maps.Keys(counts)) {
		path := folder(index.path) + name
		if absent(path) {
			return nil, invalid("its shard %s is missing", path).Fix(fetchAgain)
		}
		s, err := r.load(path)
		if err != nil {
			return nil, err
		}
		if s.format != Safetensors {
			return nil, invalid("its shard %s is not a .safetensors file", path).Fix(fetchAgain)
		}
		if err = checkShard(index.shards, name, counts[name], s.entries); err != nil {
			return nil, err
		}
		shards = append(shards, s)
	}
	return shards, nil
}

// checkShard compares a shard's entries with the index, which gives it count keys.
func checkShard(index map[string]string, name string, count int, entries []Entry) error {
	const remedy = fetchAgain + ", or name the shards in place of the index"
	held := map[string]bool{}
	for _, e := range entries {
		switch listed, ok := index[e.Key]; {
		case !ok:
			return invalid("the shard %s has the key %s, which the index lacks", quote(name), quote(e.Key)).Fix(remedy)
		case listed != name:
			return invalid("the shard %s has the key %s, which the index puts in %s", quote(name), quote(e.Key), quote(listed)).Fix(remedy)
		}
		held[e.Key] = true
	}
	if len(held) == count {
		return nil
	}
	keys := slices.Sorted(maps.Keys(index))
	lacking := slices.IndexFunc(keys, func(key string) bool { return index[key] == name && !held[key] })
	return invalid("the index puts the key %s in the shard %s, which lacks it", quote(keys[lacking]), quote(name)).Fix(remedy)
}

// readIndex gives a layout that has only shards.
func readIndex(file io.ReaderAt, _ []byte, size int64) (*layout, error) {
	if size > maxIndex {
		return nil, core.Errorf(core.ErrLimit, "it starts as JSON and takes %s, and the limit for an index is %s", amount(size), humanize.Bytes(maxIndex)).
			Fix("name the shards in place of the index")
	}
	text, err := io.ReadAll(textfile.NewReader(io.NewSectionReader(file, 0, size)))
	if err != nil {
		return nil, bare(err)
	}
	s, shards := jsonScanner{scanner{text: text, what: "index"}}, map[string]string{}
	s.object(func(field string) {
		if field != "weight_map" {
			s.skip()
			return
		}
		s.object(func(key string) {
			name := s.str()
			if _, twice := shards[key]; twice {
				s.fail(invalid("the index has the key %s twice", quote(key)).Fix(fetchAgain))
			}
			// Only the name is judged: in Hugging Face's cache, every file is a link to another folder.
			if !filepath.IsLocal(name) {
				s.fail(invalid("the index puts the key %s in %s, which is outside its folder", quote(key), quote(name)).
					Fix("keep the shards beside the index, or name them in its place"))
			}
			shards[key] = filepath.Clean(name)
		})
	})
	if len(shards) == 0 {
		s.fail(invalid("it is JSON, but no index of shards: it has no weight_map with keys").Fix("name the model's folder, or its model.safetensors.index.json"))
	}
	return &layout{shards: shards}, s.finish()
}
