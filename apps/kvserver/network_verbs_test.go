//go:build verbs

package main

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// shell changes the guest.
func shell(t testing.TB, format string, args ...any) {
	t.Helper()
	out, err := exec.Command("sh", "-ec", fmt.Sprintf(format, args...)).CombinedOutput()
	require.NoError(t, err, "%s", out)
}

// addCard makes the device cardN on the interface netN, with a subnet and a cable of
// its own. The other end of the cable is farN.
func addCard(t testing.TB, n int) {
	shell(t, `ip link add net%[1]d mtu 4200 type veth peer name far%[1]d mtu 4200
		ip addr add 198.18.%[1]d.1/24 dev net%[1]d; ip link set far%[1]d up; ip link set net%[1]d up`, n)
	t.Cleanup(func() { shell(t, "ip link delete net%d", n) })
	addDevice(t, fmt.Sprint("card", n), fmt.Sprint("net", n))
}

func addDevice(t testing.TB, device, netdev string) {
	shell(t, "rdma link add %s type rxe netdev %s; chmod a+rw /dev/infiniband/*", device, netdev)
	t.Cleanup(func() { shell(t, "[ ! -e /sys/class/infiniband/%[1]s ] || rdma link delete %[1]s", device) })
}

func packets(t testing.TB, device string) int { return counter(t, device, "rcvd_pkts") }

func counter(t testing.TB, device, name string) (n int) {
	text, err := os.ReadFile("/sys/class/infiniband/" + device + "/ports/1/hw_counters/" + name)
	require.NoError(t, err)
	_, _ = fmt.Sscan(string(text), &n)
	return n
}

const faultSize = 32 << 20

// pushThrough starts a push that adds, and runs a command in the middle of it. The push
// is held still meanwhile, but not for long: the removal of a device waits for its users.
func (j *job) pushThrough(flags, command string) *process {
	j.dense(faultSize)
	j.start("push --provider tcp in.npy").succeeds()
	p := j.start("push --json %s in.npy", flags)
	p.watch("the transfer", func() bool { return p.read() > 8<<20 })
	p.signal(syscall.SIGSTOP)
	resume := sync.OnceFunc(func() { p.signal(syscall.SIGCONT) })
	defer time.AfterFunc(2*time.Second, resume).Stop()
	defer resume()
	shell(j.t, "%s", command)
	return p
}

// appliedOnce checks that what is stored is twice in.npy.
func (j *job) appliedOnce() {
	j.start("pull --provider tcp -o stored.npy").succeeds()
	j.holdsDense("stored.npy", faultSize, 2)
	j.down()
}

func TestVerbsAsRootATransferSurvives(t *testing.T) {
	for _, c := range []struct{ name, flags, command, cause, provider string }{
		{"the removal of one device", "--provider ibverbs", "rdma link delete card1", "card1", "ibverbs"},
		{"a link that goes down", "--provider ibverbs", "ip link set far2 down; sleep 2", "the port of card2:1 .* went down", "ibverbs"},
		{"the loss of its only link for a while", "--provider ibverbs --interface card1", "ip link set far1 down; sleep 3.5; ip link set far1 up", "card1", "ibverbs"},
		{"the removal of every device", "--provider ibverbs,tcp", "rdma link delete card1 & rdma link delete card2; wait $!", `card\d`, "tcp"},
	} {
		t.Run(c.name, func(t *testing.T) {
			addCard(t, 1)
			addCard(t, 2)
			j := verbsJob(t, "PINION_INTERFACE=card1,card2", "PINION_PEER_TIMEOUT=12s").up(1, 1) // A port is then waited for for 1.5 s.
			p := j.pushThrough(c.flags, c.command)
			assert.Contains(t, p.succeeds(), fmt.Sprintf(`"providers":[%q]`, c.provider))
			assert.Regexp(t, `WARN msg="a link failed.*cause=.*`+c.cause, p.stderr.String())
			j.env = append(j.env, "PINION_INTERFACE=")
			j.appliedOnce()
		})
	}
}

func TestVerbsAsRootAPortThatBlinksIsWaitedFor(t *testing.T) {
	addCard(t, 1)
	j := verbsJob(t).up(1, 1)
	p := j.pushThrough("--provider ibverbs,tcp --interface card1", "ip link set far1 down; sleep 1.5; ip link set far1 up")
	assert.Contains(t, p.succeeds(), `"providers":["ibverbs"]`)
	assert.NotContains(t, p.stderr.String(), "a link failed")
	j.appliedOnce()
}

func TestVerbsAsRootAPairGoesBackToItsCard(t *testing.T) {
	addCard(t, 1)
	j := verbsJob(t, "PINION_PROVIDER=ibverbs,tcp", "PINION_INTERFACE=card1", "PINION_LISTEN=127.0.0.1:0", "PINION_PEER_TIMEOUT=8s").up(1, 1)
	j.sparse("in.npy", endless)
	p := j.workers("in.npy -o /dev/null")[0]
	p.underWay()
	logs := func(pattern string) {
		p.watch(pattern, func() bool { return regexp.MustCompile(pattern).MatchString(p.stderr.String()) })
	}
	shell(t, "ip link set far1 down")
	logs(`a link failed.* provider=tcp`)
	shell(t, "ip link set far1 up")
	logs(`faster links work again.* provider=ibverbs`)
	before := packets(t, "card1")
	p.watch("the transfer", func() bool { return packets(t, "card1") > before+1000 })
}

func TestVerbsAsRootATransferSurvivesSilentLoss(t *testing.T) {
	j := verbsJob(t, "PINION_PEER_TIMEOUT=8s", "PINION_INTERFACE=rxe0").up(1, 1)
	t.Cleanup(func() { shell(t, "tc qdisc del dev rdma1 root") })
	p := j.pushThrough("--provider ibverbs,tcp --interface rxe1", "tc qdisc add dev rdma1 root netem loss 100%")
	assert.Contains(t, p.succeeds(), `"providers":["tcp"]`)
	assert.Regexp(t, `a link failed.*cause=.*rxe\d:1`, p.stderr.String())
	j.appliedOnce()
}

func TestVerbsAsRootWithNoWayLeftTheCallNamesTheDevice(t *testing.T) {
	addCard(t, 1)
	j := verbsJob(t, "PINION_PEER_TIMEOUT=8s").up(1, 1)
	j.pushThrough("--provider ibverbs --interface card1", "rdma link delete card1").
		fails(`lost server 0.*card1`, "no other way to it is left", "nothing was applied")

	// The server has closed the dead device, and takes the next client.
	j.dense(1 << 20)
	j.start("push --provider ibverbs --key next in.npy").succeeds()
	j.down()
}

func TestVerbsAsRootTheDataFindsItsOwnWay(t *testing.T) {
	addCard(t, 1)
	shell(t, "ip addr add 198.19.0.1/24 dev net1 label net1:0; ip addr add fd00:18::1/64 dev net1 nodad")
	j := verbsJob(t, card("CARD_LOG=1")...)
	j.host = "127.0.0.1" // as a management network, which has no card
	j.up(1, 1).dense(4 << 20)
	push := func(flags string) string {
		p := j.start("push --set --log-level debug %s in.npy", flags)
		p.succeeds()
		return p.stderr.String()
	}
	for name, port := range map[string]string{
		"net1:0": "card1:1 (RoCE v2 198.19.0.1)", "198.18.0.0/16": "card1:1 (RoCE v2 198.18.1.1)", "fd00:18::/64": "card1:1 (RoCE v2 fd00:18::1)",
	} {
		assert.Contains(t, push("--interface "+name), `port="`+port, name)
	}
	j.start("push --interface net9 in.npy").fails("one of: .*198.19.0.0/24, .*card1, card1:1, .*net1, net1:0")
	assert.Contains(t, push("--traffic-class 106 --service-level 3"), "card: traffic class 106, service level 3, MTU 4096")
	j.down()
}

func TestVerbsAsRootPairsAreTriedAndTheSmallerMTUIsTaken(t *testing.T) {
	// A card that claims the subnet of the others, and is connected to nothing.
	addCard(t, 1)
	shell(t, "ip addr add 192.0.2.9/24 dev net1 noprefixroute; ip link set rdma1 mtu 1500")
	t.Cleanup(func() { shell(t, "ip link set rdma1 mtu 4200") })
	j := verbsJob(t, card("CARD_LOG=1", "PINION_INTERFACE=192.0.2.9,rdma1", "PINION_LISTEN=127.0.0.1:0")...).up(1, 1)
	j.dense(1 << 20)
	p := j.start("push --log-level debug --interface rxe0 in.npy")
	p.succeeds()
	assert.Regexp(t, `(?s)some pairs of RDMA ports do not work.*192.0.2.9`, p.stderr.String())
	assert.Contains(t, p.stderr.String(), `peer="RoCE v2 192.0.2.2" mtu=1024`)
	assert.Contains(t, p.stderr.String(), "MTU 1024")
	j.down()
}

func TestVerbsAsRootLargeTransfersAreStriped(t *testing.T) {
	j := verbsJob(t, onlyVerbs)
	before := [2]int{packets(t, "rxe0"), packets(t, "rxe1")}
	j.denseRound(1, 1, 8<<20)
	for i, device := range []string{"rxe0", "rxe1"} {
		assert.Greater(t, packets(t, device)-before[i], 2*(8<<20)/4096/4, "a quarter of the packets, on %s", device)
	}

	shell(t, `ip link add bond1 mtu 4200 type bond mode balance-xor
		for n in 1 2; do ip link add net$n mtu 4200 type veth peer name far$n; ip link set net$n master bond1; ip link set far$n up; done
		ip addr add 198.18.1.1/24 dev bond1; ip link set bond1 up`)
	t.Cleanup(func() { shell(t, "for name in bond1 net1 net2; do ip link delete $name; done") })
	addDevice(t, "card1", "bond1")
	j = verbsJob(t, onlyVerbs, "PINION_INTERFACE=net2").up(1, 1)
	j.dense(4 << 20)
	p := j.start("pushpull --log-level debug in.npy -o sum.npy")
	p.succeeds()
	assert.Equal(t, 2, strings.Count(p.stderr.String(), `connected a queue pair" role=worker rank=0 port="card1:1`))
	j.holdsDense("sum.npy", 4<<20, 1)
	j.down()
}

func TestVerbsAsRootProcessesThatCannotShareMemoryFindOut(t *testing.T) {
	shell(t, `ip netns add other; ip link add near type veth peer name away netns other
		ip addr add 198.18.9.1/24 dev near; ip link set near up; ip -n other addr add 198.18.9.2/24 dev away; ip -n other link set away up
		mount -o remount,size=4k /dev/shm`)
	t.Cleanup(func() { shell(t, "ip link delete near; ip netns delete other; mount -o remount,size=50%% /dev/shm") })
	j := verbsJob(t, "PINION_PROVIDER=shm,tcp", "PINION_TOKEN=test")
	j.host = "198.18.9.1"
	j.up(3, 1).dense(4 << 20)
	asUser := j.under
	var workers []*process
	for rank, under := range [][]string{
		slices.Concat([]string{"ip", "netns", "exec", "other"}, asUser),
		slices.Concat([]string{"unshare", "--ipc", "--mount", "--uts"}, asUser),
		{"setpriv", "--reuid=4242", "--regid=4242", "--clear-groups"},
	} {
		j.under = under
		workers = append(workers, j.start("pushpull in.npy -o sum%d.npy", rank))
	}
	for rank, provider := range []string{"tcp", "shm", "shm"} {
		assert.Contains(t, workers[rank].succeeds(), "over "+provider)
		j.holdsDense(fmt.Sprintf("sum%d.npy", rank), 4<<20, 3)
	}
	assert.Contains(t, workers[0].stderr.String(), "the peer is in another network namespace")
	j.down()
}

func TestVerbsAsRootThePoolFollowsItsCgroup(t *testing.T) {
	shell(t, "cd /sys/fs/cgroup; echo +memory >cgroup.subtree_control; mkdir job; echo 256M >job/memory.max")
	t.Cleanup(func() { shell(t, "rmdir /sys/fs/cgroup/job") })
	j := verbsJob(t, "PINION_PROVIDER=tcp")
	j.under = slices.Concat([]string{"sh", "-c", `echo $$ >/sys/fs/cgroup/job/cgroup.procs; exec /usr/bin/env PATH=/usr/bin "$@"`, "-"}, j.under)
	j.up(1, 1).sparse("in.npy", 300<<20)
	j.start("push in.npy").fails("the limit of 224 MiB", "--pool-limit")
	j.down()
}
