// Package etcd lets a job meet in etcd, so that it has no single point of failure. Set kv.Config.Etcd to
// [Dial], as package settings does, and give kv.Config.Scheduler as etcd://HOST:PORT,HOST:PORT.
//
// etcd holds one key for a job, /pinion/JOB/scheduler. The server that creates it, under a lease, runs the
// job's scheduler. Its value has that server's addresses, signed with the token, and every process
// watches it and connects there. Nothing is written for a join or a barrier, because etcd keeps each
// write until its whole history is compacted, and that history is other users' too.
package etcd

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"net"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	grpcbackoff "google.golang.org/grpc/backoff"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/backoff"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/control"
	"github.com/pinion-ps/pinion/kv/internal/process"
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
	end         context.CancelFunc // the client's context
	member      *control.Member
	prefix, key string
	lease       clientv3.LeaseID // the last that this process was granted

	local, remote netip.AddrPort
	everywhere    bool
}

// Dial is the value for kv.Config.Etcd. It returns when etcd has answered, and has written nothing there.
func Dial(ctx context.Context, m *control.Member, candidate bool) (control.Directory, error) {
	cfg, err := clientConfig(m.Scheduler)
	if err != nil {
		return nil, err
	}
	s := &store{member: m, prefix: "/pinion/" + url.PathEscape(cmp.Or(m.Job, fabric.DefaultJob)) + "/"}
	s.key = s.prefix + "scheduler"
	// With a password, making a client waits for etcd, and only the client's own context can end that.
	cfg.Context, s.end = context.WithCancel(context.Background())
	keep := context.AfterFunc(ctx, s.end)
	defer time.AfterFunc(time.Second, func() { m.Logger.Info("waiting for etcd", "at", m.Scheduler) }).Stop()
	start, cause := time.Now(), "it did not answer"
	for pauses := retries(); ctx.Err() == nil; _ = pauses.Sleep(ctx) {
		err = s.try(ctx, cfg, candidate)
		if err == nil && keep() {
			s.findRoute(ctx, cfg.Endpoints)
			return s, nil
		}
		if refusal := s.refusal(err); refusal != nil {
			keep()
			s.Close()
			return nil, refusal
		}
		if err != nil && ctx.Err() == nil && !errors.Is(err, context.DeadlineExceeded) {
			cause = err.Error()
		}
	}
	s.Close()
	return nil, core.Errorf(context.Cause(ctx), "gave up on %s after %v: %s", m.Scheduler, time.Since(start).Round(10*time.Millisecond), cause).
		Fix("start etcd, check --scheduler, or raise --join-timeout")
}

// clientConfig takes credentials from the variables that etcdctl reads.
func clientConfig(address string) (cfg clientv3.Config, err error) {
	hosts, secure, err := parseURL(address)
	if err != nil {
		return cfg, err
	}
	user, password, _ := strings.Cut(os.Getenv("ETCDCTL_USER"), ":")
	// By itself, gRPC would come to pause for two minutes between attempts.
	redial := grpc.ConnectParams{Backoff: grpcbackoff.DefaultConfig, MinConnectTimeout: 20 * time.Second}
	redial.Backoff.MaxDelay = 2 * time.Second
	cfg = clientv3.Config{
		Endpoints: hosts, Username: user, Password: cmp.Or(password, os.Getenv("ETCDCTL_PASSWORD")), Logger: zap.NewNop(),
		DialKeepAliveTime: 10 * time.Second, DialKeepAliveTimeout: 5 * time.Second, DialOptions: []grpc.DialOption{grpc.WithConnectParams(redial)},
	}
	if secure {
		files := transport.TLSInfo{TrustedCAFile: os.Getenv("ETCDCTL_CACERT"), CertFile: os.Getenv("ETCDCTL_CERT"), KeyFile: os.Getenv("ETCDCTL_KEY")}
		if cfg.TLS, err = files.ClientConfig(); err != nil {
			return cfg, core.Errorf(core.ErrInvalid, "load the certificates for etcd: %w", err).Fix("check ETCDCTL_CACERT, ETCDCTL_CERT and ETCDCTL_KEY")
		}
	}
	return cfg, nil
}

// try logs in and reads the key. A candidate also asks for a write under a condition
// that never holds, which etcd refuses for the same reasons as a real one.
func (s *store) try(ctx context.Context, cfg clientv3.Config, candidate bool) (err error) {
	if s.Client == nil {
		if s.Client, err = clientv3.New(cfg); err != nil {
			return err
		}
	}
	var write []clientv3.Op
	if candidate {
		write = append(write, clientv3.OpPut(s.key, ""))
	}
	ctx, cancel := s.request(ctx)
	defer cancel()
	_, err = s.Txn(ctx).If(clientv3.Compare(clientv3.CreateRevision(s.key), "<", 0)).Then(write...).Commit()
	return err
}

// refusal explains an error that trying again does not mend, and is nil for any other.
func (s *store) refusal(err error) error {
	at := s.member.Scheduler
	switch {
	case errors.Is(err, rpctypes.ErrNoSpace):
		return core.Errorf(core.ErrLimit, "etcd at %s is full: %w", at, err).
			Fix("run \"etcdctl compact\" and \"etcdctl defrag\", or raise its --quota-backend-bytes, and then run \"etcdctl alarm disarm\"")
	case errors.Is(err, rpctypes.ErrPermissionDenied):
		return core.Errorf(core.ErrRefused, "this user's role in %s may not write %s, as servers must, or may not read it: %w", at, s.key, err).
			Fix("run \"etcdctl role grant-permission ROLE --prefix readwrite %s\"", s.prefix)
	case errors.Is(err, rpctypes.ErrAuthFailed), errors.Is(err, rpctypes.ErrUserEmpty):
		return core.Errorf(core.ErrAuth, "log in to %s: %w", at, err).Fix("check ETCDCTL_USER and ETCDCTL_PASSWORD")
	case errors.As(err, new(*core.Error)):
		return err
	}
	return nil
}

// findRoute sends nothing to find the route: connecting a datagram socket only looks it up.
func (s *store) findRoute(ctx context.Context, hosts []string) {
	ctx, cancel := s.request(ctx)
	defer cancel()
	for _, host := range hosts {
		if conn, err := new(net.Dialer).DialContext(ctx, "udp", host); err == nil {
			local, remote := conn.LocalAddr().(*net.UDPAddr).AddrPort(), conn.RemoteAddr().(*net.UDPAddr).AddrPort()
			if _ = conn.Close(); !s.local.IsValid() || s.local.Addr().IsLoopback() {
				s.local, s.remote = netip.AddrPortFrom(local.Addr().Unmap(), 0), netip.AddrPortFrom(remote.Addr().Unmap(), 0)
			}
		}
	}
	// Each host may reach etcd on its own loopback. The job is within one host only if all of etcd is.
	if s.local.Addr().IsLoopback() {
		list, err := s.MemberList(ctx)
		s.everywhere = err != nil || slices.ContainsFunc(list.Members, func(m *etcdserverpb.Member) bool {
			return slices.ContainsFunc(slices.Concat(m.ClientURLs, m.PeerURLs), beyondLoopback)
		})
	}
}

func beyondLoopback(address string) bool {
	u, err := url.Parse(address)
	return err != nil || u.Hostname() != "localhost" && !net.ParseIP(u.Hostname()).IsLoopback()
}

// Route implements [control.Directory].
func (s *store) Route() (local, remote netip.AddrPort, everywhere bool) {
	return s.local, s.remote, s.everywhere
}

// Close implements [control.Directory].
func (s *store) Close() {
	if s.lease != 0 {
		ctx, cancel := context.WithTimeout(context.Background(), process.CloseTimeout)
		defer cancel()
		_, _ = s.Revoke(ctx, s.lease) // If this fails, the lease runs out.
		s.lease = 0
	}
	if s.Client != nil {
		_ = s.Client.Close()
	}
	s.end()
}

// ttl is how long a lease outlasts its process. Losing one by mistake costs only an election.
func (s *store) ttl() time.Duration { return max(2*time.Second, s.member.PeerTimeout/6) }

func (s *store) request(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, s.ttl())
}

func (s *store) signature(text string) string {
	mac := hmac.New(sha256.New, []byte(s.member.Token))
	mac.Write([]byte(s.key + "\x00" + text))
	return hex.EncodeToString(mac.Sum(nil)[:16])
}

func (s *store) sign(text []byte) string { return s.signature(string(text)) + " " + string(text) }

func (s *store) verify(value []byte) ([]byte, bool) {
	signature, text, _ := strings.Cut(string(value), " ")
	return []byte(text), hmac.Equal([]byte(signature), []byte(s.signature(text)))
}
