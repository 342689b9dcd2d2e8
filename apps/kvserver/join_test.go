package main

import (
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestRolesStartInAnyOrder(t *testing.T) {
	for _, order := range []string{"wsS", "wSs", "swS", "sSw", "Sws", "Ssw"} { // worker, server, Scheduler
		t.Run(order, func(t *testing.T) {
			t.Parallel()
			j := local.newJob(t)
			j.meetAt(vacantAddr(t))
			j.write("in.npy", ramp("tensor", 100, 1))
			var workers []*process
			for i, role := range order {
				var p *process
				switch role {
				case 'w':
					workers = j.workers(each(2, "in.npy -o sum#.npy")...)
					p = workers[0]
				case 's':
					p = j.start("server")
				case 'S':
					p = j.start("scheduler --listen %s --workers 2 --servers 1", j.addr)
				}
				if role != 'w' {
					j.services = append(j.services, p)
				}
				// Each role has started before the next does.
				if i < len(order)-1 {
					p.watch("it started", func() bool { return p.stdout.String()+p.stderr.String() != "" })
				}
			}
			for rank, p := range workers {
				p.succeeds()
				j.holds(fmt.Sprintf("sum%d.npy", rank), ramp("tensor", 100, 2))
			}
			j.down()
		})
	}
}

func TestTwoJobsOnOneHostDoNotMeet(t *testing.T) {
	a := local.newJob(t, "PINION_TOKEN=shared", "PINION_JOB=a").up(2, 1)
	b := local.newJob(t, "PINION_TOKEN=shared", "PINION_JOB=b").up(2, 1)
	a.write("in.npy", ramp("tensor", 100_000, 1))
	b.write("in.npy", ramp("tensor", 100_000, 10))
	firsts := []*process{a.start("pushpull in.npy -o sum.npy"), b.start("pushpull in.npy -o sum.npy")}
	b.start("pushpull --scheduler %s in.npy -o stray.npy", a.addr).fails(`job "a"`, `job "b"`)
	for _, p := range append(firsts, a.start("pushpull in.npy -o /dev/null"), b.start("pushpull in.npy -o /dev/null")) {
		p.succeeds()
	}
	a.holds("sum.npy", ramp("tensor", 100_000, 2))
	b.holds("sum.npy", ramp("tensor", 100_000, 20))
	a.start("push in.npy").succeeds()
	b.start("pull --key tensor -o stored.npy").fails("unknown key")
}

func TestPortInUse(t *testing.T) {
	j := local.newJob(t).up(1, 1)
	for _, command := range []string{"serve", "scheduler --workers 1 --servers 1", "server"} {
		j.start("%s --listen %s", command, j.addr).fails(j.addr, "in use")
	}
	j.down()
}

func TestNameThatDoesNotResolve(t *testing.T) {
	const name = "no..such.invalid" // It is malformed, so no name server is asked.
	j := local.newJob(t)
	j.start("status --scheduler %s:7070 --join-timeout 500ms", name).fails(name, "does not resolve")
	j.start("serve --listen %s:7070", name).fails(name, "does not resolve")
}

func TestRoleThatNeverJoins(t *testing.T) {
	const worker = "pushpull --rank 0 in.npy -o sum.npy --join-timeout 3s"
	run := func(name string, test func(j *job)) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			j := local.newJob(t)
			j.write("in.npy", ramp("tensor", 3, 1))
			test(j)
			assert.Equal(t, []string{"in.npy"}, j.names())
		})
	}
	run("scheduler", func(j *job) {
		j.meetAt(vacantAddr(j.t))
		for _, p := range []*process{j.start(worker), j.start("status --join-timeout 3s"), j.start("push in.npy --join-timeout 3s")} {
			p.fails("gave up on the scheduler", j.addr)
			p.logs("waiting for the scheduler")
		}
	})
	run("server", func(j *job) {
		j.meetAt(j.start("scheduler --listen 127.0.0.1:0 --workers 1 --servers 2").addr())
		server := j.start("server --rank 0")
		server.logs("waiting for the scheduler and all servers")
		assert.Regexp(j.t, `\n1 +absent`, j.start("status").succeeds())
		for _, p := range []*process{j.start(worker), j.start("pull -o out.npy --join-timeout 3s")} {
			p.fails("never joined: server 1\n")
			p.logs("waiting for the scheduler")
		}
		server.signal(syscall.SIGTERM)
		server.succeeds()
	})
	run("server, as the scheduler sees it", func(j *job) {
		j.start("scheduler --listen 127.0.0.1:0 --workers 1 --servers 1 --join-timeout 100ms").fails("never joined: server 0")
	})
	run("worker", func(j *job) {
		j.up(3, 1).start(worker).fails("never joined: worker 1, worker 2")
		j.down()
	})
}

func TestRankTakenTwice(t *testing.T) {
	j := local.newJob(t).up(2, 2)
	j.write("in.npy", ramp("tensor", 3, 1))
	j.services[1].addr()
	j.start("server --rank 1").fails("server rank 1 is already taken")
	first := j.start("pushpull --rank 0 in.npy -o sum.npy")
	j.until("the first worker", func() bool { return j.status().Waiting == 1 })
	j.start("pushpull --rank 0 in.npy -o other.npy").fails("worker rank 0 is already taken")
	j.start("pushpull --rank 2 in.npy -o other.npy").fails("no worker rank 2")
	assert.Contains(t, j.start("pushpull --rank 01 in.npy -o other.npy").succeeds(), "worker 1 of 2")
	first.succeeds()
	j.holds("sum.npy", ramp("tensor", 3, 2))
}

func TestWrongToken(t *testing.T) {
	j := local.newJob(t).up(1, 1)
	token := j.path(".config/pinion/token")
	info, err := os.Stat(token)
	require.NoError(t, err)
	assert.Equal(t, os.FileMode(0o600), info.Mode())

	stranger := local.newJob(t)
	stranger.meetAt(j.addr)
	stranger.write("in.npy", ramp("tensor", 3, 1))
	stranger.start("push in.npy").fails("token differs", "PINION_TOKEN", "--token-file")
	stranger.start("push in.npy --auth off").fails("--auth off")
	j.start("pull --key tensor -o out.npy").fails("unknown key")
	stranger.start("push in.npy --token-file %s", token).succeeds()
}

// otherVersion is how a later release would greet.
const otherVersion = "PINION\x63\x00"

func TestAnotherProtocolVersion(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	var peer sync.WaitGroup
	defer peer.Wait()
	defer func() { assert.NoError(t, l.Close()) }()
	peer.Go(func() {
		if conn, err := l.Accept(); assert.NoError(t, err) {
			_, err = io.WriteString(conn, otherVersion)
			assert.NoError(t, err)
			_, _ = io.Copy(io.Discard, conn) // until the command hangs up
			assert.NoError(t, conn.Close())
		}
	})
	local.newJob(t).start("status --scheduler %s", l.Addr()).fails("version 99", `version \d\b`)
}

func TestStrangersDoNotDisturbAJob(t *testing.T) {
	j := local.newJob(t).up(2, 2)
	j.write("in.npy", ramp("tensor", 100_000, 1))
	first := j.start("pushpull in.npy -o sum.npy")
	for _, service := range j.services {
		for _, words := range []string{"", "PIN", "GET / HTTP/1.1\r\nHost: pinion\r\n\r\n", otherVersion} {
			conn, err := net.Dial("tcp", service.addr())
			require.NoError(t, err)
			t.Cleanup(func() { assert.NoError(t, conn.Close()) })
			_, err = io.WriteString(conn, words)
			require.NoError(t, err)
		}
		service.logs("version 99")
	}
	j.start("pushpull in.npy -o /dev/null").succeeds()
	first.succeeds()
	j.holds("sum.npy", ramp("tensor", 100_000, 2))
	j.down()
}

// refusesToStart checks that each role that moves tensors fails at once, with no scheduler to wait for, and never says that it is ready.
func (j *job) refusesToStart(cause string) {
	j.write("in.npy", ramp("tensor", 3, 1))
	for _, command := range []string{"serve --listen 127.0.0.1:0", "server", "push in.npy", "pushpull in.npy -o sum.npy"} {
		p := j.prepare("%s", command)
		p.cmd.Env = append(slices.Clone(j.env), "PINION_SCHEDULER="+vacantAddr(j.t))
		p.launch()
		p.fails("no allowed provider works", cause)
		assert.Empty(j.t, p.stdout.String())
		assert.NotRegexp(j.t, "msg=(listening|serving)", p.stderr.String())
	}
}

func TestAProcessWithNoProviderThatWorksDoesNotStart(t *testing.T) {
	j := local.newJob(t, "PINION_PROVIDER=ibverbs", "PINION_PIN_BUDGET=0") // That holds on a host with a card too.
	j.refusesToStart("ibverbs: ")

	// The scheduler and status move no tensor, and a process with one provider that works goes on.
	j.meetAt(j.start("scheduler --listen 127.0.0.1:0 --workers 1 --servers 1").addr())
	server := j.start("server --provider shm,ibverbs")
	server.addr()
	server.logs("some allowed providers cannot work")
	j.start("status").succeeds()

	j = local.newJob(t, "PINION_PROVIDER=broken")
	j.writeScript("broken", "echo no card >&2; exit 1")
	j.env = append(j.env, "PINION_PLUGIN_DIR="+j.dir)
	j.refusesToStart("no card")
}
