package settings

import (
	"fmt"
	"strconv"
	"strings"
)

// A Number is a flag's value within bounds. It is always decimal, unlike pflag's,
// because launchers pad ranks with zeros.
type Number struct {
	Value       *int // nil if it has none
	Least, Most int
}

// Set checks the bounds.
func (n *Number) Set(text string) error {
	var value int
	err := between(n.Least, n.Most, &value).Set(text)
	if err == nil {
		n.Value = &value
	}
	return err
}

func (n *Number) String() string {
	if n.Value == nil {
		return ""
	}
	return strconv.Itoa(*n.Value)
}

// Type is the value's name in help texts.
func (*Number) Type() string { return "N" }

// between is a [Number] for a setting in which 0 stands for no value.
func between[T int | uint8](least, most int, to *T) parsed[T] {
	return parsed[T]{to, "N", func(text string) (T, error) {
		n, err := strconv.Atoi(strings.TrimSpace(text))
		if err != nil || n < least || n > most {
			return 0, fmt.Errorf("write a whole number from %d to %d", least, most)
		}
		return T(n), nil
	}}
}
