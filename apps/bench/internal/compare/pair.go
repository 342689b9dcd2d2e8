package compare

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"net"
	"os"
	"strconv"
	"strings"
	"time"
)

const loopback = "127.0.0.1"

// pair runs a server on one core and its client on the other, and returns what the client prints.
func (m *machine) pair(ctx context.Context, env []string, commands func(port string) (server, client []string)) (string, error) {
	return m.pairTo(ctx, new(string), env, commands)
}

// pairTo also sets serverOut to what the server prints.
func (m *machine) pairTo(ctx context.Context, serverOut *string, env []string, commands func(port string) (server, client []string)) (string, error) {
	l, err := new(net.ListenConfig).Listen(ctx, "tcp", loopback+":0")
	if err != nil {
		return "", err
	}
	_, port, _ := net.SplitHostPort(l.Addr().String())
	_ = l.Close()
	server, client := commands(port)
	ctx, stop := context.WithCancel(ctx)
	served := make(chan error, 1)
	go func() {
		defer close(served)
		var err error
		*serverOut, err = m.run(ctx, m.cores[:1], env, server...)
		served <- cmp.Or(err, fmt.Errorf("%s ended without listening", server[0]))
	}()
	defer func() {
		// A server that is killed may leave its shared memory behind.
		defer time.AfterFunc(time.Second, stop).Stop()
		for range served {
		}
		stop()
	}()
	for !listening(port) {
		select {
		case err = <-served:
			return "", err
		case <-time.After(5 * time.Millisecond):
		}
	}
	return m.run(ctx, m.cores[1:], env, client...)
}

// listening asks the kernel, because these servers take the first connection for their client.
func listening(port string) bool {
	number, _ := strconv.Atoi(port)
	for _, table := range []string{"tcp", "tcp6"} {
		text, _ := os.ReadFile("/proc/net/" + table)
		for line := range strings.Lines(string(text)) {
			if f := strings.Fields(line); len(f) > 3 && f[3] == "0A" && strings.HasSuffix(f[1], fmt.Sprintf(":%04X", number)) {
				return true
			}
		}
	}
	return false
}

// columns reads numbers above zero from the last line that has them in those places.
func columns(out string, at ...int) ([]float64, error) {
	var last []float64
	for line := range strings.Lines(out) {
		fields := strings.Fields(strings.ReplaceAll(line, ",", " "))
		var numbers []float64
		for _, i := range at {
			if i >= len(fields) {
				break
			}
			if x, err := strconv.ParseFloat(fields[i], 64); err == nil && x > 0 && !math.IsInf(x, 0) {
				numbers = append(numbers, x)
			}
		}
		if len(numbers) == len(at) {
			last = numbers
		}
	}
	if last == nil {
		return nil, fmt.Errorf("it printed no figure that is known here: %.400q", out)
	}
	return last, nil
}

// reading makes a figure of the columns with the mean and, if there is a second, the median.
func reading(out string, failure error, at ...int) (f figure, err error) {
	if failure != nil {
		return f, failure
	}
	numbers, err := columns(out, at...)
	if err != nil {
		return f, err
	}
	if f.meanMicros = numbers[0]; len(numbers) > 1 {
		f.medianMicros = numbers[1]
	}
	return f, nil
}
