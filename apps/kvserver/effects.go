package main

import (
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/pinion-ps/pinion/kv/settings"
	"github.com/pinion-ps/pinion/kv/tensorfile"
)

// effects says which commands act on each common flag. All act on --config and --json.
func (p program) effects() settings.Effects {
	var (
		servers = []string{"serve", "server"}
		movers  = []string{"pushpull", "push", "pull", "publish", "fetch"}
		clients = slices.Concat(movers, []string{"list", "delete", "checkpoint"})
		linked  = slices.Concat(servers, clients) // They have a pool, and links over providers.
		members = slices.Concat(linked, []string{"scheduler", "status"})

		// doctor runs a server and a worker, and plan works out what those would pin.
		doctor, plan = []string{"doctor"}, []string{"plan"}
	)
	commands := map[string][]string{}
	for flags, takers := range map[string][]string{
		"scheduler":     slices.Concat([]string{"server"}, clients, []string{"status"}),
		"advertise":     servers,
		"round-timeout": slices.Concat(servers, []string{"pushpull"}),
		"metrics pprof": slices.Concat(linked, []string{"scheduler"}),

		"job token-file auth": members,
		"join-timeout peer-timeout spin-time tls tls-cert tls-key tls-ca": slices.Concat(members, doctor),

		// A job's processes are all given the same providers. The scheduler and status only check that they exist.
		"provider plugin-dir plugin-checksums cpus log-level": slices.Concat(members, doctor, plan),

		"pin-budget pool-limit interface numa-node":          slices.Concat(linked, doctor, plan),
		"traffic-class service-level streams gpu debug-pool": slices.Concat(linked, doctor),
		"part-size depth": slices.Concat(servers, doctor, plan),
		"threads":         slices.Concat(servers, doctor),
		"eager-limit":     movers,
	} {
		for flag := range strings.FieldsSeq(flags) {
			commands[flag] = takers
		}
	}
	return settings.Effects{Commands: commands, Moot: p.moot}
}

func (p program) moot(cmd *cobra.Command, flag string) string {
	value := func(name string) string { return cmd.Flag(name).Value.String() }
	switch flag {
	case "durability", "checkpoint-interval", "keep-checkpoints":
		if value("data") == "" {
			return "without --data"
		}
	case "plugin-checksums":
		if value("plugin-dir") == "" {
			return "without --plugin-dir"
		}
	case "token-file":
		if p.Config.NoAuth {
			return "with --auth off"
		}
	case "compress":
		if format, _ := tensorfile.FormatOf(value("output")); format != tensorfile.NPZ && value(flag) == "true" {
			return "unless the output is an .npz file"
		}
	case "workers", "min-workers", "servers":
		// Under a launcher, --per-numa-node gives --servers to each server that it starts.
		if cmd.Name() == "server" && !p.Implied && !p.Config.InEtcd() && (flag != "servers" || p.Config.Launch == nil) {
			return "on a server that joins a scheduler: give it to the scheduler"
		}
	}
	return ""
}
