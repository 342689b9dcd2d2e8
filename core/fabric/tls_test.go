package fabric

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"io"
	"math/big"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
)

// certified gives a certificate for an address that is its own authority.
func certified(t *testing.T, ip string) *TLS {
	public, private, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	template := &x509.Certificate{
		SerialNumber: big.NewInt(1), NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.ParseIP(ip)}, IsCA: true, BasicConstraintsValid: true,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	require.NoError(t, err)
	own, err := x509.ParseCertificate(der)
	require.NoError(t, err)
	authorities := x509.NewCertPool()
	authorities.AddCert(own)
	return &TLS{Certificate: &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: private}, Authorities: authorities}
}

// between stands in the middle of one connection, and passes on what comes out of open.
func between(t *testing.T, target string, open func(near, far net.Conn) (net.Conn, net.Conn)) (addr string, seen *lockedBuffer) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	seen = new(lockedBuffer)
	running.Go(func() {
		near, err := listener.Accept()
		far, err2 := net.Dial("tcp", target)
		if !assert.NoError(t, listener.Close()) || !assert.NoError(t, err) || !assert.NoError(t, err2) {
			return
		}
		a, b := open(near, far)
		for to, from := range map[net.Conn]net.Conn{a: b, b: a} {
			running.Go(func() {
				_, _ = io.Copy(to, io.TeeReader(from, seen))
				_, _ = near.Close(), far.Close()
			})
		}
	})
	return listener.Addr().String(), seen
}

func TestTLSHidesWhatIsSent(t *testing.T) {
	t.Parallel()
	for name, encryption := range map[string]*TLS{"off": nil, "by the token": {}, "with certificates": certified(t, "127.0.0.1")} {
		t.Run(name, func(t *testing.T) {
			a, b := startNode(t, Config{Job: "telltale", TLS: encryption}), startNode(t, Config{Job: "telltale", TLS: encryption})
			addr, seen := between(t, b.addr, func(near, far net.Conn) (net.Conn, net.Conn) { return near, far })
			p, err := a.dial(addr)
			require.NoError(t, err)
			a.requireEcho(p)
			p.Close(t.Context())
			if encryption == nil {
				assert.Contains(t, seen.String(), "telltale")
			} else {
				assert.NotContains(t, seen.String(), "telltale")
			}
		})
	}
}

func TestTLSRefusesWhoeverStandsBetween(t *testing.T) {
	t.Parallel()
	a, b := startNode(t, Config{TLS: &TLS{}}), startNode(t, Config{TLS: &TLS{}})
	config := &tls.Config{Certificates: []tls.Certificate{*certified(t, "127.0.0.1").Certificate}, InsecureSkipVerify: true}
	addr, _ := between(t, b.addr, func(near, far net.Conn) (net.Conn, net.Conn) {
		_, _ = io.CopyN(far, near, 8)
		_, _ = io.CopyN(near, far, 8)
		return tls.Server(near, config), tls.Client(far, config)
	})
	_, err := a.dial(addr)
	require.ErrorIs(t, err, core.ErrAuth)
}

func TestTLSSaysWhatDiffers(t *testing.T) {
	t.Parallel()
	good, elsewhere := certified(t, "127.0.0.1"), certified(t, "10.0.0.1")
	for text, sides := range map[string][2]*TLS{
		"only one of the two processes runs with --tls": {nil, good},
		"not 127.0.0.1":     {elsewhere, elsewhere},
		"unknown authority": {certified(t, "127.0.0.1"), good},
	} {
		_, err := startNode(t, Config{TLS: sides[0]}).dial(startNode(t, Config{TLS: sides[1]}).addr)
		require.ErrorIs(t, err, core.ErrAuth)
		assert.ErrorContains(t, err, text)
	}
	stranger := &TLS{Certificate: certified(t, "127.0.0.1").Certificate, Authorities: good.Authorities}
	_, err := startNode(t, Config{TLS: stranger}).dial(startNode(t, Config{TLS: good}).addr)
	require.Error(t, err)
}

// claiming passes the greetings on, with flags added to each, and then all the rest.
func claiming(toListener, toDialer byte) func(near, far net.Conn) (net.Conn, net.Conn) {
	return func(near, far net.Conn) (net.Conn, net.Conn) {
		greeting := make([]byte, 8)
		_, _ = io.ReadFull(near, greeting)
		greeting[7] |= toListener
		_, _ = far.Write(greeting)
		_, _ = io.ReadFull(far, greeting)
		greeting[7] |= toDialer
		_, _ = near.Write(greeting)
		return near, far
	}
}

func TestAChangedGreetingIsFoundOut(t *testing.T) {
	t.Parallel()
	const public, plain = 1 << 6, 1 << 5
	a, b := startNode(t, Config{}), startNode(t, Config{})
	for _, flags := range [][2]byte{{public, public}, {plain, 0}, {0, plain}, {public | plain, public | plain}} {
		addr, _ := between(t, b.addr, claiming(flags[0], flags[1]))
		_, err := a.dial(addr)
		require.ErrorIs(t, err, core.ErrAuth, flags)
	}
}
