package main

import (
	"errors"
	"fmt"
	"math/bits"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/pinion-ps/pinion/apps/kvserver/internal/client"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/settings"
	"github.com/pinion-ps/pinion/mempool"
)

// files checks that a command was given at least one file if least is 1, and no argument if it is 0.
func files(least int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		switch {
		case len(args) < least:
			return fmt.Errorf("%s needs a FILE", cmd.Name())
		case least == 0 && len(args) > 0:
			return fmt.Errorf("unexpected argument %q: the usage is %s %s", args[0], cmd.Root().Name(), cmd.Use)
		}
		return nil
	}
}

func addOutput(cmd *cobra.Command, out *client.Output) {
	cmd.Flags().StringVarP(&out.Path, "output", "o", "", "the .npy, .npz or .safetensors `FILE` to write, whole or not at all")
	cmd.Flags().BoolVar(&out.Compress, "compress", false, "compress an .npz file, as numpy.savez_compressed does")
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

// A memlockLimit is the value of --memlock. It is nil without the flag.
type memlockLimit struct{ value *int64 }

// Set refuses a bare number, because ulimit counts in KiB and other sizes in bytes.
func (m *memlockLimit) Set(text string) error {
	switch text = strings.ToLower(strings.TrimSpace(text)); {
	case text == "unlimited" || text == "infinity":
		m.value = new(int64(mempool.Unlimited))
		return nil
	case !strings.ContainsFunc(text, unicode.IsLetter):
		return errors.New("give a unit, as in 8MiB or 8192k, or write unlimited: ulimit -l counts in KiB")
	}
	n, err := settings.ParseSize(text)
	m.value = &n
	return err
}

func (m *memlockLimit) String() string {
	if m.value == nil {
		return ""
	}
	return fmt.Sprint(*m.value, "B")
}

func (*memlockLimit) Type() string { return "SIZE" }

type pageSize int

func (p *pageSize) Set(text string) error {
	n, err := settings.ParseSize(text)
	if err == nil && (n < 4<<10 || n > 64<<10 || bits.OnesCount64(uint64(n)) != 1) {
		return errors.New("write a power of two from 4k to 64k")
	}
	*p = pageSize(n)
	return err
}

func (p *pageSize) String() string { return fmt.Sprint(*p) }
func (*pageSize) Type() string     { return "SIZE" }

// maxPlanned limits the tensors of a plan, which maps as much address space.
const maxPlanned = 1 << 40

type tensorSizes []int64

func (t *tensorSizes) Set(text string) error {
	var total int64
	for _, n := range *t {
		total += n
	}
	for item := range strings.SplitSeq(text, ",") {
		n, err := settings.ParseSize(item)
		if err != nil {
			return err
		}
		if total += min(n, maxPlanned+1); total > maxPlanned {
			return errors.New("a plan takes up to 1 TiB of tensors")
		}
		*t = append(*t, n)
	}
	return nil
}

func (t *tensorSizes) String() string { return strings.Trim(fmt.Sprint(*t), "[]") }
func (*tensorSizes) Type() string     { return "LIST" }
