package settings

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// Effects say where flags have their effect, so that a command line with one that would be ignored is refused.
// Variables and the file are shared among roles, and may say more than one command uses.
type Effects struct {
	// Commands gives those that act on a common flag. All act on one that it lacks.
	Commands map[string][]string

	// Moot says why the other settings leave a flag without effect, or gives "". It is called once they are resolved.
	Moot func(cmd *cobra.Command, flag string) string
}

func (e Effects) takes(cmd *cobra.Command, flag string) bool {
	commands, limited := e.Commands[flag]
	return !limited || !cmd.HasParent() || slices.Contains(commands, cmd.Name())
}

// hide keeps the flags that a command refuses out of its help and its suggestions.
func (e Effects) hide(cmd *cobra.Command) {
	cmd.Root().PersistentFlags().VisitAll(func(f *pflag.Flag) { f.Hidden = !e.takes(cmd, f.Name) })
}

// typed gives the flags of the command line, which must be ones that the command takes.
func (e Effects) typed(cmd *cobra.Command) (flags []string, _ error) {
	cmd.Flags().Visit(func(f *pflag.Flag) { flags = append(flags, f.Name) })
	for _, flag := range flags {
		if !e.takes(cmd, flag) {
			return nil, seeHelp(cmd, fmt.Errorf("%s does not take --%s, which is for %s", cmd.Name(), flag, strings.Join(e.Commands[flag], ", ")))
		}
	}
	return flags, nil
}

func (e Effects) checkMoot(cmd *cobra.Command, typed []string) error {
	for i := 0; e.Moot != nil && i < len(typed); i++ {
		if why := e.Moot(cmd, typed[i]); why != "" {
			return seeHelp(cmd, fmt.Errorf("--%s has no effect %s", typed[i], why))
		}
	}
	return nil
}
