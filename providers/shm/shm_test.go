package shm

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/pinion-ps/pinion/core"
)

// A bootID is a peer that gives its boot id, and then fails.
type bootID struct {
	core.Meeting
	id    string
	given bool
}

var errWentOn = errors.New("the set-up went on")

func (*bootID) Dialed() bool { return true }

func (b *bootID) Exchange(context.Context, []byte) ([]byte, error) {
	if b.given {
		return nil, errWentOn
	}
	b.given = true
	return []byte(b.id), nil
}

func TestOnlyAnotherBootIDMeansAnotherHost(t *testing.T) {
	for ids, want := range map[[2]string]error{
		{"here", "there"}: core.ErrUnavailable, {"here", "here"}: errWentOn, {"here", ""}: errWentOn, {"", "there"}: errWentOn,
	} {
		_, err := (&endpoint{boot: []byte(ids[0])}).Connect(t.Context(), &bootID{id: ids[1]})
		assert.ErrorIs(t, err, want, ids)
	}
}
