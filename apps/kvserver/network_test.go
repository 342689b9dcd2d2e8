package main

import (
	"fmt"
	"net"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestHostNamesAndIPv6(t *testing.T) {
	for _, c := range []struct{ name, host, serverFlags, advertised string }{
		{"IPv6", "[::1]", "", `\[::1\]:\d+`},
		{"a host name", "localhost", "--listen localhost:0 --advertise localhost", `localhost:\d+`},
		{"another address than it listens on", "127.0.0.1", "--listen :0 --advertise 127.0.0.3", `127.0.0.3:\d+`},
		{"a bare IPv6 address", "127.0.0.1", "--advertise ::1", `\[::1\]:\d+`},
		{"a subnet", "127.0.0.1", "--interface ::1/128", `\[::1\]:\d+`},
	} {
		t.Run(c.name, func(t *testing.T) {
			j := local.newJob(t)
			j.services = []*process{j.start("scheduler --listen %s:0 --workers 2 --servers 1", c.host)}
			_, port, err := net.SplitHostPort(j.services[0].addr())
			require.NoError(t, err)
			j.meetAt(c.host + ":" + port)
			j.services = append(j.services, j.start("server %s", c.serverFlags))
			j.dense(1 << 20)
			for rank, r := range j.round("--provider shm in.npy -o sum0.npy", "--provider tcp in.npy -o sum1.npy") {
				assert.Equal(t, localProviders[rank:][:1], r.Providers)
				j.holdsDense(fmt.Sprintf("sum%d.npy", rank), 1<<20, 2)
			}
			assert.Regexp(t, `"addr":"`+c.advertised, j.start("status --json").succeeds())
			j.down()
		})
	}
}

func TestAWrongInterfaceListsTheRightOnes(t *testing.T) {
	local.newJob(t).start("serve --listen 127.0.0.1:0 --interface lo,nic9").fails(`"nic9"`, `give --interface one of: .*127.0.0.0/8.*\blo\b`)
}

func TestPinningKeepsWithinTheAllowedCPUs(t *testing.T) {
	var allowed unix.CPUSet
	require.NoError(t, unix.SchedGetaffinity(0, &allowed))
	first := 0
	for !allowed.IsSet(first) {
		first++
	}
	for _, c := range []struct {
		cpus, warning string
		count         int
	}{{fmt.Sprint(first, ",1023"), "they are left out", 1}, {"1023", "--cpus is ignored", allowed.Count()}} {
		j := local.newJob(t, "PINION_CPUS="+c.cpus).up(1, 1)
		j.services[0].logs(c.warning)
		threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", j.services[0].cmd.Process.Pid))
		require.NoError(t, err)
		for _, thread := range threads {
			var id int
			var set unix.CPUSet
			_, err = fmt.Sscan(thread.Name(), &id)
			require.NoError(t, err)
			require.NoError(t, unix.SchedGetaffinity(id, &set))
			assert.Equal(t, c.count, set.Count())
			assert.True(t, set.IsSet(first))
		}
		j.down()
	}
}
