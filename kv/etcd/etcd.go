// Package etcd lets a job meet in etcd, so that it has no single point of failure. Set kv.Config.Etcd to
// [Dial], as package settings does, and give kv.Config.Scheduler as etcd://HOST:PORT,HOST:PORT.
//
// Under /pinion/JOB/, each process keeps its state, which has its rank and its barriers, at
// members/ID under a lease. The servers elect one of themselves, who follows those keys as a
// scheduler would its connections, and answers at updates/ID. Every value is signed with the token.
package etcd

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"crypto/tls"
	"encoding/hex"
	"net"
	"net/netip"
	"net/url"
	"os"
	"strconv"
	"strings"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/backoff"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/control"
)

const defaultPort = "2379"

// CheckURL says what is wrong with an address of etcd.
func CheckURL(text string) error {
	_, _, err := parseURL(text)
	return err
}

func parseURL(text string) (hosts []string, secure bool, err error) {
	scheme, list, _ := strings.Cut(text, "://")
	ok := scheme == "etcd" || scheme == "etcds"
	for host := range strings.SplitSeq(strings.TrimSuffix(list, "/"), ",") {
		address, valid := endpoint(strings.TrimSpace(host))
		hosts, ok = append(hosts, address), ok && valid
	}
	if !ok {
		return nil, false, core.Errorf(core.ErrInvalid, "write etcd's address as etcd://HOST:PORT,HOST:PORT, or with etcds:// for TLS")
	}
	return hosts, scheme == "etcds", nil
}

func endpoint(host string) (address string, ok bool) {
	u, err := url.Parse("//" + host)
	if err != nil || u.Host != host || u.Hostname() == "" || strings.ContainsAny(u.Hostname(), "[]") {
		return "", false
	}
	port := cmp.Or(u.Port(), defaultPort)
	number, err := strconv.ParseUint(port, 10, 16)
	return net.JoinHostPort(u.Hostname(), port), err == nil && number > 0
}

// retries returns the pauses after etcd has failed a request.
func retries() backoff.Backoff {
	return backoff.Backoff{Min: 50 * time.Millisecond, Max: 500 * time.Millisecond}
}

// A store is one job's part of etcd.
type store struct {
	*clientv3.Client
	member *control.Member
	prefix string

	local, remote netip.AddrPort
}

// open takes credentials from the variables that etcdctl reads.
func open(ctx context.Context, m *control.Member) (*store, error) {
	hosts, secure, err := parseURL(m.Scheduler)
	if err != nil {
		return nil, err
	}
	var encryption *tls.Config
	if secure {
		files := transport.TLSInfo{TrustedCAFile: os.Getenv("ETCDCTL_CACERT"), CertFile: os.Getenv("ETCDCTL_CERT"), KeyFile: os.Getenv("ETCDCTL_KEY")}
		if encryption, err = files.ClientConfig(); err != nil {
			return nil, core.Errorf(core.ErrInvalid, "load the certificates for etcd: %w", err).Fix("check ETCDCTL_CACERT, ETCDCTL_CERT and ETCDCTL_KEY")
		}
	}
	s := &store{member: m, prefix: "/pinion/" + url.PathEscape(cmp.Or(m.Job, fabric.DefaultJob)) + "/"}
	user, password, _ := strings.Cut(os.Getenv("ETCDCTL_USER"), ":")
	s.Client, err = clientv3.New(clientv3.Config{
		Endpoints: hosts, TLS: encryption, Username: user, Password: cmp.Or(password, os.Getenv("ETCDCTL_PASSWORD")), Logger: zap.NewNop(),
		DialKeepAliveTime: 10 * time.Second, DialKeepAliveTimeout: 5 * time.Second,
	})
	if err != nil {
		return nil, core.Errorf(core.ErrRefused, "connect to %s: %w", m.Scheduler, err)
	}
	for start, mentioned := time.Now(), false; ; {
		within, cancel := s.request(ctx)
		_, err = s.Get(within, s.prefix, clientv3.WithCountOnly())
		slow := within.Err() != nil
		cancel()
		switch {
		case err == nil:
			s.findRoute(ctx, hosts)
			return s, nil
		case ctx.Err() != nil:
			err = core.Errorf(context.Cause(ctx), "gave up on %s after %v: it did not answer", m.Scheduler, time.Since(start).Round(10*time.Millisecond)).
				Fix("start etcd, check --scheduler, or raise --join-timeout")
		case slow && !mentioned:
			m.Logger.Info("waiting for etcd", "at", m.Scheduler)
			mentioned = true
			continue
		case slow:
			continue
		default:
			err = core.Errorf(core.ErrRefused, "read %s at %s: %w", s.prefix, m.Scheduler, err)
		}
		_ = s.Close()
		return nil, err
	}
}

// findRoute sends nothing: connecting a datagram socket only looks the route up.
func (s *store) findRoute(ctx context.Context, hosts []string) {
	for _, host := range hosts {
		if conn, err := new(net.Dialer).DialContext(ctx, "udp", host); err == nil {
			local, remote := conn.LocalAddr().(*net.UDPAddr).AddrPort(), conn.RemoteAddr().(*net.UDPAddr).AddrPort()
			if _ = conn.Close(); !s.local.IsValid() || s.local.Addr().IsLoopback() {
				s.local, s.remote = netip.AddrPortFrom(local.Addr().Unmap(), 0), netip.AddrPortFrom(remote.Addr().Unmap(), 0)
			}
		}
	}
}

// ttl is how long a lease outlasts its process. Losing one by mistake costs only a new one.
func (s *store) ttl() time.Duration { return max(2*time.Second, s.member.PeerTimeout/6) }

func (s *store) request(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, s.ttl())
}

func (s *store) signature(key, text string) string {
	mac := hmac.New(sha256.New, []byte(s.member.Token))
	mac.Write([]byte(key + "\x00" + text))
	return hex.EncodeToString(mac.Sum(nil)[:16])
}

func (s *store) sign(key string, text []byte) string {
	return s.signature(key, string(text)) + " " + string(text)
}

func (s *store) verify(key, value []byte) ([]byte, bool) {
	signature, text, _ := strings.Cut(string(value), " ")
	return []byte(text), hmac.Equal([]byte(signature), []byte(s.signature(string(key), text)))
}
