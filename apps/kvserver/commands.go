package main

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"github.com/pinion-ps/pinion/apps/kvserver/internal/client"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/settings"
)

const (
	inputHelp = "\nA FILE is .npy, .npz or .safetensors, or the index or the folder of a sharded model."
	inputKey  = "the key's `NAME` for an .npy file (default \"tensor\"), or the one tensor to take from other files"
)

func (p program) pushPull() *cobra.Command {
	var (
		rank   = settings.Number{Most: kv.MaxWorkers - 1}
		key    keyName
		mean   bool
		output client.Output
	)
	cmd := &cobra.Command{
		Use: "pushpull --scheduler ADDR [--rank R] [--mean] FILE... -o FILE", Args: files(1),
		Short: "Be one worker in one round: give a file, and get every worker's sum",
		Long: "Gives the tensors of the files to a round, and writes their sums over all workers. Nothing is stored.\n" +
			"Every worker must give the same keys, types and shapes, in any order." + inputHelp,
		RunE: p.Action(func(ctx context.Context, args []string) error {
			reduction := kv.Sum
			if mean {
				reduction = kv.Mean
			}
			p.Config.Rank = rank.Value
			return p.out().Print(client.PushPull(ctx, p.Config, reduction, args, key.value, output))
		}, "scheduler", "output"),
	}
	cmd.Flags().Var(&rank, "rank", "this worker's rank `R`, from 0, which is its place in the sum (default: the scheduler chooses)")
	cmd.Flags().Var(&key, "key", inputKey)
	cmd.Flags().BoolVar(&mean, "mean", false, "get the mean, not the sum")
	addOutput(cmd, &output)
	return cmd
}

func (p program) push() *cobra.Command {
	var key keyName
	var set bool
	cmd := &cobra.Command{
		Use: "push --scheduler ADDR [--key NAME] [--set] FILE...", Args: files(1),
		Short: "Add a file's tensors to what is stored",
		Long: "Adds the tensors of the files to the stored ones, as one commit. A new key takes the pushed value.\n" +
			"If any tensor differs from its stored key in type or shape, nothing is pushed.\n" +
			"A file of only \"ids\" and \"values\" is a table, if pull wrote it as .safetensors or --key names the table." + inputHelp,
		RunE: p.Action(func(ctx context.Context, args []string) error {
			mode := kv.Add
			if set {
				mode = kv.Set
			}
			return p.out().Print(client.Push(ctx, p.Config, mode, args, key.value))
		}, "scheduler"),
	}
	cmd.Flags().Var(&key, "key", inputKey)
	cmd.Flags().BoolVar(&set, "set", false, "replace the stored values")
	return cmd
}

func (p program) pull() *cobra.Command {
	var key keyName
	var output client.Output
	cmd := &cobra.Command{
		Use: "pull --scheduler ADDR [--key NAME] -o FILE", Args: files(0),
		Short: "Write stored tensors, or a table's ids and values, to a file",
		RunE: p.Action(func(ctx context.Context, _ []string) error {
			return p.out().Print(client.Pull(ctx, p.Config, key.value, output))
		}, "scheduler", "output"),
	}
	cmd.Flags().Var(&key, "key", "the `NAME` of the one key to pull (default: every key)")
	addOutput(cmd, &output)
	return cmd
}

func (p program) status() *cobra.Command {
	return &cobra.Command{
		Use: "status --scheduler ADDR", Args: files(0),
		Short: "Show a job's workers and servers, what each server holds, and how far behind readers are",
		RunE: p.Action(func(ctx context.Context, _ []string) error {
			status, err := client.Status(ctx, p.Config)
			if err = p.out().Print(status, err); err != nil {
				return err
			}
			return status.Err()
		}, "scheduler"),
	}
}

func (p program) list() *cobra.Command {
	return &cobra.Command{
		Use: "list --scheduler ADDR", Args: files(0),
		Short: "List the stored tensors, tables and versions",
		RunE: p.Action(func(ctx context.Context, _ []string) error {
			return p.out().Print(client.List(ctx, p.Config))
		}, "scheduler"),
	}
}

func (p program) delete() *cobra.Command {
	var key, name keyName
	cmd := &cobra.Command{
		Use: "delete --scheduler ADDR (--key NAME | --name NAME)", Args: files(0),
		Short: "Delete a stored tensor or table, or all versions of a name",
		RunE: p.Action(func(ctx context.Context, _ []string) error {
			switch {
			case (key.value == nil) == (name.value == nil):
				return settings.Usage(errors.New("delete needs --key or --name, and not both"))
			case name.value != nil:
				return p.out().Print(client.Unpublish(ctx, p.Config, *name.value))
			}
			return p.out().Print(client.Delete(ctx, p.Config, *key.value))
		}, "scheduler"),
	}
	cmd.Flags().Var(&name, "name", "the `NAME` under which versions were published")
	cmd.Flags().Var(&key, "key", "the `NAME` of the key")
	return cmd
}

func (p program) checkpoint() *cobra.Command {
	return &cobra.Command{
		Use: "checkpoint --scheduler ADDR", Args: files(0),
		Short: "Have the servers write a checkpoint, while the job goes on",
		RunE: p.Action(func(ctx context.Context, _ []string) error {
			return p.out().Print(client.Checkpoint(ctx, p.Config))
		}, "scheduler"),
	}
}
