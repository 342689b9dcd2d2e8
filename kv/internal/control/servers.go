package control

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"strings"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

const unreachableRemedy = "if that server runs, open its port in any firewall, or give it an address that this host reaches: " +
	"--listen says where it listens, and --advertise what others dial"

// DialServer connects to a server at whichever of its addresses leads to it from here.
func (m *Member) DialServer(ctx context.Context, at wire.ServerAddr, opts fabric.DialOptions) (*fabric.Peer, error) {
	addrs := m.serverAddrs(at.Addr)
	opts.Others, opts.Identity, opts.Remedy = addrs[1:], at.ID, unreachableRemedy
	peer, err := m.Node.Dial(ctx, addrs[0], opts)
	if errors.Is(err, core.ErrRefused) && strings.Contains(err.Error(), wire.ErrStopping.Error()) {
		err = core.Errorf(core.ErrPeerLeft, "%v", err)
	}
	return peer, err
}

// ServerAddr is the first of the addresses that a server gave the scheduler.
func (m *Member) ServerAddr(offer string) string { return m.serverAddrs(offer)[0] }

func (m *Member) serverAddrs(offer string) []string {
	_, scheduler, _ := m.Transport.Route()
	return complete(offer, scheduler)
}

// complete turns a server's offer into at least one address, each only once; see [wire.ServerState].
func complete(offer string, scheduler netip.AddrPort) (addrs []string) {
	seen := map[string]bool{}
	for addr := range strings.FieldsSeq(offer) {
		host, port, err := net.SplitHostPort(addr)
		switch ip, _ := netip.ParseAddr(host); {
		case addr == wire.SchedulersAddr:
			addr = scheduler.String()
		case err == nil && host == "":
			addr = net.JoinHostPort(scheduler.Addr().String(), port)
		case ip.Zone() != "" && scheduler.Addr().Zone() != "":
			// That zone is the name that the server's own host has for the link, which means nothing here.
			addr = net.JoinHostPort(ip.WithZone(scheduler.Addr().Zone()).String(), port)
		}
		if !seen[addr] {
			seen[addr], addrs = true, append(addrs, addr)
		}
	}
	if addrs == nil {
		return []string{scheduler.String()}
	}
	return addrs
}
