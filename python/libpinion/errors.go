package main

// #cgo CFLAGS: -I${SRCDIR}/../include
// #cgo LDFLAGS: -Wl,--wrap=pthread_create
// #include "guard.h"
import "C"

import (
	"context"
	"errors"
	"strings"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
)

// kinds is in order of precedence.
var kinds = []struct {
	kind   C.pinion_kind
	errors []error
}{
	{C.PINION_CANCELLED, []error{context.Canceled}},
	{C.PINION_TIMEOUT, []error{context.DeadlineExceeded, kv.ErrJoinTimeout}},
	{C.PINION_CHECKPOINT, []error{kv.ErrCheckpoint}},
	{C.PINION_REGROUPING, []error{kv.ErrRegrouping}},
	{C.PINION_GPU, []error{core.ErrGPU}},
	{C.PINION_LOST, []error{kv.ErrLost}},
	{C.PINION_MISMATCH, []error{kv.ErrMismatch}},
	{C.PINION_UNKNOWN_KEY, []error{kv.ErrUnknownKey, kv.ErrIncomplete}},
	{C.PINION_ABANDONED, []error{kv.ErrAbandoned, core.ErrRevoked}},
	{C.PINION_PEER_LEFT, []error{core.ErrPeerLeft}},
	{C.PINION_PEER_LOST, []error{core.ErrPeerLost}},
	{C.PINION_CLOSED, []error{core.ErrClosed}},
	{C.PINION_LIMIT, []error{core.ErrLimit, core.ErrPoolLimit, core.ErrPinLimit}},
	{C.PINION_UNAVAILABLE, []error{core.ErrUnavailable}},
	{C.PINION_INVALID, []error{core.ErrInvalid, core.ErrFreed}},
	{C.PINION_REFUSED, []error{core.ErrRefused, core.ErrAuth, core.ErrVersion}},
}

func kindOf(err error) C.pinion_kind {
	for _, k := range kinds {
		for _, match := range k.errors {
			if errors.Is(err, match) {
				return k.kind
			}
		}
	}
	return C.PINION_FAILED
}

// fail returns nil for nil.
func fail(err error) *C.pinion_error {
	if err == nil {
		return nil
	}
	cause, remedy := strings.ReplaceAll(err.Error(), "\x00", `\x00`), ""
	// A line that ends in a colon leads to the causes below it.
	for at := range cause {
		if cause[at] == '\n' && !strings.HasSuffix(cause[:at], ":") {
			cause, remedy = cause[:at], cause[at+1:]
			break
		}
	}
	e := C.new_error(kindOf(err), cause, remedy)
	e.partial, e.quarantined = cBool(errors.Is(err, kv.ErrPartial)), cBool(errors.Is(err, core.ErrQuarantined))
	e.touched, e.again = cBool(errors.Is(err, kv.ErrTouched)), cBool(errors.Is(err, kv.ErrAgain))
	if back, ok := errors.AsType[*kv.RollbackError](err); ok {
		e.kind, e.version = C.PINION_ROLLED_BACK, C.uint64_t(back.Version)
	}
	return e
}

func cBool(b bool) C.int {
	if b {
		return 1
	}
	return 0
}

func invalid(format string, args ...any) error { return core.Errorf(core.ErrInvalid, format, args...) }

var errNull = invalid("an argument is NULL that must not be")
