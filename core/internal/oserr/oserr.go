// Package oserr interprets the errors of system calls.
package oserr

import (
	"errors"
	"fmt"
	"io"
	"syscall"
)

// HungUp reports whether err means that the other end closed the connection.
func HungUp(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
}

// WithRemedy adds the remedy to an error that comes from a lack of descriptors. It returns any other unchanged.
func WithRemedy(err error) error {
	if errors.Is(err, syscall.EMFILE) {
		return fmt.Errorf("%w\nraise the limit on open files: ulimit -n, or LimitNOFILE= in the service", err)
	}
	return err
}
