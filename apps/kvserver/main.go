// Command kvserver runs the roles of a Pinion job, and moves tensor files to and from it.
package main

import (
	"os"

	"github.com/spf13/cobra"

	"github.com/pinion-ps/pinion/apps/kvserver/internal/result"
	"github.com/pinion-ps/pinion/kv/settings"
	"github.com/pinion-ps/pinion/providers/all"
	"github.com/pinion-ps/pinion/providers/plugin"
)

const about = `kvserver runs a Pinion parameter server, and moves .npy, .npz and .safetensors files
to and from it over shared memory, RDMA or TCP.`

const example = `  kvserver serve --listen 127.0.0.1:7070 --workers 2 &
  kvserver pushpull --scheduler 127.0.0.1:7070 a.npy -o sum-a.npy &
  kvserver pushpull --scheduler 127.0.0.1:7070 b.npy -o sum-b.npy`

type program struct{ *settings.Program }

func main() {
	p := program{settings.NewProgram(&cobra.Command{Use: "kvserver", Long: about, Example: example}, settings.Providers{BuiltIn: all.Providers(), Plugins: plugin.Load})}
	p.Effects = p.effects()
	os.Exit(p.Main(p.serve(), p.scheduler(), p.server(), p.pushPull(), p.push(), p.pull(), p.publish(), p.fetch(), p.list(), p.delete(), p.status(), p.checkpoint(), p.doctor(), p.plan(), p.version()))
}

func (p program) out() result.Printer { return result.Printer{Out: os.Stdout, JSON: p.JSON} }
