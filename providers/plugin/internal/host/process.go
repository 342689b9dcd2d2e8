package host

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	goplugin "github.com/hashicorp/go-plugin"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/plugin/internal/protocol"
	"github.com/pinion-ps/pinion/providers/plugin/internal/rings"
)

// exitTime is how long a plugin has to end by itself, before it is killed.
const exitTime = time.Second

// A process is one run of a plugin. What it has pinned, and what it shares with
// the host, is freed when it has ended and its last user has released it.
type process struct {
	provider *provider
	env      core.Env
	patience time.Duration // for one call
	pid      atomic.Int64

	wiring
	program    program
	client     *goplugin.Client
	unstarted  error // from go-plugin
	conn       *grpc.ClientConn
	callbacks  *grpc.Server
	serving    sync.WaitGroup
	handshakes handshakes
	pool       pool

	verdict atomic.Pointer[core.Error] // why the host ended it
	failure atomic.Pointer[error]      // set once it has ended, and so touches no memory
	ended   chan struct{}

	mu    sync.Mutex
	users int // the watcher, links, and calls of connect
	freed chan struct{}
}

var errStopped = core.Errorf(core.ErrClosed, "was closed")

// err is nil while the plugin runs.
func (r *process) err() error {
	if err := r.failure.Load(); err != nil {
		return *err
	}
	return nil
}

// watch waits for the plugin's end.
func (r *process) watch() {
	defer r.release()
	<-r.program.exited
	if r.unstarted != nil && r.program.signal == unix.SIGKILL {
		// go-plugin kills a program whose stdout ends.
		r.blame(core.Errorf(core.ErrPeerLost, "closed its stdout, or was killed, before it shook hands").Fix("do not redirect its stdout"))
	}
	r.blame(core.Errorf(core.ErrPeerLost, "%s", r.program.status).Fix("mend the plugin, or leave it out of --provider; --log-level debug shows all that it prints"))
	verdict, words := r.verdict.Load(), r.program.output.close()
	if words != "" {
		words = fmt.Sprintf("; its last words were %q", words)
	}
	err := error(&core.Error{Kind: verdict.Kind, Cause: fmt.Errorf("the plugin %q %w%s", r.provider.path, verdict.Cause, words), Remedy: verdict.Remedy})
	if verdict != errStopped {
		r.provider.failed(r.env, err)
	}
	r.failure.Store(&err)
	close(r.ended)
	rings.Ring(r.hostBell)
}

// blame keeps the first reason. Its text continues "the plugin".
func (r *process) blame(why *core.Error) { r.verdict.CompareAndSwap(nil, why) }

func (r *process) hung(what string) *core.Error {
	return core.Errorf(core.ErrPeerLost, "did not answer %s for %v, and was killed", what, r.patience).
		Fix("mend the plugin, or leave it out of --provider; if it is only slow, raise --peer-timeout")
}

// condemn kills the plugin, and waits for its end.
func (r *process) condemn(why *core.Error) error {
	r.blame(why)
	_ = r.program.Kill(context.Background()) // It may have ended.
	if !r.endsWithin(r.patience) {
		return core.Errorf(core.ErrPeerLost, "the plugin %q was killed, and has not ended", r.provider.path).Fix("it is stuck in the kernel: see dmesg")
	}
	return r.err()
}

func (r *process) endsWithin(limit time.Duration) bool {
	select {
	case <-r.ended:
		return true
	case <-time.After(limit):
		return false
	}
}

// broke is for a call that was cut off. If the plugin is about to end, that says more.
func (r *process) broke(cause error) error {
	if r.endsWithin(exitTime) {
		return r.err()
	}
	return r.condemn(core.Errorf(core.ErrPeerLost, "broke the plugin protocol, and was killed: %w", cause).Fix("build it with a release of Pinion"))
}

// call kills a plugin that does not answer.
func call[Q, R any](r *process, m protocol.Method[Q, R], request Q) (result R, err error) {
	if err = r.err(); err != nil {
		return result, err
	}
	late := time.AfterFunc(r.patience, func() { _ = r.condemn(r.hung(m.Name())) })
	defer late.Stop()
	ctx, cancel := context.WithTimeout(context.Background(), 2*r.patience)
	defer cancel()
	switch result, err = m.Call(ctx, r.conn, request); {
	case m.Name() == protocol.Check.Name() && status.Code(err) == codes.Unimplemented:
		err = nil
	case errors.Is(err, protocol.ErrBroken):
		err = r.broke(err)
	}
	return result, err
}

// undo is call for freeing something, which the plugin's end does as well.
func undo[Q any](r *process, m protocol.Method[Q, protocol.None], request Q) error {
	if _, err := call(r, m, request); r.err() == nil {
		return err
	}
	return nil
}

// hold adds a user, unless the plugin has ended.
func (r *process) hold() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.err() != nil {
		return false
	}
	r.users++
	return true
}

func (r *process) release() {
	r.mu.Lock()
	r.users--
	last := r.users == 0
	r.mu.Unlock()
	if last {
		r.callbacks.Stop()
		r.serving.Wait()
		r.client.Kill()
		r.pool.giveBack()
		r.close()
		close(r.freed)
	}
}

// stop ends a plugin that has no link left.
func (r *process) stop() {
	if r.blame(errStopped); r.hold() {
		_ = unix.Shutdown(r.lifeline, unix.SHUT_WR)
		if !r.endsWithin(exitTime) {
			_ = r.condemn(nil)
		}
		r.release()
	}
	select {
	case <-r.freed:
	case <-time.After(r.patience):
	}
}
