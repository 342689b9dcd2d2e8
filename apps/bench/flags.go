package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/pinion-ps/pinion/apps/bench/internal/round"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/settings"
)

// parseList reads items that are separated by commas.
func parseList[T any](text string, parse func(string) (T, error)) (items []T, err error) {
	for field := range strings.SplitSeq(text, ",") {
		item, err := parse(strings.TrimSpace(field))
		if err != nil {
			return nil, err
		}
		items = append(items, item)
	}
	return items, nil
}

func joinList[T any](items []T, format func(T) string) string {
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i] = format(item)
	}
	return strings.Join(texts, ",")
}

// maxSize keeps a mistyped size from exhausting the machine.
const maxSize = 64 << 30

type sizeList []int64

func (l *sizeList) Set(text string) (err error) {
	*l, err = parseList(text, func(field string) (int64, error) {
		size, err := settings.ParseSize(field)
		if err == nil && size > maxSize {
			err = fmt.Errorf("the largest size is %s", humanize.IBytes(maxSize))
		}
		return size, err
	})
	return err
}

func (l *sizeList) String() string {
	return joinList(*l, func(size int64) string {
		return strings.NewReplacer(".0", "", " ", "").Replace(humanize.IBytes(uint64(size)))
	})
}

func (*sizeList) Type() string { return "LIST" }

// check refuses a size that is not a whole number of elements.
func (l *sizeList) check(types ...dtype.Type) error {
	for _, t := range types {
		for _, size := range *l {
			if width := int64(t.Bits() / 8); size%width != 0 {
				return settings.Usage(fmt.Errorf("--size %d is not a whole number of %v values: give a multiple of %d", size, t, width))
			}
		}
	}
	return nil
}

type typeList []dtype.Type

func (l *typeList) Set(text string) (err error) {
	*l, err = parseList(text, func(field string) (dtype.Type, error) {
		t, err := dtype.Parse(field)
		if err != nil || !round.Checked(t) {
			return 0, errors.New("write any of float32, float64, float16, bfloat16, int32 and int64")
		}
		return t, nil
	})
	return err
}

func (l *typeList) String() string { return joinList(*l, dtype.Type.String) }
func (*typeList) Type() string     { return "LIST" }
