package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/pinion-ps/pinion/apps/bench/internal/launch"
	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
	"github.com/pinion-ps/pinion/apps/bench/internal/store"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/settings"
)

// tools/compare/run copies this file and its package into a tree that is older than they are.

func (p *program) store() *cobra.Command {
	opts := store.Options{Tests: store.Calls}
	clients := settings.Number{Value: new(1), Least: 1, Most: store.MaxClients}
	servers := settings.Number{Value: new(1), Least: 1, Most: kv.MaxServers}
	var data string
	cmd := p.command("store", "Time pushes and pulls of stored tensors and rows", "4k,1m,64m", func(ctx context.Context, sizes sizeList) (err error) {
		opts.Sizes, opts.Clients, opts.Duration = sizes, *clients.Value, time.Duration(p.duration)
		switch err = opts.Check(); {
		case err != nil:
			return settings.Usage(err)
		case opts.Memory == measure.CUDA:
			return settings.Usage(errors.New("this command measures host memory: give --memory pool or heap"))
		case data != "" && p.Config.Scheduler != "":
			return settings.Usage(errors.New("--data is for servers that bench starts: leave it or --scheduler out"))
		case data == "" && p.Config.Scheduler == "" && slices.Contains(opts.Tests, store.Checkpoint):
			return settings.Usage(errors.New("the checkpoint test needs a folder: give --data"))
		}

		// The servers get a new folder, so that no store is touched. It is named for the process that starts them.
		results := len(opts.Tests) * len(sizes)
		if data != "" && launch.Child() {
			p.Config.Data = filepath.Join(data, fmt.Sprint("bench-", os.Getppid()))
		} else if data != "" {
			opts.Data = filepath.Join(data, fmt.Sprint("bench-", os.Getpid()))
			if err = os.Mkdir(opts.Data, 0o700); err != nil {
				return fmt.Errorf("%w\ngive --data a folder that exists, and that this user may write", err)
			}
			defer func() { err = errors.Join(err, os.RemoveAll(opts.Data)) }()
			results++
		}
		out, done := p.progress("store", results)
		defer done()
		return launch.Run(ctx, p.Config, 1, *servers.Value, func(ctx context.Context, cfg kv.Config) error {
			return store.Run(ctx, cfg, opts, out)
		}, launch.Serve)
	})
	flags := cmd.Flags()
	flags.Func("test", "a `LIST` of "+strings.Join(store.Calls, ", ")+" and checkpoint (default: all but the last)", func(text string) (err error) {
		opts.Tests, err = parseList(text, store.ParseTest)
		return err
	})
	flags.Var(&clients, "clients", "how many clients call at once, each with connections and a key of its own")
	flags.Var(&servers, "servers", "how many servers to start on this host")
	flags.Var(&opts.Memory, "memory", "where the buffers lie: in the pool, or on Go's heap")
	flags.StringVar(&data, "data", "", "have the servers keep their data under `DIR`, and measure that disk too")
	return cmd
}
