package main

import (
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/mod/modfile"
)

// A module is one that go.work uses.
type module struct {
	dir      string            // from the top of the repository, and the prefix of its tags
	path     string            // its import path
	requires map[string]string // the versions in its go.mod, by path
}

func (m module) needs(other module) bool { return m.requires[other.path] != "" }

func (m module) repository() string { return strings.TrimSuffix(m.path, "/"+m.dir) }

func parse[File any](name string, parser func(string, []byte, modfile.VersionFixer) (File, error)) (file File, err error) {
	text, err := os.ReadFile(name)
	if err != nil {
		return file, err
	}
	return parser(name, text, nil)
}

// readWorkspace gives the modules in layers. A module requires siblings only from the layers before its own.
func readWorkspace(root string) ([][]module, error) {
	work, err := parse(filepath.Join(root, "go.work"), modfile.ParseWork)
	if err != nil {
		return nil, err
	}
	if len(work.Use) == 0 {
		return nil, errors.New("go.work uses no module\nadd one with \"go work use\"")
	}
	var modules []module
	for _, use := range work.Use {
		m, err := readModule(root, path.Clean(use.Path))
		if err != nil {
			return nil, err
		}
		modules = append(modules, m)
	}
	return inLayers(modules)
}

func readModule(root, dir string) (module, error) {
	file, err := parse(filepath.Join(root, dir, "go.mod"), modfile.Parse)
	if err != nil {
		return module{}, err
	}
	if file.Module == nil || !strings.HasSuffix(file.Module.Mod.Path, "/"+dir) {
		return module{}, fmt.Errorf("the module path in %s/go.mod does not end in /%s, so Go would not find its tags\nrename the module or its folder", dir, dir)
	}
	if len(file.Replace) > 0 {
		return module{}, fmt.Errorf("%s/go.mod replaces %s, which \"go install\" refuses and users' builds ignore\nmove the line to go.work", dir, file.Replace[0].Old.Path)
	}
	m := module{dir: dir, path: file.Module.Mod.Path, requires: map[string]string{}}
	for _, r := range file.Require {
		m.requires[r.Mod.Path] = r.Mod.Version
	}
	return m, nil
}

func inLayers(modules []module) (layers [][]module, err error) {
	for len(modules) > 0 {
		var ready, waiting []module
		for _, m := range modules {
			if slices.ContainsFunc(modules, m.needs) {
				waiting = append(waiting, m)
			} else {
				ready = append(ready, m)
			}
		}
		if len(ready) == 0 {
			return nil, fmt.Errorf("the requirements of %s hold a cycle, so none can be tagged first\nremove the import that points up, and run tools/tidy", folders(waiting))
		}
		layers, modules = append(layers, ready), waiting
	}
	return layers, nil
}

func folders(modules []module) string {
	var dirs []string
	for _, m := range modules {
		dirs = append(dirs, m.dir)
	}
	return strings.Join(dirs, ", ")
}
