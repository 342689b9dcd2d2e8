package main

import (
	"bytes"
	"encoding/binary"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// hosts is a network around the test's own process, which is its router:
//
//	dual   10.1.0.2, fd01::2 and the public 203.0.113.2. Before them come 172.17.0.1, as on docker0, and two addresses that drop packets.
//	four   10.2.0.2, and a 172.17.0.1 of its own
//	six    fd03::2
//	apart  10.4.0.2, with a route only to the router
const hosts = `
	mount -t tmpfs none /run; ip link set lo up
	echo 1 >/proc/sys/net/ipv4/ip_forward; echo 1 >/proc/sys/net/ipv6/conf/all/forwarding; echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
	for host in dual four six apart; do
		ip netns add $host; ip netns exec $host sh -c 'echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad'
		ip link add name $host type veth peer name eth0 netns $host; ip link set dev $host up
		ip -n $host link set lo up; ip -n $host link set eth0 up
	done
	cable() { ip addr add $2"1"/$3 dev $1; ip -n $1 addr add $2"2"/$3 dev eth0; }
	for address in 172.17.0.1 10.1.0.8 10.1.0.9; do ip -n dual addr add $address/32 dev lo; done
	ip -n four addr add 172.17.0.1/32 dev lo
	cable dual 10.1.0. 24; cable dual fd01:: 64; cable dual 203.0.113. 24; cable four 10.2.0. 24; cable six fd03:: 64; cable apart 10.4.0. 24
	for dead in 10.1.0.8 10.1.0.9; do ip neigh add $dead lladdr 02:00:00:00:00:01 dev dual; done
	ip -n dual route add default via 10.1.0.1; ip -n dual route add default via fd01::1
	ip -n four route add default via 10.2.0.1; ip -n six route add default via fd03::1
`

const amongHostsVariable = "KVSERVER_TEST_AMONG_HOSTS"

// amongHosts runs a test in a process of its own, which is the router of the network above and reaches nothing else.
func amongHosts(t *testing.T, test func(j *job)) { within(t, hosts, test) }

func within(t *testing.T, network string, test func(j *job)) {
	if os.Getenv(amongHostsVariable) != "" {
		// No call can afford to wait out a dead address.
		test(local.newJob(t, "PINION_TOKEN="+testToken, "PINION_PEER_TIMEOUT=10m", "PATH="+os.Getenv("PATH")))
		return
	}
	t.Parallel()
	const built = "the network is built"
	router := exec.CommandContext(t.Context(), "unshare", "--map-root-user", "--net", "--mount",
		"sh", "-ec", network+"echo "+built+`; exec "$0" -test.v -test.run "^$1\$"`, testBinary(t), t.Name())
	router.Env = append(os.Environ(), amongHostsVariable+"=1", "PATH="+os.Getenv("PATH")+":/usr/sbin:/sbin")
	router.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	text, err := router.CombinedOutput()
	if !strings.Contains(string(text), built) {
		t.Skipf("this test needs user namespaces, ip, veth and IPv6: %v: %s", err, text)
	}
	require.NoError(t, err, "%s", text)
	require.Contains(t, string(text), "--- PASS: "+t.Name())
}

// on gives the job as a host sees it, with the scheduler at an address.
func (j *job) on(host, scheduler string) *job {
	there := *j
	there.under, there.env = []string{"ip", "netns", "exec", host}, append(slices.Clip(j.env), "PINION_SCHEDULER="+scheduler)
	return &there
}

// crossFamilies has two servers, of which one joins over IPv6 and the other has only IPv4, serve a client with only IPv4.
func crossFamilies(j *job, scheduler func(host string) string) {
	four := j.on("four", scheduler("10.2.0.1"))
	stranger := j.on("four", "").start("serve --listen 172.17.0.1:9000") // It has the job's name and token.
	stranger.addr()
	sized := "server --streams 2"
	if strings.HasPrefix(scheduler(""), "etcd:") {
		sized += " --workers 1 --servers 2"
	}
	first := j.on("dual", scheduler("[fd01::1]")).start("%s --rank 0 --listen :9000 --data data", sized)
	second := four.start("%s --rank 1 --data data", sized)
	first.addr()
	assert.Regexp(j.t, `^10\.2\.0\.2:\d+$`, second.addr())

	j.write("in.npy", ramp("tensor", 1<<18, 1))
	push := four.start("push --provider tcp --streams 2 in.npy")
	push.succeeds()
	assert.NotContains(j.t, push.stderr.String(), "WARN")
	four.start("pushpull in.npy -o sum.npy").succeeds()
	j.holds("sum.npy", ramp("tensor", 1<<18, 1))
	four.start("checkpoint").succeeds() // The servers dial each other.
	assert.NotContains(j.t, first.stderr.String()+stranger.stderr.String(), "WARN")
}

func TestAClientTriesEveryAddressOfAServer(t *testing.T) {
	amongHosts(t, func(j *job) {
		j.start("scheduler --listen :7070 --workers 1 --servers 2").addr()
		crossFamilies(j, func(host string) string { return host + ":7070" })
		j.on("apart", "10.4.0.1:7070").start("push in.npy").
			fails(`connect to server \d: none of its addresses works: .*172\.17\.0\.1:\d+: connect: network is unreachable`, `\n.*--listen.*--advertise`)
	})
}

func TestAServerOffersBothFamiliesUnlessItIsToldOtherwise(t *testing.T) {
	amongHosts(t, func(j *job) {
		j.write("in.npy", ramp("tensor", 100, 1))
		for flags, reachedOverIPv6 := range map[string]bool{"": true, "--interface eth0": true, "--advertise 10.1.0.2": false, "--interface 10.1.0.2": false} {
			_, port, err := net.SplitHostPort(j.start("scheduler --listen :0 --workers 1 --servers 1").addr())
			require.NoError(t, err)
			j.on("dual", "10.1.0.1:"+port).start("server %s", flags).addr()
			j.on("four", "10.2.0.1:"+port).start("push in.npy").succeeds()
			if push := j.on("six", "[fd03::1]:"+port).start("push in.npy"); reachedOverIPv6 {
				push.succeeds()
			} else {
				push.fails(`server 0 at 10\.1\.0\.2:\d+: .*network is unreachable\n.*--advertise`)
			}
		}
	})
}

func TestAServerWithNoTokenOpensNoPublicPort(t *testing.T) {
	amongHosts(t, func(j *job) {
		j.env = append(j.env, "PINION_AUTH=off")
		scheduler := j.start("scheduler --listen 10.4.0.1:0 --workers 1 --servers 1").addr()
		j.on("dual", scheduler).start("server").addr()
		client := j.on("apart", scheduler).start("checkpoint")
		client.fails(`10\.1\.0\.2:`, `\[fd01::2\]:`)
		assert.NotContains(t, client.stderr.String(), "203.0.113.2")
	})
}

// nat passes connections at a host of the router on to target, as its own, and records what they carry.
func nat(t testing.TB, host, target string) (addr string, seen *output) {
	outer, err := net.Listen("tcp", host+":0")
	require.NoError(t, err)
	var running sync.WaitGroup
	t.Cleanup(func() { assert.NoError(t, outer.Close()); running.Wait() })
	seen = new(output)
	pass := func(to, from net.Conn) {
		_, _ = io.Copy(io.MultiWriter(seen, to), from) // It ends when either does.
		_ = to.Close()
	}
	running.Go(func() {
		for caller, err := outer.Accept(); err == nil; caller, err = outer.Accept() {
			if inner, err := net.Dial("tcp", target); assert.NoError(t, err) {
				running.Go(func() { pass(caller, inner) })
				running.Go(func() { pass(inner, caller) })
			}
		}
	})
	return outer.Addr().String(), seen
}

func TestTCPWithAPublicAddressIsEncrypted(t *testing.T) {
	amongHosts(t, func(j *job) {
		const telltale = "a key that can be read"
		j.write("in.safetensors", ramp(telltale, 1<<18, 1))
		for _, c := range []struct {
			name, dialled, server, flags string
			clear                        bool
		}{
			{"neither side sees one", "10.2.0.1", "10.1.0.2", "", true},
			{"only the client sees one", "203.0.113.1", "10.1.0.2", "", false},
			{"only the server sees one", "10.2.0.1", "203.0.113.2", "", false},
			{"it is turned off", "203.0.113.1", "203.0.113.2", "--tls=off", true},
		} {
			addr, seen := nat(j.t, c.dialled, j.on("dual", "").start("serve --listen %s:0 %s", c.server, c.flags).addr())
			four := j.on("four", addr)
			four.start("push %s in.safetensors", c.flags).succeeds()
			assert.Equal(t, c.clear, strings.Contains(seen.String(), telltale), c.name)
			assert.Equal(t, c.clear, strings.Contains(seen.String(), `"role":"client"`), c.name)
			if !c.clear {
				four.start("status --tls=off").fails("public address is encrypted", "--tls=off")
			}
		}
	})
}

// overheard runs f, and reports whether the router meanwhile saw a packet with these bytes.
func overheard(t testing.TB, wanted []byte, f func()) (heard bool) {
	all := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, int(all))
	require.NoError(t, err)
	tap := os.NewFile(uintptr(fd), "tap")
	var listening sync.WaitGroup
	listening.Go(func() {
		packet := make([]byte, 1<<16)
		for n, err := tap.Read(packet); err == nil && !heard; n, err = tap.Read(packet) {
			heard = bytes.Contains(packet[:n], wanted)
		}
	})
	f()
	require.NoError(t, tap.Close())
	listening.Wait()
	return heard
}

func TestFurtherStreamsAreEncryptedToo(t *testing.T) {
	amongHosts(t, func(j *job) {
		const telltale = "16 bytes in view"
		in := ramp("tensor", 1<<21, 1)
		copy(in.data, strings.Repeat(telltale, len(in.data)/len(telltale)))
		j.write("in.npy", in)
		for host, clear := range map[string]bool{"10.1.0.2": true, "203.0.113.2": false} {
			four := j.on("four", j.on("dual", "").start("serve --listen %s:0 --streams 3", host).addr())
			assert.Equal(t, clear, overheard(t, []byte(telltale), func() {
				worker := four.start("pushpull --streams 3 in.npy -o sum.npy")
				worker.succeeds()
				assert.NotContains(t, worker.stderr.String(), "WARN")
			}), host)
			j.holds("sum.npy", in)
		}
	})
}
