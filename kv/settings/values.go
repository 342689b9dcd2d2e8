package settings

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/pinion-ps/pinion/kv/internal/affinity"
)

// Each type here is a pflag.Value. Its errors leave the text and its source to the caller.

// A parsed stores what a function makes of the text.
type parsed[T any] struct {
	to    *T
	kind  string // its name in help texts
	parse func(text string) (T, error)
}

func (p parsed[T]) Set(text string) error {
	value, err := p.parse(text)
	if err == nil {
		*p.to = value
	}
	return err
}

func (p parsed[T]) String() string { return fmt.Sprint(*p.to) }
func (p parsed[T]) Type() string   { return p.kind }

// Address is the value of a flag that takes HOST:PORT.
type Address string

// Set checks the form, and looks up no name.
func (a *Address) Set(text string) error {
	text = strings.TrimSpace(text)
	_, port, err := net.SplitHostPort(text)
	if err == nil {
		_, err = strconv.ParseUint(port, 10, 16)
	}
	if err != nil || strings.Contains(text, "/") {
		return errors.New("write an address as HOST:PORT, such as node0:7070 or [::1]:7070")
	}
	*a = Address(text)
	return nil
}

func (a *Address) String() string { return string(*a) }

// Type is the value's name in help texts.
func (*Address) Type() string { return "ADDR" }

// Duration is the value of a flag that takes a time above zero.
type Duration time.Duration

var longUnits = strings.NewReplacer(" ", "", "min", "m", "sec", "s")

// Set takes a bare number as seconds.
func (d *Duration) Set(text string) error {
	text = longUnits.Replace(strings.TrimSpace(text))
	if strings.Trim(text, "0123456789.") == "" {
		text += "s"
	}
	parsed, err := time.ParseDuration(text)
	if err != nil || parsed <= 0 {
		return errors.New("write a time above zero, as 500ms, 30s, 5m or a number of seconds")
	}
	*d = Duration(parsed)
	return nil
}

// String is empty for a flag that has no value, so that help gives no default.
func (d *Duration) String() string {
	if *d == 0 {
		return ""
	}
	return time.Duration(*d).String()
}

// Type is the value's name in help texts.
func (*Duration) Type() string { return "TIME" }

type cpuList []int

func (l *cpuList) Set(text string) (err error) {
	*l, err = affinity.Parse(text)
	return err
}

func (l *cpuList) String() string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(*l), "[]"), " ", ",")
}
func (*cpuList) Type() string { return "LIST" }

func parseSwitch(text string) (bool, error) {
	switch strings.ToLower(strings.TrimSpace(text)) {
	case "on", "true", "yes", "1":
		return true, nil
	case "off", "false", "no", "0":
		return false, nil
	}
	return false, errors.New("write on or off")
}

type authOff bool

func (a *authOff) Set(text string) error {
	on, err := parseSwitch(text)
	if err == nil {
		*a = authOff(!on)
	}
	return err
}

func (a *authOff) String() string {
	if *a {
		return "off"
	}
	return "on"
}

func (*authOff) Type() string { return "on|off" }

type logLevel slog.Level

func (l *logLevel) Set(text string) error {
	if (*slog.Level)(l).UnmarshalText([]byte(strings.TrimSpace(text))) != nil {
		return errors.New("write debug, info, warn or error")
	}
	return nil
}

func (l *logLevel) String() string { return strings.ToLower(slog.Level(*l).String()) }
func (*logLevel) Type() string     { return "LEVEL" }
