package main

// #include "guard.h"
import "C"

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/spf13/pflag"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/collective"
	"github.com/pinion-ps/pinion/kv/settings"
	"github.com/pinion-ps/pinion/mempool"
	"github.com/pinion-ps/pinion/providers/all"
	"github.com/pinion-ps/pinion/providers/plugin"
)

// A node has the fields that its role has.
type node struct {
	client    *kv.Client
	worker    *kv.Worker
	service   *kv.Service
	responder *kv.Responder
	group     *collective.Group
	version   *kv.VersionReader

	transaction *transaction // to which client belongs
}

var nodes = table[*node]{what: "node"}

// as returns a node's side for some role.
func as[T any](number C.pinion_node, role string, side func(*node) *T) (*T, error) {
	n, err := nodes.get(uint64(number))
	if err != nil {
		return nil, core.Errorf(core.ErrClosed, "this node is closed, or was never opened")
	}
	if side(n) == nil {
		return nil, invalid("this call is for a %s", role)
	}
	return side(n), nil
}

func asNode(n C.pinion_node) (*node, error) { return as(n, "node", func(n *node) *node { return n }) }

const clientRole = "worker, a client or a transaction"

func asClient(n C.pinion_node) (*kv.Client, error) {
	return as(n, clientRole, func(n *node) *kv.Client { return n.client })
}

func asWorker(n C.pinion_node) (*kv.Worker, error) {
	return as(n, "worker", func(n *node) *kv.Worker { return n.worker })
}

func asResponder(n C.pinion_node) (*kv.Responder, error) {
	return as(n, "responder", func(n *node) *kv.Responder { return n.responder })
}

// goStrings reads a list that ends with NULL.
func goStrings(list **C.char) (all []string) {
	for ; list != nil && *list != nil; list = (**C.char)(unsafe.Add(unsafe.Pointer(list), unsafe.Sizeof(*list))) {
		all = append(all, C.GoString(*list))
	}
	return all
}

// matters has the variables of Pinion, etcd and the launchers.
var matters = regexp.MustCompile(`^((PINION|ETCDCTL|OMPI|PMIX|SLURM)_.*|HOME|XDG_CONFIG_HOME|RANK|WORLD_SIZE|MASTER_ADDR|HOSTNAME|JOB_COMPLETION_INDEX)$`)

// refreshEnvironment brings those in, because Go copied them when the library was loaded.
func refreshEnvironment() {
	current := map[string]string{}
	for _, entry := range os.Environ() {
		name, _, _ := strings.Cut(entry, "=")
		current[name] = ""
	}
	for _, entry := range goStrings(C.current_environment()) {
		name, value, _ := strings.Cut(entry, "=")
		current[name] = value
	}
	for name, value := range current {
		if matters.MatchString(name) && os.Getenv(name) != value {
			if _ = os.Unsetenv(name); value != "" {
				_ = os.Setenv(name, value) // The name came from the environment.
			}
		}
	}
}

// A setup is what the settings say.
type setup struct {
	kv.Config
	rank, groups settings.Number
}

func parse(given []string) (s setup, err error) {
	refreshEnvironment()
	s.rank.Most = kv.MaxWorkers - 1
	s.groups = settings.Number{Value: new(1), Least: 1, Most: kv.MaxServers}
	var listen settings.Address
	var job settings.Job
	s.Config, err = settings.Parse(given, settings.Providers{BuiltIn: all.Providers(), Plugins: plugin.Load}, func(flags *pflag.FlagSet) {
		for name, value := range map[string]pflag.Value{"rank": &s.rank, "groups": &s.groups, "listen": &listen} {
			flags.Var(value, name, "")
		}
		job.AddSize(flags, true)
		job.AddData(flags)
	})
	job.Apply(&s.Config)
	s.Rank, s.Groups, s.Listen = s.rank.Value, *s.groups.Value, string(listen)
	return s, err
}

// Nodes with the same settings for a pool share one, which lasts as long as the process.
// So memory that was allocated before a node was opened is pool memory to it.
var pools struct {
	mu     sync.Mutex
	byKind map[poolKind]*mempool.Pool
	last   atomic.Pointer[mempool.Pool]
}

type poolKind struct {
	limit, budget int64
	node          int
}

func sharedPool(cfg kv.Config) (_ *mempool.Pool, err error) {
	kind := poolKind{cfg.PoolLimit, cfg.PinBudget, core.NoNode}
	if cfg.NUMANode != nil {
		kind.node = *cfg.NUMANode
	}
	pools.mu.Lock()
	defer pools.mu.Unlock()
	pool := pools.byKind[kind]
	if pool == nil {
		if pool, err = kv.NewPool(cfg); err != nil {
			return nil, err
		}
		if pools.byKind == nil {
			pools.byKind = map[poolKind]*mempool.Pool{}
		}
		pools.byKind[kind] = pool
	}
	pools.last.Store(pool)
	return pool, nil
}

func lastPool() (*mempool.Pool, error) {
	if pool := pools.last.Load(); pool != nil {
		return pool, nil
	}
	s, err := parse(nil)
	if err != nil {
		return nil, err
	}
	return sharedPool(s.Config)
}

func (n *node) open(ctx context.Context, role C.pinion_role, s setup) (err error) {
	if role != C.PINION_SCHEDULER {
		if s.Scheduler == "" {
			return core.Errorf(core.ErrInvalid, "no scheduler is named").Fix("give its HOST:PORT as the setting scheduler, or as PINION_SCHEDULER")
		}
		if s.Pool, err = sharedPool(s.Config); err != nil {
			return err
		}
	}
	switch role {
	case C.PINION_WORKER:
		if n.worker, err = kv.Join(ctx, s.Config); err == nil {
			n.client = n.worker.Client
		}
	case C.PINION_VISITOR:
		n.client, err = kv.Visit(ctx, s.Config)
	case C.PINION_RESPONDER:
		if n.responder, err = kv.StartResponder(ctx, s.Config); err == nil {
			n.service = n.responder.Service
		}
	case C.PINION_SERVER:
		n.service, err = kv.StartServer(ctx, s.Config)
	case C.PINION_SCHEDULER:
		n.service, err = kv.StartScheduler(ctx, s.Config, s.Workers, s.Servers)
	case C.PINION_RANK:
		n.group, err = collective.Join(ctx, s.Config)
	default:
		err = invalid("%d is not a role", role)
	}
	return err
}

func (n *node) close() error {
	if n.transaction != nil {
		n.transaction.Abort()
		return nil
	}
	if n.version != nil {
		n.version.Close()
		return nil
	}
	if n.client != nil {
		return n.client.Close()
	}
	if n.group != nil {
		return n.group.Close()
	}
	return n.service.Shutdown(context.Background())
}

//export goOpen
func goOpen(from *C.pinion_context, role C.pinion_role, given **C.char, out *C.pinion_node) *C.pinion_error {
	if out == nil {
		return fail(errNull)
	}
	s, err := parse(goStrings(given))
	n := new(node)
	if err == nil {
		err = block(from, func(ctx context.Context) error { return n.open(ctx, role, s) })
	}
	if err != nil {
		return fail(err)
	}
	return fail(n.give(out))
}

// give numbers an open node for the caller, or else closes it.
func (n *node) give(out *C.pinion_node) error {
	number, err := nodes.add(n)
	if *out = C.pinion_node(number); err != nil {
		err = errors.Join(err, n.close())
	}
	return err
}

//export goClose
func goClose(number C.pinion_node) *C.pinion_error {
	n, err := nodes.remove(uint64(number))
	if err == nil {
		err = n.close()
	}
	return fail(err)
}

//export goDescribe
func goDescribe(number C.pinion_node, out *C.pinion_info) *C.pinion_error {
	n, err := asNode(number)
	if err != nil || out == nil {
		return fail(errors.Join(err, nullIf(out == nil)))
	}
	var rank, workers, servers int
	switch {
	case n.worker != nil:
		rank, workers, servers = n.worker.Rank(), n.worker.Workers(), n.worker.Servers()
	case n.responder != nil:
		rank, workers, servers = n.responder.Rank(), n.responder.Workers(), n.responder.Servers()
	case n.client != nil:
		servers = n.client.Servers()
	case n.group != nil:
		rank, workers = n.group.Rank(), n.group.Size()
	}
	*out = C.pinion_info{rank: C.int32_t(rank), workers: C.int32_t(workers), servers: C.int32_t(servers)}
	if n.service != nil {
		copy(unsafe.Slice((*byte)(unsafe.Pointer(&out.address)), len(out.address)-1), n.service.Addr())
	}
	return nil
}

func nullIf(null bool) error {
	if null {
		return errNull
	}
	return nil
}

func giveJSON(out **C.char, value any, err error) *C.pinion_error {
	if err != nil || out == nil {
		return fail(errors.Join(err, nullIf(out == nil)))
	}
	text, err := json.Marshal(value)
	if err == nil {
		*out = C.CString(string(text))
	}
	return fail(err)
}

// stats has the names that callers rely on.
type stats struct {
	Providers     []string `json:"providers"`
	PoolBytes     int64    `json:"pool_bytes_in_use"`
	GPUBytes      int64    `json:"gpu_bytes_in_use"`
	Pinned        int64    `json:"pinned_bytes"`
	PinnedPeak    int64    `json:"pinned_peak_bytes"`
	GPUPinned     int64    `json:"gpu_pinned_bytes"`
	GPUPath       string   `json:"gpu_path"`
	Registrations int64    `json:"registrations"`
	Direct        int64    `json:"direct_bytes"`
	Streamed      int64    `json:"streamed_bytes"`
	Shared        int64    `json:"gpu_shared_bytes"`
	Staged        int64    `json:"gpu_staged_bytes"`
}

//export goStats
func goStats(number C.pinion_node, out **C.char) *C.pinion_error {
	var s kv.Stats
	n, err := asNode(number)
	switch {
	case err != nil:
	case n.client != nil:
		s = n.client.Stats()
	case n.group != nil:
		s = n.group.Stats()
	case n.service != nil:
		s = n.service.Stats()
	}
	p, t := s.Pool, s.Transport
	return giveJSON(out, stats{
		append([]string{}, s.Providers...), p.Slabs.InUse + p.Extents.InUse, p.GPU.InUse, p.Pinned, p.PinnedPeak, p.GPU.Pinned, p.GPU.Path,
		p.Registrations + p.GPU.Registrations, t.Direct, t.Streamed, t.Shared, t.Staged,
	}, err)
}

//export goBarrier
func goBarrier(from *C.pinion_context, number C.pinion_node, scope C.int) *C.pinion_error {
	n, err := asNode(number)
	switch {
	case err != nil:
	case scope&^(C.PINION_BOTH_ROLES|C.PINION_OWN_GROUP) != 0:
		err = invalid("%d is not the scope of a barrier", scope)
	case n.worker != nil:
		err = block(from, func(ctx context.Context) error { return n.worker.Barrier(ctx, kv.Scope(scope)) })
	case n.responder != nil:
		err = block(from, func(ctx context.Context) error { return n.responder.Barrier(ctx, kv.Scope(scope)) })
	default:
		err = invalid("this call is for a worker or a responder")
	}
	return fail(err)
}

//export goRegroup
func goRegroup(from *C.pinion_context, number C.pinion_node, ranks *C.int32_t, count *C.size_t) *C.pinion_error {
	w, err := asWorker(number)
	if err = errors.Join(err, nullIf(ranks == nil || count == nil)); err != nil {
		return fail(err)
	}
	return fail(block(from, func(ctx context.Context) error {
		members, err := w.Regroup(ctx)
		for i, rank := range members {
			unsafe.Slice(ranks, len(members))[i] = C.int32_t(rank)
		}
		*count = C.size_t(len(members))
		return err
	}))
}

//export goAwaitJob
func goAwaitJob(from *C.pinion_context, number C.pinion_node, end C.int) *C.pinion_error {
	if g, err := asGroup(number); err == nil && end == 0 {
		return fail(block(from, g.AwaitStart))
	}
	s, err := as(number, "scheduler", func(n *node) *kv.Service { return n.service })
	switch {
	case err != nil:
		return fail(err)
	case end != 0:
		return fail(block(from, s.AwaitEnd))
	}
	return fail(block(from, s.AwaitStart))
}
