package settings

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/pinion-ps/pinion/kv"
)

const rules = `

Each flag is also a variable and a key of the --config file: --pin-budget is
PINION_PIN_BUDGET and pin-budget. Flag beats variable beats file.
In a SIZE, 8m and 8MiB are binary, 8MB is decimal, and a bare number is bytes.
The exit status is 0, 1 for a failure, or 2 for wrong usage.`

// A Program is a set of commands that take the common flags.
type Program struct {
	// Config and JSON are what the common flags say. They are set before an action's body runs.
	Config kv.Config
	JSON   bool

	// Implied says that Config.Scheduler is where the launcher implies one, and that nobody named it.
	Implied bool

	// Effects may be set before Main.
	Effects Effects

	root   *cobra.Command
	common *common
	parsed bool // the command line was understood
}

// NewProgram adds the common flags to root.
func NewProgram(root *cobra.Command, providers Providers) *Program {
	root.Long += rules
	root.SilenceErrors, root.SilenceUsage = true, true
	p, help := &Program{root: root, common: addFlags(root.PersistentFlags(), providers)}, root.HelpFunc()
	root.SetHelpFunc(func(cmd *cobra.Command, args []string) {
		p.Effects.hide(cmd)
		help(cmd, args)
	})
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		p.Effects.hide(cmd)
		if unknown, ok := errors.AsType[*pflag.NotExistError](err); ok && unknown.GetSpecifiedShortnames() == "" {
			if hint := suggest(unknown.GetSpecifiedName(), "", cmd.Flags()); hint != "" {
				return fmt.Errorf("%w: %s", err, hint)
			}
		}
		return err
	})
	if info, ok := debug.ReadBuildInfo(); ok {
		root.Version = info.Main.Version
	}
	return p
}

// Main runs the command that the arguments name, and returns the exit status.
func (p *Program) Main(commands ...*cobra.Command) int {
	cobra.EnableCommandSorting = false
	p.root.AddCommand(commands...)
	var names []string
	for _, cmd := range commands {
		if !cmd.Hidden {
			names = append(names, cmd.Name())
		}
	}
	p.root.RunE = func(*cobra.Command, []string) error {
		return fmt.Errorf("name a command: %s", strings.Join(names, ", "))
	}
	return run(p.root.Name(), func(ctx context.Context) error {
		cmd, err := p.root.ExecuteContextC(ctx)
		if err != nil && !p.parsed {
			return seeHelp(cmd, err)
		}
		return err
	})
}

func seeHelp(cmd *cobra.Command, err error) error {
	return Usage(fmt.Errorf("%w\nsee \"%s --help\"", err, cmd.CommandPath()))
}

// Action makes a command's RunE, which calls body once the settings are resolved.
// A required flag may come from a variable or the file, so cobra's own check would be too early.
func (p *Program) Action(body func(ctx context.Context, args []string) error, required ...string) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		p.parsed = true
		typed, err := p.Effects.typed(cmd)
		if err != nil {
			return err
		}
		var others []*pflag.FlagSet
		for _, other := range p.root.Commands() {
			others = append(others, other.Flags())
		}
		if p.Config, err = p.common.resolve(cmd.Flags(), others...); err != nil {
			return err
		}
		p.JSON, p.Implied = p.common.JSON, p.common.implied
		for _, name := range required {
			implied := p.Implied && slices.Contains([]string{"scheduler", "listen", "workers", "servers"}, name)
			if !implied && !cmd.Flags().Changed(name) {
				return seeHelp(cmd, fmt.Errorf("%s needs --%s", cmd.Name(), name))
			}
		}
		if err = p.Effects.checkMoot(cmd, typed); err != nil {
			return err
		}
		return body(cmd.Context(), args)
	}
}
