package fabric

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric/internal/failover"
	"github.com/pinion-ps/pinion/core/internal/testnet"
)

// An inverter checks that messages come once and in order, and inverts the bytes of
// each source into its destination. Those are one buffer, so a piece that was
// fetched late or written early would show.
type inverter struct {
	node *testNode
	next uint32
}

func (*inverter) Down(*Peer, error) {}

func (v *inverter) Message(p *Peer, d *Delivery) {
	if got := le.Uint32(d.Header); got != v.next {
		p.Abort(fmt.Errorf("message %d came in place of %d", got, v.next))
		return
	}
	if v.next++; len(d.Windows) == 0 {
		return
	}
	src, dst := d.Windows[0], d.Windows[1]
	mem, free := v.node.buffer(src.Len(), v.next%3 > 0)
	fetch, write := new(Transfer), new(Transfer)
	write.Done = func(error) { free(); dst.Release() }
	fetch.Done = func(err error) {
		src.Release()
		for i := range mem {
			mem[i] = ^mem[i]
		}
		if err != nil || dst.Write(write, mem, 0) != nil {
			free()
		}
	}
	if src.Fetch(fetch, mem, 0) != nil {
		free()
	}
}

func (n *testNode) buffer(size int, pooled bool) (mem []byte, free func()) {
	if !pooled {
		return make([]byte, size), func() {}
	}
	b, err := n.memory.Alloc(size)
	assert.NoError(n.t, err)
	return b.Bytes(), func() { _ = b.Free() }
}

// A customer sends an inverter its work.
type customer struct {
	*testNode
	peer *Peer
	mu   sync.Mutex
	sent uint32
}

func newCustomer(t *testing.T, cfg Config) *customer {
	server, c := startNode(t, cfg), &customer{testNode: startNode(t, cfg)}
	addr, err := server.Listen(t.Context(), "127.0.0.1:0", func(Caller) (Welcome, error) { return Welcome{Handler: &inverter{node: server}}, nil })
	require.NoError(t, err)
	c.peer, err = c.dial(addr.String())
	require.NoError(t, err)
	return c
}

func (c *customer) post(payload []byte, grants ...*Grant) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.sent++
	return c.peer.Post(Message{Header: le.AppendUint32(nil, c.sent-1), Payload: payload, Grants: grants})
}

// invert has a new buffer inverted twice, so that the second time finds it pinned.
func (c *customer) invert(random *rand.Rand) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	mem, free := c.buffer(1+random.IntN(1<<(12+random.IntN(10))), random.IntN(3) > 0)
	defer free()
	_, _ = rand.NewChaCha8([32]byte{byte(random.Uint32())}).Read(mem)
	want := bytes.Clone(mem)
	for pass := range 2 {
		src, dst := &Grant{Memory: mem}, &Grant{Memory: mem, Writable: true}
		if err := errors.Join(c.post(want[:min(len(want), 3000)]), c.post(nil, src, dst), src.Wait(ctx), dst.Wait(ctx)); err != nil {
			return err
		}
		if pass == 0 && mem[0] != ^want[0] || pass == 1 && !bytes.Equal(want, mem) {
			return fmt.Errorf("%d bytes are wrong after pass %d", len(mem), pass)
		}
	}
	return nil
}

func TestNothingIsLostOrRepeatedWhenLinksAreCut(t *testing.T) {
	t.Parallel()
	for seed := range uint64(3) {
		network := &testnet.Network{Rails: 1 + int(seed)}
		c := newCustomer(t, Config{Providers: []core.Provider{network}})
		var wg sync.WaitGroup
		for id := range uint64(4) {
			wg.Go(func() {
				random := rand.New(rand.NewPCG(seed, id))
				for range 40 {
					// One goroutine cuts, once for each of its calls, so that every link delivers something.
					timer := time.NewTimer(time.Hour)
					if choice := random.IntN(100); id == 0 {
						timer = time.AfterFunc(time.Duration(random.IntN(2000))*time.Microsecond, func() { network.Cut(choice, false) })
					}
					err := c.invert(random)
					timer.Stop()
					if !assert.NoError(t, err, "seed %d", seed) {
						return
					}
				}
			})
		}
		wg.Wait()
		assert.Greater(t, c.Stats().Moves, int64(5))
		assert.Positive(t, c.Stats().Direct)
		assert.Equal(t, network.Rails, c.peer.Rails())
		c.peer.conn.Lock()
		assert.Less(t, c.peer.conn.Unacked(), 4*failover.AckEvery)
		c.peer.conn.Unlock()
	}
}

// The link is cut when the server counts its write as done, and the client has not yet received it.
func TestAWriteThatHasNotLandedSurvivesAFailover(t *testing.T) {
	t.Parallel()
	network := &testnet.Network{Rails: 1, Buffered: true}
	c := newCustomer(t, Config{Providers: []core.Provider{network}})
	mem, free := c.buffer(64<<10, true)
	defer free()
	clear(mem)
	// The second pass finds the buffer pinned, so its grant carries a key.
	for pass, want := range []byte{0xff, 0} {
		if pass == 1 {
			network.CutAtWriteTo(mem)
		}
		src, dst := &Grant{Memory: mem}, &Grant{Memory: mem, Writable: true}
		require.NoError(t, errors.Join(c.post(nil, src, dst), src.Wait(t.Context()), dst.Wait(t.Context())))
		require.Equal(t, len(mem), bytes.Count(mem, []byte{want}), "pass %d", pass)
	}
	assert.EqualValues(t, 1, c.Stats().Moves)
}

func (c *customer) requireWorks() {
	c.t.Helper()
	require.NoError(c.t, c.invert(rand.New(rand.NewPCG(1, 1))))
}

func TestAFailoverFallsToTheNextProvider(t *testing.T) {
	t.Parallel()
	network := &testnet.Network{Rails: 2}
	c := newCustomer(t, Config{Providers: []core.Provider{network, fake{name: "socket"}}})
	c.requireWorks()
	network.SetDown(true)
	network.Cut(0, false)
	c.requireWorks()
	assert.Equal(t, "socket", c.peer.Provider())
	assert.Regexp(t, `level=WARN msg="a link failed.* provider=socket .*test card \d+ was cut`, c.log.String())
}

func TestAPairGoesBackToTheFasterProvider(t *testing.T) {
	t.Parallel()
	network := &testnet.Network{Rails: 2}
	c := newCustomer(t, Config{Providers: []core.Provider{network, fake{name: "socket"}}, PeerTimeout: 4 * time.Second})
	for range 2 {
		network.SetDown(true)
		network.Cut(0, false)
		c.requireWorks()
		require.Equal(t, "socket", c.peer.Provider())
		network.SetDown(false)
		for random := rand.New(rand.NewPCG(1, 1)); c.peer.Provider() != "testnet"; {
			require.NoError(t, c.invert(random))
		}
		c.requireWorks()
	}
	assert.Contains(t, c.log.String(), "faster links work again")
}

// A cable carries TCP connections to an address.
type cable struct {
	net.Listener
	mu    sync.Mutex
	conns []net.Conn
}

func newCable(t *testing.T, to string) *cable {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	c := &cable{Listener: l}
	t.Cleanup(func() { _ = l.Close(); c.each(func(conn net.Conn) { _ = conn.Close() }) })
	go func() {
		for near, err := l.Accept(); err == nil; near, err = l.Accept() {
			far, err := net.Dial("tcp", to)
			if err != nil {
				_ = near.Close()
				continue
			}
			c.mu.Lock()
			c.conns = append(c.conns, near, far)
			c.mu.Unlock()
			for _, ends := range [][2]net.Conn{{near, far}, {far, near}} {
				go func() {
					if _, err := io.Copy(ends[0], ends[1]); !errors.Is(err, os.ErrDeadlineExceeded) {
						_ = ends[0].Close()
					}
				}()
			}
		}
	}()
	return c
}

func (c *cable) each(f func(net.Conn)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, conn := range c.conns {
		f(conn)
	}
}

func TestAFailoverWithoutTheFirstConnection(t *testing.T) {
	t.Parallel()
	for name, spoil := range map[string]func(net.Conn){
		"it ends":        func(conn net.Conn) { _ = conn.Close() },
		"it goes silent": func(conn net.Conn) { _ = conn.SetDeadline(time.Unix(1, 0)) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			network := new(testnet.Network)
			cfg := Config{Providers: []core.Provider{network}, PeerTimeout: 8 * time.Second, TLS: new(TLS)}
			server, c := startNode(t, cfg), &customer{testNode: startNode(t, cfg)}
			addr, err := server.Listen(t.Context(), "127.0.0.1:0", func(Caller) (Welcome, error) { return Welcome{Handler: &inverter{node: server}}, nil })
			require.NoError(t, err)
			first := newCable(t, addr.String())
			c.peer, err = c.Dial(t.Context(), first.Addr().String(), DialOptions{Handler: make(headers), Others: []string{addr.String()}})
			require.NoError(t, err)
			c.requireWorks()

			require.NoError(t, first.Close())
			first.each(spoil)
			network.Cut(0, false)
			c.requireWorks()
			assert.Positive(t, c.Stats().Moves)
		})
	}
}

func TestAFailoverWaitsForThePortToComeBack(t *testing.T) {
	t.Parallel()
	network := new(testnet.Network)
	c := newCustomer(t, Config{Providers: []core.Provider{network}})
	network.SetDown(true)
	network.Cut(1, false)
	defer time.AfterFunc(300*time.Millisecond, func() { network.SetDown(false) }).Stop()
	c.requireWorks()
}

func TestASilentRailIsReplaced(t *testing.T) {
	t.Parallel()
	for _, rails := range []int{1, 2} {
		network := &testnet.Network{Rails: rails}
		c := newCustomer(t, Config{Providers: []core.Provider{network}, PeerTimeout: 2 * time.Second})
		network.Cut(2*rails-1, true)
		require.Eventually(t, func() bool { return c.Stats().Moves > 0 }, time.Minute, time.Millisecond)
		c.requireWorks()
		assert.Contains(t, c.log.String(), "nothing has arrived over test card")
	}
}

func TestWithNoWayLeftTheErrorNamesTheDevice(t *testing.T) {
	t.Parallel()
	for end := range 2 {
		network := new(testnet.Network)
		c := newCustomer(t, Config{Providers: []core.Provider{network}, PeerTimeout: time.Second})
		network.SetDown(true)
		network.Cut(end, false)
		err := c.invert(rand.New(rand.NewPCG(1, 1)))
		require.ErrorIs(t, err, core.ErrPeerLost)
		assert.Regexp(t, `(?s)lost the other.*test card \d was cut\nno other way to it is left.*the test network is down`, err.Error())
	}
}

func TestLinksThatKeepFailingArePassedOver(t *testing.T) {
	t.Parallel()
	network := new(testnet.Network)
	c := newCustomer(t, Config{Providers: []core.Provider{network, fake{name: "socket"}}})
	for moves := range int64(failover.MaxFruitless + 1) {
		require.Equal(t, "testnet", c.peer.Provider())
		network.Cut(0, false)
		require.Eventually(t, func() bool { return c.Stats().Moves > moves }, time.Minute, time.Millisecond)
	}
	assert.Equal(t, "socket", c.peer.Provider())
	c.requireWorks()
}

func TestClosingInTheMiddleOfAFailover(t *testing.T) {
	t.Parallel()
	network := new(testnet.Network)
	c := newCustomer(t, Config{Providers: []core.Provider{network}})
	network.SetDown(true)
	network.Cut(0, false)
	g := &Grant{Memory: make([]byte, 10)}
	require.NoError(t, c.post(nil, g, &Grant{Writable: true}))
	time.Sleep(50 * time.Millisecond)
	require.NoError(t, c.Close(t.Context()))
	require.Error(t, g.Wait(t.Context()))
}
