// Command kvserver runs the roles of a Pinion job, and moves tensor files to and from it.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime/debug"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/pinion-ps/pinion/apps/kvserver/internal/result"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/settings"
	"github.com/pinion-ps/pinion/providers/all"
)

const about = `kvserver runs a Pinion parameter server, and moves .npy and .safetensors files
to and from it over shared memory, RDMA or TCP.

Each flag is also a variable and a key of the --config file: --pin-budget is
PINION_PIN_BUDGET and pin-budget. Flag beats variable beats file.
In a SIZE, 8m and 8MiB are binary, 8MB is decimal, and a bare number is bytes.
The exit status is 0, 1 for a failure, or 2 for wrong usage.`

const example = `  kvserver serve --listen 127.0.0.1:7070 --workers 2 &
  kvserver pushpull --scheduler 127.0.0.1:7070 a.npy -o sum-a.npy &
  kvserver pushpull --scheduler 127.0.0.1:7070 b.npy -o sum-b.npy`

func main() { os.Exit(settings.Run("kvserver", execute)) }

// A program is what the commands share.
type program struct {
	common *settings.Settings
	parsed bool // the command line was understood

	// These are set before a command's body runs.
	config kv.Config
	out    result.Printer
}

func execute(ctx context.Context) error {
	root := &cobra.Command{Use: "kvserver", Long: about, Example: example, SilenceErrors: true, SilenceUsage: true}
	if info, ok := debug.ReadBuildInfo(); ok {
		root.Version = info.Main.Version
	}
	p := &program{common: settings.Add(root.PersistentFlags(), all.Providers())}
	cobra.EnableCommandSorting = false
	root.AddCommand(p.serve(), p.scheduler(), p.server(), p.pushPull(), p.push(), p.pull(), p.status())
	root.RunE = func(*cobra.Command, []string) error {
		return errors.New("name a command: serve, scheduler, server, pushpull, push, pull or status")
	}

	cmd, err := root.ExecuteContextC(ctx)
	if err != nil && !p.parsed {
		return usage(cmd, err)
	}
	return err
}

func usage(cmd *cobra.Command, err error) error {
	return settings.Usage(fmt.Errorf("%w\nsee \"%s --help\"", err, cmd.CommandPath()))
}

// run makes a command's body run once the settings are resolved. A required flag
// may come from a variable or the file, so cobra's own check would be too early.
func (p *program) run(body func(ctx context.Context, args []string) error, required ...string) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) (err error) {
		p.parsed = true
		var others []*pflag.FlagSet
		for _, other := range cmd.Root().Commands() {
			others = append(others, other.Flags())
		}
		if p.config, err = p.common.Resolve(cmd.Flags(), others...); err != nil {
			return err
		}
		for _, name := range required {
			if !cmd.Flags().Changed(name) {
				return usage(cmd, fmt.Errorf("%s needs --%s", cmd.Name(), name))
			}
		}
		p.out = result.Printer{Out: os.Stdout, JSON: p.common.JSON}
		return body(cmd.Context(), args)
	}
}
