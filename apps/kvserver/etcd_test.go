//go:build deploy

package main

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	kvetcd "github.com/pinion-ps/pinion/kv/etcd"
	"github.com/pinion-ps/pinion/providers/all"
)

// startEtcd starts a cluster of three, and has the job meet there.
func (j *job) startEtcd() (members []*process) {
	var clients, peers, cluster []string
	for i := range 3 {
		clients, peers = append(clients, vacantAddr(j.t)), append(peers, "http://"+vacantAddr(j.t))
		cluster = append(cluster, fmt.Sprint(i, "=", peers[i]))
	}
	for i := range 3 {
		members = append(members, j.program("etcd", strings.Fields(fmt.Sprintf(
			"--name %d --data-dir etcd%[1]d --listen-client-urls http://%s --advertise-client-urls http://%[2]s --listen-peer-urls %s --initial-advertise-peer-urls %[3]s --initial-cluster %s",
			i, clients[i], peers[i], strings.Join(cluster, ",")))...).launch())
	}
	j.meetAt("etcd://" + strings.Join(clients, ","))
	return members
}

func together(workers []*kv.Worker, f func(*kv.Worker) error) error {
	var group errgroup.Group
	for _, w := range workers {
		group.Go(func() error { return f(w) })
	}
	return group.Wait()
}

func TestDeployInEtcdNoProcessIsNeeded(t *testing.T) {
	j := local.newJob(t, "PINION_TOKEN=test", "PINION_PEER_TIMEOUT=18")
	etcd := j.startEtcd()
	server := func(rank int) *process { return j.start("server --rank %d --workers 2 --servers 2 --data data", rank) }
	servers := []*process{server(0), server(1)}
	j.write("in.npy", ramp("tensor", 1<<18, 1))
	j.round(each(2, "in.npy -o sum#.npy")...)
	j.holds("sum1.npy", ramp("tensor", 1<<18, 2))
	j.start("status --token-file %s", j.path("in.npy")).fails("token")

	ctx, cancel := context.WithTimeout(t.Context(), j.patience)
	defer cancel()
	workers := make([]*kv.Worker, 2)
	join := func(rank int) {
		w, err := kv.Join(ctx, kv.Config{Etcd: kvetcd.Dial, Scheduler: j.addr, Token: "test", Rank: &rank, Providers: all.Providers()})
		if workers[rank] = w; assert.NoError(t, err) {
			t.Cleanup(func() { assert.NoError(t, w.Close()) })
		}
	}
	var joining sync.WaitGroup
	joining.Go(func() { join(0) })
	join(1)
	joining.Wait()
	step := func(w *kv.Worker) error {
		sum := []int32{int32(w.Rank() + 1)}
		err := errors.Join(w.PushPull(ctx, kv.Sum, []kv.Tensor{kv.Wrap("x", sum)}, []kv.Tensor{kv.Wrap("x", sum)}), w.Barrier(ctx))
		assert.Equal(t, []int32{3}, sum)
		return err
	}
	regroup := func(w *kv.Worker) error { _, err := w.Regroup(ctx); return errors.Join(err, step(w)) }
	require.NoError(t, together(workers, step))
	require.ErrorContains(t, together(workers, func(w *kv.Worker) error { return w.CompareKeys(ctx, kv.Wrap(fmt.Sprint(w.Rank()), []int32{1}).Info) }), "differ")

	etcd[0].signal(syscall.SIGKILL)
	require.NoError(t, together(workers, step))

	// The elected server dies while one worker waits at a barrier, which the next one passes.
	j.start("push in.npy").succeeds()
	j.start("checkpoint").succeeds()
	elected := slices.IndexFunc(servers, func(p *process) bool { return strings.Contains(p.stderr.String(), "has been elected") })
	var waiting errgroup.Group
	waiting.Go(func() error { return workers[0].Barrier(ctx) })
	servers[elected].signal(syscall.SIGKILL)
	servers[elected].wait()
	require.NoError(t, errors.Join(workers[1].Barrier(ctx), waiting.Wait()))
	servers[elected] = server(elected)
	require.NoError(t, together(workers, regroup))
	_, err := workers[0].List(ctx)
	require.NoError(t, err, "nothing is rolled back")

	require.NoError(t, workers[1].Close())
	require.ErrorIs(t, workers[0].Barrier(ctx), core.ErrPeerLeft)
	join(1)
	require.NoError(t, together(workers, regroup))
	j.start("pull -o out.npy").succeeds()
	j.holds("out.npy", ramp("tensor", 1<<18, 1))
	assert.Equal(t, 2, j.status().Present)
	j.services = servers
	j.down()
}

// A soleEtcd is a cluster of one, at which the job meets once it has been started.
type soleEtcd struct {
	*job
	clients, peers string
}

func (j *job) soleEtcd() soleEtcd {
	e := soleEtcd{j, vacantAddr(j.t), vacantAddr(j.t)}
	j.meetAt("etcd://" + e.clients)
	return e
}

func (e soleEtcd) run(flags ...string) *process {
	p := e.program("etcd", append(strings.Fields(fmt.Sprintf(
		"--data-dir etcd --listen-client-urls http://%s --advertise-client-urls http://%[1]s --listen-peer-urls http://%s", e.clients, e.peers)), flags...)...).launch()
	p.logs("ready to serve client requests")
	return p
}

// call makes a call of etcd's own, through its JSON gateway, and returns the answer.
func (e soleEtcd) call(method, request string) string {
	var answer []byte
	e.until("etcd's gateway", func() bool {
		response, err := http.Post("http://"+e.clients+"/v3/"+method, "application/json", strings.NewReader(request))
		if err == nil {
			answer, err = io.ReadAll(response.Body)
			err = errors.Join(err, response.Body.Close())
		}
		return err == nil
	})
	return string(answer)
}

func (e soleEtcd) do(method, request string) {
	require.NotContains(e.t, e.call(method, request), `"error"`)
}

func (e soleEtcd) revision() string {
	return regexp.MustCompile(`"revision":"\d+"`).FindString(e.call("kv/range", `{"key":"AA=="}`))
}

func TestDeployEtcdWithAPassword(t *testing.T) {
	e := local.newJob(t, "PINION_TOKEN=test").soleEtcd()
	as := func(user, command string) *process {
		p := e.prepare("%s", command)
		p.cmd.Env = append(slices.Clip(e.env), "ETCDCTL_USER="+user)
		return p.launch()
	}
	const server = "server --workers 1 --servers 1"
	for _, command := range []string{server, "status"} {
		as("writer:secret", command+" --join-timeout 300ms").fails("gave up on etcd://", "--join-timeout")
	}
	stopped := as("writer:secret", server)
	stopped.logs("waiting for etcd")
	stopped.signal(syscall.SIGTERM)
	stopped.succeeds()

	etcd := e.run("--bcrypt-cost", "4")
	key := base64.StdEncoding.EncodeToString
	for user, permission := range map[string]string{"root": "READWRITE", "writer": "READWRITE", "reader": "READ"} {
		e.do("auth/user/add", fmt.Sprintf(`{"name":%q,"password":"secret"}`, user))
		e.do("auth/role/add", fmt.Sprintf(`{"name":%q}`, user))
		e.do("auth/role/grant", fmt.Sprintf(`{"name":%q,"perm":{"permType":%q,"key":%q,"range_end":%q}}`,
			user, permission, key([]byte("/pinion/default/")), key([]byte("/pinion/default0"))))
		e.do("auth/user/grant", fmt.Sprintf(`{"user":%q,"role":%[1]q}`, user))
	}
	e.do("auth/enable", "{}")
	as("reader:secret", server).fails("may not write /pinion/default/scheduler", "grant-permission")
	as("reader:secret", "status --job other").fails("may not read")
	as("writer:wrong", server).fails("log in to etcd://", "ETCDCTL_PASSWORD")
	as("", "status").fails("log in to etcd://", "ETCDCTL_USER")

	// A process that starts before etcd joins once it is up, and only servers write.
	etcd.signal(syscall.SIGKILL)
	etcd.wait()
	early := as("writer:secret", server)
	early.logs("waiting for etcd")
	e.run()
	early.addr()
	e.write("in.npy", ramp("tensor", 100, 1))
	as("reader:secret", "pushpull in.npy -o sum.npy").succeeds()
}

func TestDeployAJobWritesToEtcdOnlyToElect(t *testing.T) {
	e := local.newJob(t, "PINION_TOKEN=test", "PINION_PEER_TIMEOUT=24").soleEtcd()
	etcd := e.run("--quota-backend-bytes", "1048576")
	server := func(rank int) *process { return e.start("server --rank %d --workers 1 --servers 2", rank) }
	leader := server(0)
	leader.logs("has been elected")
	other := server(1)
	other.addr()
	before := e.revision()
	require.NotEmpty(t, before)
	ctx, cancel := context.WithTimeout(t.Context(), e.patience)
	defer cancel()
	w, err := kv.Join(ctx, kv.Config{Etcd: kvetcd.Dial, Scheduler: e.addr, Token: "test", Providers: all.Providers(), PeerTimeout: 12 * time.Second})
	require.NoError(t, err)
	defer func() { assert.NoError(t, w.Close()) }()
	for range 1000 {
		require.NoError(t, w.Barrier(ctx))
	}
	e.status()
	assert.Equal(t, before, e.revision())

	// A job goes on while etcd is down, and while it is full, until it needs an election.
	etcd.signal(syscall.SIGSTOP)
	require.NoError(t, w.Barrier(ctx))
	etcd.signal(syscall.SIGCONT)
	filler := fmt.Sprintf(`{"key":"AA==","value":%q}`, strings.Repeat("A", 256<<10))
	e.until("etcd to be full", func() bool { return strings.Contains(e.call("kv/put", filler), "space exceeded") })
	require.NoError(t, w.Barrier(ctx))
	server(1).fails("etcd at .* is full", "alarm disarm")
	leader.signal(syscall.SIGKILL)
	other.logs("is full")
	e.start("status").fails("etcd at .* is full")
	require.ErrorContains(t, w.Barrier(ctx), "is full")
}

func TestDeployAStoppedSchedulerGivesWay(t *testing.T) {
	e := local.newJob(t, "PINION_TOKEN=test").soleEtcd()
	e.run()
	first := e.start("server --rank 0 --workers 2 --servers 2")
	first.logs("has been elected")
	second := e.start("server --rank 1 --workers 2 --servers 2")
	ctx, cancel := context.WithTimeout(t.Context(), e.patience)
	defer cancel()
	var joining errgroup.Group
	workers := make([]*kv.Worker, 2)
	for rank := range workers {
		joining.Go(func() (err error) {
			if workers[rank], err = kv.Join(ctx, kv.Config{Etcd: kvetcd.Dial, Scheduler: e.addr, Token: "test", Providers: all.Providers()}); err == nil {
				t.Cleanup(func() { assert.NoError(t, workers[rank].Close()) })
			}
			return err
		})
	}
	require.NoError(t, joining.Wait())
	first.signal(syscall.SIGSTOP)
	second.logs("has been elected")
	first.signal(syscall.SIGCONT)
	for range 100 {
		require.NoError(t, together(workers, func(w *kv.Worker) error { return w.Barrier(ctx) }))
	}
	e.write("in.npy", ramp("tensor", 100, 1))
	e.start("push in.npy").succeeds()
	assert.Equal(t, 2, e.status().Present)
}

func TestDeployEveryAddressIsTriedInEtcd(t *testing.T) {
	amongHosts(t, func(j *job) {
		j.program("etcd", "--listen-client-urls", "http://[::]:2379", "--advertise-client-urls", "http://10.1.0.1:2379").launch()
		crossFamilies(j, func(host string) string { return "etcd://" + host })
	})
}
