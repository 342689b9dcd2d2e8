package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/pinion-ps/pinion/apps/kvserver/internal/client"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/settings"
)

func (p program) publish() *cobra.Command {
	var (
		name     keyName
		keep     = settings.Number{Value: new(2), Least: 1, Most: kv.MaxKept}
		metadata []string
	)
	cmd := &cobra.Command{
		Use: "publish --scheduler ADDR --name NAME FILE...", Args: files(1),
		Short: "Store a model as the next version of a name",
		Long:  "Stores the tensors of the files as one version. A model's folder also gives its configuration and its tokenizer." + inputHelp,
		RunE: p.Action(func(ctx context.Context, args []string) error {
			how := kv.Publication{Keep: *keep.Value, Metadata: map[string]string{}}
			for _, pair := range metadata {
				name, value, ok := strings.Cut(pair, "=")
				if how.Metadata[name] = value; !ok {
					return settings.Usage(fmt.Errorf("--metadata takes NAME=VALUE, and not %q", pair))
				}
			}
			return p.out().Print(client.Publish(ctx, p.Config, *name.value, how, args))
		}, "scheduler", "name"),
	}
	cmd.Flags().Var(&name, "name", "the `NAME` to publish under")
	cmd.Flags().Var(&keep, "keep", "keep the last `N` versions")
	cmd.Flags().StringArrayVar(&metadata, "metadata", nil, "add `NAME=VALUE` to the files' metadata; it may be repeated")
	return cmd
}

func (p program) fetch() *cobra.Command {
	var (
		name    keyName
		after   uint64
		timeout time.Duration
		fetch   client.Fetching
	)
	cmd := &cobra.Command{
		Use: "fetch --scheduler ADDR --name NAME [--after V | --version V] [--base FILE] -o FILE", Args: files(0),
		Short: "Write one version of a model to a file, or to a folder",
		Long: "Writes the newest version, unless told otherwise. If -o is a folder, or ends with a slash, it gets\n" +
			"model.safetensors, and the other files that were published.",
	}
	cmd.RunE = p.Action(func(ctx context.Context, _ []string) error {
		switch given := cmd.Flags().Changed; {
		case given("after") && given("version"):
			return settings.Usage(errors.New("give --after or --version, and not both"))
		case given("version") && fetch.Want.Version == 0:
			return settings.Usage(errors.New("--version counts from 1"))
		case timeout < 0:
			return settings.Usage(errors.New("--timeout cannot be negative"))
		case given("after"):
			fetch.Want.After = &after
		}
		if timeout > 0 {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeoutCause(ctx, timeout, fmt.Errorf("the --timeout of %v has passed", timeout))
			defer cancel()
		}
		return p.out().Print(client.Fetch(ctx, p.Config, *name.value, fetch))
	}, "scheduler", "name", "output")
	cmd.Flags().Var(&name, "name", "the `NAME` that was published")
	cmd.Flags().Uint64Var(&after, "after", 0, "wait for a version later than `V`, or with 0 for any")
	cmd.Flags().Uint64Var(&fetch.Want.Version, "version", 0, "take version `V`")
	cmd.Flags().StringVar(&fetch.Base, "base", "", "a `FILE` or folder with an earlier version, so that only the difference moves; it may be the output")
	cmd.Flags().DurationVar(&timeout, "timeout", 0, "give up after this `TIME` (default: never)")
	addOutput(cmd, &fetch.Output)
	return cmd
}
