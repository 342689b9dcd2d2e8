package settings

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"
	"unicode"
)

type usageError struct{ error }

func (e usageError) Unwrap() error { return e.error }

// Usage marks err as wrong usage, for which [Program.Main] gives exit status 2. It returns nil for nil.
func Usage(err error) error {
	if err == nil {
		return nil
	}
	return usageError{err}
}

// run calls a program's body, prints its error to stderr, and returns the exit
// status: 0, 1 for a failure, or 2 for a [Usage] error. SIGINT, SIGTERM or SIGHUP ends the
// context, and a second such signal ends the process.
func run(program string, body func(context.Context) error) int {
	signals := []os.Signal{os.Interrupt, syscall.SIGTERM}
	if !signal.Ignored(syscall.SIGHUP) { // Under nohup it is.
		signals = append(signals, syscall.SIGHUP)
	}
	ctx, stop := signal.NotifyContext(context.Background(), signals...)
	defer stop()
	context.AfterFunc(ctx, stop)
	return report(os.Stderr, program, body(ctx))
}

func report(stderr io.Writer, program string, err error) int {
	if err == nil {
		return 0
	}
	// One write keeps the lines whole among those of other processes.
	_, _ = fmt.Fprintf(stderr, "%s: %s\n", program, escapeControls(err.Error()))
	if errors.As(err, new(usageError)) {
		return 2
	}
	return 1
}

// escapeControls keeps a file's name or a peer's words from driving the terminal.
func escapeControls(text string) string {
	var b strings.Builder
	for _, r := range text {
		if r != '\n' && unicode.IsControl(r) {
			b.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		} else {
			b.WriteRune(r)
		}
	}
	return b.String()
}
