// Package plugin runs a provider as a program of its own, named pinion-provider-NAME.
//
//	func main() { plugin.Serve(myfabric.New()) }
//
// The process that loads it, the host, starts it when a peer first tries the provider.
// go-plugin shakes hands, and gRPC carries control in both directions. Tensors never
// cross that: the plugin maps the host's pool, and each link has rings in shared memory.
// The host's pool decides what is pinned, so one budget covers both processes.
//
// A plugin that crashes or hangs is killed. Its links fail with what it printed last,
// and their peers fail over to the next provider that both allow.
package plugin

import (
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"slices"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/plugin/internal/child"
	"github.com/pinion-ps/pinion/providers/plugin/internal/host"
	"github.com/pinion-ps/pinion/providers/plugin/internal/trust"
)

// Serve is the whole of a plugin's main. It ends the process.
func Serve(p core.Provider) { os.Exit(child.Serve(p)) }

// maxPlugins limits those of one folder.
const maxPlugins = 64

var fileName = regexp.MustCompile(`^pinion-provider-([a-z0-9_-]{1,32})$`)

// Load returns builtIn together with the plugins in dir, and starts none of them. A plugin
// takes the place of the provider of its name. The others come after shm, and before the rest.
//
// If checksumFile is not empty, it is what sha256sum printed for the plugins, and a plugin
// that it does not vouch for is never started. Nor is one that other users can change.
func Load(builtIn []core.Provider, dir, checksumFile string) ([]core.Provider, error) {
	var checksums *trust.Checksums
	dir, err := filepath.Abs(dir)
	if err == nil && checksumFile != "" {
		checksums, err = trust.ReadChecksums(checksumFile)
	}
	if err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, core.Errorf(errors.Join(core.ErrInvalid, err), "look for plugins: %w", err).
			Fix("give --plugin-dir a folder that holds programs named pinion-provider-NAME")
	}
	providers := slices.Clone(builtIn)
	place := func(name string) int {
		return slices.IndexFunc(providers, func(p core.Provider) bool { return p.Name() == name })
	}
	next := place("shm") + 1
	for _, entry := range entries {
		match := fileName.FindStringSubmatch(entry.Name())
		if match == nil || entry.IsDir() {
			continue
		}
		path := filepath.Join(dir, entry.Name())
		p := host.New(match[1], path, checksums)
		if i := place(p.Name()); i < 0 {
			providers, next = slices.Insert(providers, next, p), next+1
		} else if _, gpu := providers[i].(core.GPUProvider); gpu {
			return nil, core.Errorf(core.ErrInvalid, "%q has the name of the provider of GPU memory, which cannot be a plugin", path).Fix("rename it")
		} else {
			providers[i] = p
		}
	}
	if len(providers)-len(builtIn) > maxPlugins {
		return nil, core.Errorf(core.ErrLimit, "%q holds more than %d plugins", dir, maxPlugins).Fix("keep there only those that the job may use")
	}
	return providers, nil
}
