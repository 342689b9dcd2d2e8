package mesh

import (
	"context"
	"fmt"
	"hash/crc32"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/kv/internal/process"
)

// A Card is what the other ranks know of one.
type Card struct {
	Identity string   `json:"identity,omitempty"`
	Addrs    []string `json:"addrs"`
	Loopback string   `json:"loopback,omitempty"` // for ranks of the same host, if it listens there
	Host     string   `json:"host,omitempty"`

	// Cores is the same for the ranks of a host that may run on the same ones.
	Cores uint32 `json:"cores,omitempty"`

	// Shares is true if it may use shared memory.
	Shares bool `json:"shares,omitempty"`
}

// maxAddrs keeps a card short on a host with many interfaces.
const maxAddrs = 16

func cores() uint32 {
	var set unix.CPUSet
	_ = unix.SchedGetaffinity(0, &set) // If that fails, the ranks count as sharing them.
	return crc32.ChecksumIEEE(fmt.Append(nil, set))
}

// neighbours counts the ranks that run on this one's cores, itself included.
func (m *Mesh) neighbours() (count int) {
	own := &m.Cards[m.Self]
	for i := range m.Cards {
		if m.Cards[i].Host == own.Host && m.Cards[i].Cores == own.Cores {
			count++
		}
	}
	return count
}

func (c *Card) addrsFrom(host string) []string {
	if c.Host == host && c.Loopback != "" {
		return []string{c.Loopback}
	}
	return c.Addrs
}

// Addresses say where a rank listens, and how others reach it. Package kv documents them.
type Addresses struct{ Listen, Advertise, Interface string }

// listen makes this rank's card. route, if valid, is its address on the way to rank 0.
func (m *Mesh) listen(ctx context.Context, a Addresses, route netip.Addr, shares bool) (Card, error) {
	card := Card{Identity: m.Node.Identity(), Host: process.Host(), Cores: cores(), Shares: shares}
	hosts, err := process.InterfaceAddrs(a.Interface)
	if err != nil {
		return card, err
	}
	listen := m.Reachable(ctx, a.Listen)
	switch {
	case listen != "":
	case len(hosts) == 1 && a.Advertise == "":
		listen = netip.AddrPortFrom(hosts[0], 0).String()
	default:
		listen = ":0"
	}
	at, err := m.Node.Listen(ctx, listen, m.accept)
	if err != nil {
		return card, err
	}
	port := strconv.Itoa(int(at.Port()))
	switch {
	case !at.Addr().IsUnspecified():
		hosts = []netip.Addr{at.Addr()}
	case len(hosts) == 0:
		card.Loopback, hosts = net.JoinHostPort("127.0.0.1", port), process.HostAddrs(route)
	}
	for _, host := range hosts[:min(len(hosts), maxAddrs)] {
		card.Addrs = append(card.Addrs, net.JoinHostPort(host.String(), port))
	}
	switch _, _, noPort := net.SplitHostPort(a.Advertise); {
	case noPort == nil:
		card.Addrs = []string{a.Advertise}
	case a.Advertise != "":
		card.Addrs = []string{net.JoinHostPort(strings.Trim(a.Advertise, "[]"), port)}
	case len(card.Addrs) == 0:
		card.Addrs = []string{card.Loopback}
	}
	return card, nil
}

// local reports whether only processes of its own host can reach the rank.
func (c *Card) local() bool {
	at, err := netip.ParseAddrPort(c.Addrs[0])
	return c.Loopback == "" && err == nil && at.Addr().IsLoopback()
}
