package client

import (
	"encoding/base64"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
)

func FuzzCursor(f *testing.F) {
	f.Add(`{"marks":[{"history":1,"until":9}],"open":true,"server":1,"at":{"bits":2,"bucket":3}}`)
	f.Fuzz(func(t *testing.T, text string) {
		if k, err := parseCursor(base64.RawURLEncoding.EncodeToString([]byte(text))); err != nil {
			require.ErrorIs(t, err, core.ErrInvalid)
		} else {
			require.True(t, k.Server >= 0 && k.Server <= len(k.Marks) && k.At.Bucket>>k.At.Bits == 0)
		}
	})
}
