package main

import (
	"cmp"
	"context"
	"errors"

	"github.com/spf13/cobra"

	"github.com/pinion-ps/pinion/apps/kvserver/internal/service"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/settings"
)

const listenHelp = "the HOST:PORT to listen on; port 0 takes a free one"

// listenAt gives where a scheduler listens: at the flag, or else where the launcher implies.
func (p program) listenAt(flag settings.Address) (string, error) {
	if flag == "" && p.Implied {
		return service.ListenFor(p.Config.Scheduler), nil
	}
	if p.Config.InEtcd() {
		return "", settings.Usage(errors.New("a job that meets in etcd has no scheduler of its own: run \"kvserver server\" for each server"))
	}
	return string(flag), nil
}

func (p program) serve() *cobra.Command {
	var listen settings.Address
	var job settings.Job
	cmd := &cobra.Command{
		Use: "serve --listen ADDR [--workers N] [--data DIR]", Args: files(0),
		Short: "Run a scheduler and one server in one process",
		Long:  "Runs a scheduler and one server until SIGTERM, and prints the address that they listen on.",
		RunE: p.Action(func(ctx context.Context, _ []string) (err error) {
			if job.Apply(&p.Config); p.Config.Launch != nil && p.Config.Launch.Count > 1 && p.Implied && listen == "" {
				return settings.Usage(errors.New("serve is a job's one server, and the launcher has started several: run \"kvserver server\""))
			}
			if p.Config.Listen, err = p.listenAt(listen); err != nil {
				return err
			}
			return service.Serve(ctx, p.Config, "serve", p.out())
		}, "listen"),
	}
	cmd.Flags().Var(&listen, "listen", listenHelp)
	job.AddSize(cmd.Flags(), false)
	job.AddData(cmd.Flags())
	return cmd
}

func (p program) scheduler() *cobra.Command {
	var listen settings.Address
	var job settings.Job
	cmd := &cobra.Command{
		Use: "scheduler --listen ADDR --workers N --servers M", Args: files(0),
		Short: "Run the scheduler, at which a job's processes meet",
		Long:  "Runs a job's scheduler until SIGTERM, and prints the address that it listens on. No tensor passes through it.",
		RunE: p.Action(func(ctx context.Context, _ []string) (err error) {
			job.Apply(&p.Config)
			if p.Config.Listen, err = p.listenAt(listen); err != nil {
				return err
			}
			return service.Scheduler(ctx, p.Config, p.out())
		}, "listen", "workers", "servers"),
	}
	cmd.Flags().Var(&listen, "listen", listenHelp)
	job.AddSize(cmd.Flags(), true)
	return cmd
}

func (p program) server() *cobra.Command {
	var listen settings.Address
	var job settings.Job
	var perNode bool
	rank := settings.Number{Most: kv.MaxServers - 1}
	cmd := &cobra.Command{
		Use: "server --scheduler ADDR [--listen ADDR] [--rank R] [--data DIR]", Args: files(0),
		Short: "Run a server, which stores and sums tensors",
		Long: "Runs a server until SIGTERM. It prints its address when all of the job's servers have joined.\n" +
			"Under a launcher, with no --scheduler, server 0 is the scheduler too. The job's size is for that, and for etcd.",
		RunE: p.Action(func(ctx context.Context, _ []string) error {
			cfg := p.Config
			job.Apply(&cfg)
			if cfg.Listen, cfg.Rank = string(listen), rank.Value; perNode {
				return service.PerNode(ctx, cfg, p.out())
			}
			launch := *cmp.Or(cfg.Launch, &kv.Launch{})
			if *cmp.Or(cfg.Rank, &launch.Rank) == 0 && p.Implied && service.CanHost(ctx, cfg.Scheduler) {
				cfg.Listen, cfg.Servers = service.ListenFor(cfg.Scheduler), cmp.Or(cfg.Servers, launch.Count)
				return service.Serve(ctx, cfg, "server", p.out())
			}
			return service.Server(ctx, cfg, p.out())
		}, "scheduler"),
	}
	cmd.Flags().Var(&listen, "listen", "the HOST:PORT to listen on (default: a free port on all addresses)")
	cmd.Flags().Var(&rank, "rank", "this server's rank `R`, from 0 (default: the launcher's, or the scheduler chooses)")
	cmd.Flags().BoolVar(&perNode, "per-numa-node", false, "run a server on each NUMA node of this host, with ranks and ports counted on")
	job.AddSize(cmd.Flags(), true)
	job.AddData(cmd.Flags())
	return cmd
}
