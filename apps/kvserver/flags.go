package main

import (
	"errors"
	"fmt"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/pinion-ps/pinion/kv"
)

// files checks that a command was given no arguments but n files, where n is 0 or 1.
func files(n int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		switch {
		case len(args) < n:
			return fmt.Errorf("%s needs a FILE", cmd.Name())
		case len(args) > n:
			return fmt.Errorf("unexpected argument %q: the usage is %s %s", args[n], cmd.Root().Name(), cmd.Use)
		}
		return nil
	}
}

// A keyName is the value of --key. It is nil without the flag, because a key may be empty.
type keyName struct{ value *string }

// Set refuses what no safetensors file can hold: once stored, such a key would fail every pull of all keys.
func (k *keyName) Set(text string) error {
	switch {
	case len(text) > kv.MaxKeyLength:
		return fmt.Errorf("a key has at most %d bytes", kv.MaxKeyLength)
	case !utf8.ValidString(text):
		return errors.New("a key must be UTF-8 text")
	case text == "__metadata__":
		return errors.New("safetensors files keep that name for their metadata")
	}
	k.value = &text
	return nil
}

func (k *keyName) String() string {
	if k.value == nil {
		return ""
	}
	return *k.value
}

func (*keyName) Type() string { return "NAME" }
