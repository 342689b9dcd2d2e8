package main

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/pinion-ps/pinion/apps/kvserver/internal/client"
	"github.com/pinion-ps/pinion/apps/kvserver/internal/service"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/settings"
)

const (
	listenHelp  = "the HOST:PORT to listen on; port 0 takes a free one"
	workersHelp = "how many workers take part in a round"
	serversHelp = "how many servers share the tensors"
	outputHelp  = "the .npy or .safetensors `FILE` to write, whole or not at all"
	inputKey    = "the key's `NAME` for an .npy file (default \"tensor\"), or the one tensor to take from a .safetensors file"
)

func (p program) serve() *cobra.Command {
	var listen settings.Address
	workers := settings.Number{Value: new(1), Least: 1, Most: kv.MaxWorkers}
	cmd := &cobra.Command{
		Use: "serve --listen ADDR [--workers N]", Args: files(0),
		Short: "Run a scheduler and one server in one process",
		Long:  "Runs a scheduler and one server until SIGTERM, and prints the address that they listen on.",
		RunE: p.Action(func(ctx context.Context, _ []string) error {
			p.Config.Listen = string(listen)
			return service.Serve(ctx, p.Config, *workers.Value, p.out())
		}, "listen"),
	}
	cmd.Flags().Var(&listen, "listen", listenHelp)
	cmd.Flags().Var(&workers, "workers", workersHelp)
	return cmd
}

func (p program) scheduler() *cobra.Command {
	var listen settings.Address
	workers, servers := settings.Number{Least: 1, Most: kv.MaxWorkers}, settings.Number{Least: 1, Most: kv.MaxServers}
	cmd := &cobra.Command{
		Use: "scheduler --listen ADDR --workers N --servers M", Args: files(0),
		Short: "Run the scheduler, at which a job's processes meet",
		Long:  "Runs a job's scheduler until SIGTERM, and prints the address that it listens on. No tensor passes through it.",
		RunE: p.Action(func(ctx context.Context, _ []string) error {
			p.Config.Listen = string(listen)
			return service.Scheduler(ctx, p.Config, *workers.Value, *servers.Value, p.out())
		}, "listen", "workers", "servers"),
	}
	cmd.Flags().Var(&listen, "listen", listenHelp)
	cmd.Flags().Var(&workers, "workers", workersHelp)
	cmd.Flags().Var(&servers, "servers", serversHelp)
	return cmd
}

func (p program) server() *cobra.Command {
	var listen settings.Address
	rank := settings.Number{Most: kv.MaxServers - 1}
	cmd := &cobra.Command{
		Use: "server --scheduler ADDR [--listen ADDR] [--rank R]", Args: files(0),
		Short: "Run a server, which stores and sums tensors",
		Long:  "Runs a server until SIGTERM. It prints its address when all of the job's servers have joined.",
		RunE: p.Action(func(ctx context.Context, _ []string) error {
			p.Config.Listen, p.Config.Rank = string(listen), rank.Value
			return service.Server(ctx, p.Config, p.out())
		}, "scheduler"),
	}
	cmd.Flags().Var(&listen, "listen", "the HOST:PORT to listen on (default: a free port on the route to the scheduler)")
	cmd.Flags().Var(&rank, "rank", "this server's rank `R`, from 0 (default: the scheduler chooses)")
	return cmd
}

func (p program) pushPull() *cobra.Command {
	var (
		rank   = settings.Number{Most: kv.MaxWorkers - 1}
		key    keyName
		mean   bool
		output string
	)
	cmd := &cobra.Command{
		Use: "pushpull --scheduler ADDR [--rank R] [--mean] FILE -o FILE", Args: files(1),
		Short: "Be one worker in one round: give a file, and get every worker's sum",
		Long: "Gives the tensors of FILE to a round, and writes their sums over all workers. Nothing is stored.\n" +
			"Every worker must give the same keys, types and shapes, in any order.",
		RunE: p.Action(func(ctx context.Context, args []string) error {
			reduction := kv.Sum
			if mean {
				reduction = kv.Mean
			}
			p.Config.Rank = rank.Value
			return p.out().Print(client.PushPull(ctx, p.Config, reduction, args[0], key.value, output))
		}, "scheduler", "output"),
	}
	cmd.Flags().Var(&rank, "rank", "this worker's rank `R`, from 0, which is its place in the sum (default: the scheduler chooses)")
	cmd.Flags().Var(&key, "key", inputKey)
	cmd.Flags().BoolVar(&mean, "mean", false, "get the mean, not the sum")
	cmd.Flags().StringVarP(&output, "output", "o", "", outputHelp)
	return cmd
}

func (p program) push() *cobra.Command {
	var key keyName
	var set bool
	cmd := &cobra.Command{
		Use: "push --scheduler ADDR [--key NAME] [--set] FILE", Args: files(1),
		Short: "Add a file's tensors to what is stored",
		Long: "Adds the tensors of FILE to the stored ones. A new key takes the pushed value.\n" +
			"If any tensor differs from its stored key in type or shape, nothing is pushed.",
		RunE: p.Action(func(ctx context.Context, args []string) error {
			mode := kv.Add
			if set {
				mode = kv.Set
			}
			return p.out().Print(client.Push(ctx, p.Config, mode, args[0], key.value))
		}, "scheduler"),
	}
	cmd.Flags().Var(&key, "key", inputKey)
	cmd.Flags().BoolVar(&set, "set", false, "replace the stored values")
	return cmd
}

func (p program) pull() *cobra.Command {
	var key keyName
	var output string
	cmd := &cobra.Command{
		Use: "pull --scheduler ADDR [--key NAME] -o FILE", Args: files(0),
		Short: "Write stored tensors to a file",
		RunE: p.Action(func(ctx context.Context, _ []string) error {
			return p.out().Print(client.Pull(ctx, p.Config, key.value, output))
		}, "scheduler", "output"),
	}
	cmd.Flags().Var(&key, "key", "the `NAME` of the one key to pull (default: every key)")
	cmd.Flags().StringVarP(&output, "output", "o", "", outputHelp)
	return cmd
}

func (p program) status() *cobra.Command {
	return &cobra.Command{
		Use: "status --scheduler ADDR", Args: files(0),
		Short: "Show a job's workers and servers, and what each server holds",
		RunE: p.Action(func(ctx context.Context, _ []string) error {
			status, err := client.Status(ctx, p.Config)
			if err = p.out().Print(status, err); err != nil {
				return err
			}
			return status.Err()
		}, "scheduler"),
	}
}
