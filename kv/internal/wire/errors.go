package wire

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/pinion-ps/pinion/core"
)

// Kinds of failure. Package kv documents them.
var (
	ErrMismatch    = errors.New("tensors differ")
	ErrUnknownKey  = errors.New("unknown key")
	ErrIncomplete  = errors.New("the key is incomplete")
	ErrAbandoned   = errors.New("a worker gave up the call")
	ErrJoinTimeout = errors.New("the job did not come together in time")
	ErrCheckpoint  = errors.New("a checkpoint could not be written or read")
	ErrRegrouping  = errors.New("the workers are regrouping")
	ErrPartial     = errors.New("the outcome is unknown: the write was applied wholly, or not at all")
	ErrAgain       = errors.New("another attempt may succeed")
	ErrTouched     = errors.New("the destination was touched, and may hold parts of several versions until a fetch succeeds")
	ErrLost        = errors.New("the key was lost with its server")
)

// These are a server's answers in a transaction, on which the client acts. No user sees them.
var (
	// ErrLocked answers a Lock that may not wait.
	ErrLocked = errors.New("another transaction has one of the keys")

	// ErrNeedsWitness answers a push that would make a key of which no other server knows.
	ErrNeedsWitness = errors.New("a new key needs its witness")
)

// Again makes an error match ErrAgain, and keeps its text.
func Again(err error) error { return &core.Error{Kind: ErrAgain, Cause: err} }

// ErrUnwritten is an ErrCheckpoint for which a server's disk is to blame.
var ErrUnwritten = fmt.Errorf("%w: the disk has refused it", ErrCheckpoint)

// ErrRestarted is for a client of a store that has gone with its servers and its scheduler.
var ErrRestarted = core.Errorf(core.ErrPeerLost, "the job has been started again since this process joined it").Fix("restart this process too")

// ErrStopping is a server's refusal of a connection. Only its text reaches the caller.
var ErrStopping = errors.New("the server is shutting down")

// ErrClosed is the error of calls on a service that has been closed.
var ErrClosed = core.Errorf(core.ErrClosed, "the service is closed")

// A Code is a kind of failure on the wire. Zero is success.
type Code uint8

// kinds gives the meaning of each code.
var kinds = []error{
	1: core.ErrRefused, ErrMismatch, ErrUnknownKey, ErrIncomplete, ErrAbandoned, ErrJoinTimeout,
	core.ErrPoolLimit, core.ErrPeerLost, core.ErrPeerLeft, core.ErrInvalid, core.ErrLimit, core.ErrGPU, ErrUnwritten, ErrCheckpoint, ErrRegrouping,
	core.ErrVersion, ErrLost, ErrLocked, ErrNeedsWitness, context.DeadlineExceeded,
}

// again is the bit of a code that stands for ErrAgain.
const again Code = 0x80

// maxErrorText limits the text of a failure.
const maxErrorText = 8 << 10

// A Failure is an error on its way to another process.
type Failure struct {
	Code Code   `json:"code"`
	Text string `json:"text"`
}

// Fail encodes an error that is not nil.
func Fail(err error) *Failure {
	f := &Failure{Code: 1, Text: err.Error()}
	f.Text = f.Text[:min(len(f.Text), maxErrorText)]
	for code := 2; code < len(kinds); code++ {
		if errors.Is(err, kinds[code]) {
			f.Code = Code(code)
			break
		}
	}
	if errors.Is(err, ErrAgain) {
		f.Code |= again
	}
	return f
}

// GivenUp is Fail for an error that ends other processes' calls too, and that those cannot mend by another attempt.
func GivenUp(err error) *Failure {
	f := Fail(err)
	if f.Code &^= again; f.Code == 1 {
		f.Code = Fail(ErrAbandoned).Code
	}
	return f
}

// Err decodes a failure.
func (f *Failure) Err() error {
	kind := core.ErrRefused
	if code := f.Code &^ again; code > 0 && int(code) < len(kinds) {
		kind = kinds[code]
	}
	if f.Code&again != 0 {
		kind = errors.Join(kind, ErrAgain)
	}
	cause, remedy, _ := strings.Cut(f.Text, "\n")
	return &core.Error{Kind: kind, Cause: errors.New(cause), Remedy: remedy}
}

// AppendCause encodes f as the payload of a Cancel.
func (f *Failure) AppendCause(b []byte) []byte { return append(append(b, byte(f.Code)), f.Text...) }

// ParseCause decodes the payload of a Cancel, which is not empty.
func ParseCause(b []byte) error { return (&Failure{Code: Code(b[0]), Text: string(b[1:])}).Err() }

// Quote gives a key as errors print it. A version's keys go by its name.
func Quote[K string | []byte](key K) string {
	const most = 200
	if name, _, _, ok := ParseVersionKey(string(key)); ok {
		return fmt.Sprintf("%q", name)
	}
	if len(key) > most {
		return fmt.Sprintf("%q...", string(key[:most]))
	}
	return fmt.Sprintf("%q", string(key))
}

// Some lists the first few names, and says how many more there are.
func Some(names []string) string {
	const most = 16
	if len(names) > most {
		return fmt.Sprint(strings.Join(names[:most], ", "), ", and ", len(names)-most, " more")
	}
	return strings.Join(names, ", ")
}

// UnknownKey is the error for a key that is not stored.
func UnknownKey[K string | []byte](key K) error {
	return core.Errorf(ErrUnknownKey, "unknown key %s: nothing has been pushed to it", Quote(key)).
		Fix("check its spelling, or push it first")
}

// StoredMismatch is the error for a tensor that differs from the stored one.
func StoredMismatch[K string | []byte](key K, stored, given Spec) error {
	return core.Errorf(ErrMismatch, "key %s is stored as %v, but this tensor is %v", Quote(key), stored, given).
		Fix("use the stored type and shape, or another key")
}

// NotTensor is the error for using a table's key for a tensor.
func NotTensor[K string | []byte](key K) error {
	return core.Errorf(ErrMismatch, "key %s is a table, and not a tensor", Quote(key)).Fix("push and pull its rows by id, or use another key")
}

// NotTable is the error for using a tensor's key for a table.
func NotTable[K string | []byte](key K, stored Spec) error {
	return core.Errorf(ErrMismatch, "key %s is stored as %v, and not as a table", Quote(key), stored).Fix("delete it, or use another key")
}

// NotSummable is the error for adding tensors of a type that can only be stored.
func NotSummable[K string | []byte](key K, spec Spec) error {
	return core.Errorf(core.ErrInvalid, "key %s is %v, which cannot be summed", Quote(key), spec).
		Fix("convert it to a wider float, or store it with push --set")
}
