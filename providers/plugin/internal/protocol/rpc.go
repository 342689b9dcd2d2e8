package protocol

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
)

// MaxMessage limits a request or a reply.
const MaxMessage = 256 << 10

// ErrBroken marks a call that got no answer, as against one whose answer is an error.
var ErrBroken = errors.New("no answer")

type codec struct{}

func (codec) Name() string                       { return "pinion-json" }
func (codec) Marshal(v any) ([]byte, error)      { return json.Marshal(v) }
func (codec) Unmarshal(data []byte, v any) error { return json.Unmarshal(data, v) }

func init() { encoding.RegisterCodec(codec{}) }

// A Method is the name of a call that takes a Q and gives an R.
type Method[Q, R any] string

type reply[R any] struct {
	Result  R        `json:"result"`
	Failure *failure `json:"failure,omitempty"`
}

// Name is the method's own, without its service.
func (m Method[Q, R]) Name() string { return path.Base(string(m)) }

// Call makes the call.
func (m Method[Q, R]) Call(ctx context.Context, conn grpc.ClientConnInterface, request Q) (R, error) {
	var r reply[R]
	if err := conn.Invoke(ctx, string(m), request, &r, grpc.CallContentSubtype(codec{}.Name()), grpc.MaxCallRecvMsgSize(MaxMessage)); err != nil {
		return r.Result, fmt.Errorf("%w to %s: %w", ErrBroken, m.Name(), err)
	}
	return r.Result, r.Failure.err()
}

// Handle makes f the method's implementation.
func (m Method[Q, R]) Handle(f func(context.Context, Q) (R, error)) grpc.MethodDesc {
	return grpc.MethodDesc{MethodName: m.Name(), Handler: func(_ any, ctx context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
		var request Q
		if err := decode(&request); err != nil {
			return nil, err
		}
		result, err := f(ctx, request)
		return reply[R]{result, describe(err)}, nil
	}}
}

// Offer adds a service to a server.
func Offer(s *grpc.Server, service string, methods ...grpc.MethodDesc) {
	s.RegisterService(&grpc.ServiceDesc{ServiceName: service, Methods: methods}, nil)
}

// Within is the time that ctx has left, as messages give it.
func Within(ctx context.Context) time.Duration {
	if deadline, ok := ctx.Deadline(); ok {
		return max(time.Until(deadline), 1)
	}
	return 0
}

// Limit is the reverse of [Within].
func Limit(ctx context.Context, within time.Duration) (context.Context, context.CancelFunc) {
	if within > 0 {
		return context.WithTimeout(ctx, within)
	}
	return context.WithCancel(ctx)
}
