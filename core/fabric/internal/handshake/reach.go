package handshake

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/internal/oserr"
	"github.com/pinion-ps/pinion/core/socket"
)

// A host may have many addresses, of which some drop packets and some lead to another machine. The
// first gets a head start, so that a job in which it works makes one connection for each pair. Then
// all others are tried at once, and the first at which the right process proves the token is kept.
const (
	connectHeadStart = 250 * time.Millisecond
	proofHeadStart   = 2 * time.Second // once it has connected, since a listener is slow while a large job starts

	maxCandidates = 64
)

// A Target is a process to dial.
type Target struct {
	Addrs    []string // best first
	Identity string   // or empty, for whoever listens there
	Remedy   string   // for when no address leads to it
}

var errElsewhere = core.Errorf(core.ErrPeerLost, "another process listens there")

// An attempt is the start of a handshake at one address.
type attempt struct {
	name, addr string // the host as it was given, and what that resolved to
	cancel     context.CancelFunc

	*bootstrap
	end func() // of a bootstrap that has been authenticated
	err error
}

// attempts has one for each address of each name. That of a name which does not resolve has already failed.
func (h *Host) attempts(ctx context.Context, to Target) (all []*attempt) {
	addrs := slices.Clone(to.Addrs)
	if to.Identity == h.Identity { // Not every NAT lets a host reach itself at its outer address.
		h.mu.Lock()
		for _, l := range h.listeners {
			addrs = append(addrs, l.Addr().String())
		}
		h.mu.Unlock()
	}
	for _, addr := range addrs {
		host, port, _ := net.SplitHostPort(addr) // Dialling says what is malformed.
		if _, err := netip.ParseAddr(host); host == "" || err == nil {
			all = append(all, &attempt{name: host, addr: addr})
			continue
		}
		ips, err := net.DefaultResolver.LookupHost(ctx, host)
		if err != nil {
			all = append(all, &attempt{addr: addr, err: &net.OpError{Op: "dial", Net: "tcp", Err: err}})
		}
		for _, ip := range ips {
			all = append(all, &attempt{name: host, addr: net.JoinHostPort(ip, port)})
		}
	}
	return all[:min(len(all), maxCandidates)]
}

// reach returns the attempt that has authenticated the target. The caller calls its end and its cancel.
func (h *Host) reach(ctx context.Context, to Target) (*attempt, error) {
	all := h.attempts(ctx, to)
	ended, started := make(chan *attempt, len(all)), 0
	headStart := time.NewTimer(connectHeadStart)
	defer headStart.Stop()
	start := func(upTo int) {
		for ; started < upTo; started++ {
			a := all[started]
			var own context.Context
			own, a.cancel = context.WithCancel(ctx)
			go func() {
				if a.err == nil {
					a.err = a.run(own, h, to.Identity, func() { headStart.Reset(proofHeadStart) })
				}
				ended <- a
			}()
		}
	}
	start(1)
	var decided *attempt
	for count := 0; count < started; {
		select {
		case <-headStart.C:
		case a := <-ended:
			count++
			// With no identity to look for, whoever answers is the target, even if it then refuses.
			if decided == nil && (a.err == nil || to.Identity == "" && turnedAway(a.err)) {
				decided = a
			}
		}
		if decided == nil {
			start(len(all))
			continue
		}
		for _, a := range all[:started] {
			if a != decided {
				a.cancel()
			}
		}
	}
	for _, a := range all[:started] {
		if a != decided && a.err == nil {
			a.end()
		}
		if a != decided || a.err != nil {
			a.cancel()
		}
	}
	if decided == nil {
		return nil, unreachable(all, to.Remedy)
	}
	return decided, decided.err
}

func (a *attempt) run(ctx context.Context, h *Host, identity string, connected func()) error {
	dialer := net.Dialer{Control: func(_, _ string, c syscall.RawConn) error {
		return c.Control(func(fd uintptr) { socket.MarkCloseOnFork(int(fd)) })
	}}
	conn, err := dialer.DialContext(ctx, "tcp", a.addr)
	if err != nil {
		return cmp.Or(context.Cause(ctx), oserr.WithRemedy(err))
	}
	connected()
	a.bootstrap = h.newBootstrap(conn, true)
	a.serverName, a.end = a.name, a.watch(ctx, h.timeout, errNoAnswer(h.timeout))
	if a.Local == a.Remote {
		// Dialling a free local port again and again ends with TCP connecting it to itself.
		err = &net.OpError{Op: "dial", Net: "tcp", Addr: conn.RemoteAddr(), Err: unix.ECONNREFUSED}
	} else {
		err = a.explain(a.authenticate(identity))
	}
	if err != nil {
		a.end()
	}
	return err
}

// turnedAway reports whether a Pinion process has answered, and differs from this one in its settings.
func turnedAway(err error) bool {
	return errors.Is(err, core.ErrAuth) || errors.Is(err, core.ErrVersion) || errors.Is(err, core.ErrRefused)
}

// unreachable lists how each attempt failed. One that knows more than that the address is wrong supplies the remedy.
func unreachable(all []*attempt, remedy string) error {
	if len(all) == 1 && remedy == "" {
		return all[0].err
	}
	var failures []error
	var texts []string
	for _, a := range all {
		text, own, _ := strings.Cut(a.err.Error(), "\n")
		if turnedAway(a.err) || errors.Is(a.err, unix.EMFILE) {
			remedy = own
		}
		if len(all) > 1 {
			text = a.addr + ": " + strings.TrimPrefix(text, "dial tcp "+a.addr+": ")
		}
		failures, texts = append(failures, a.err), append(texts, text)
	}
	if len(all) > 1 {
		texts[0] = "none of its addresses works: " + texts[0]
	}
	return core.Errorf(errors.Join(failures...), "%s", strings.Join(texts, "; ")).Fix("%s", remedy)
}
