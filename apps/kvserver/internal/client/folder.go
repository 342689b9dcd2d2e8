package client

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/tensorfile"
)

// A model's folder, as Hugging Face writes it, has its weights and some extras: its configuration and its tokenizer.
const (
	weightsFile = "model.safetensors"
	indexSuffix = ".index.json"

	// maxExtra limits one of those, which is held in memory.
	maxExtra = 256 << 20
)

// isExtra leaves out other copies of the weights, a trainer's state, and code.
func isExtra(name string) bool {
	return name == filepath.Base(name) && !strings.HasPrefix(name, ".") && !strings.HasSuffix(name, indexSuffix) &&
		slices.Contains([]string{".json", ".txt", ".model", ".spm", ".tiktoken", ".jinja"}, filepath.Ext(name))
}

// readExtras gives those of the paths that are folders.
func readExtras(paths []string) (entries []tensorfile.Entry, contents [][]byte, _ error) {
	for _, path := range paths {
		files, _ := os.ReadDir(path) // Its tensors have been read, so it fails only for a file.
		for _, file := range files {
			full := path + "/" + file.Name()
			info, err := os.Stat(full)
			if !isExtra(file.Name()) || err == nil && !info.Mode().IsRegular() {
				continue
			}
			if err == nil && info.Size() > maxExtra {
				return nil, nil, core.Errorf(core.ErrLimit, "%s has %s, and the limit for a file beside the weights is %s", full, size(info.Size()), size(maxExtra)).
					Fix("move it away, or name the weights in place of their folder")
			}
			content, err := os.ReadFile(full)
			if err != nil {
				return nil, nil, err
			}
			length := int64(len(content))
			entries, contents = append(entries, tensorfile.Entry{Key: kv.FilePrefix + file.Name(), DType: dtype.Uint8, Shape: []int64{length}, Size: length}), append(contents, content)
		}
	}
	return entries, contents, nil
}

// modelFolder makes the folder that an output's path names, and returns it with a slash. For any other path it returns nothing.
func modelFolder(path string) (string, error) {
	if info, err := os.Stat(path); !strings.HasSuffix(path, "/") && (err != nil || !info.IsDir()) {
		return "", nil
	}
	folder := strings.TrimSuffix(path, "/") + "/"
	if _, err := os.Lstat(folder + weightsFile + indexSuffix); err == nil {
		return "", core.Errorf(core.ErrInvalid, "%s has the shards of a model, which a loader might take in place of this version", folder).Fix("write to another folder")
	}
	return folder, os.MkdirAll(folder, 0o777)
}
