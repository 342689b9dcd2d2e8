package handshake

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
)

func TestRacersMakeOnePrivateToken(t *testing.T) {
	home := t.TempDir()
	t.Setenv("XDG_CONFIG_HOME", home)
	t.Setenv(tokenVariable, "")
	tokens, errs := make([]string, 16), make([]error, 16)
	var racers sync.WaitGroup
	for i := range tokens {
		racers.Go(func() { tokens[i], errs[i] = LoadToken("") })
	}
	racers.Wait()
	require.NoError(t, errors.Join(errs...))
	require.GreaterOrEqual(t, len(tokens[0]), 26)
	require.Len(t, slices.Compact(tokens), 1)

	files, err := os.ReadDir(filepath.Join(home, "pinion"))
	require.NoError(t, err)
	require.Len(t, files, 1)
	info, err := files[0].Info()
	require.NoError(t, err)
	require.Equal(t, os.FileMode(0o600), info.Mode())
}

func TestTokenSources(t *testing.T) {
	t.Setenv(tokenVariable, " variable\n")
	file := filepath.Join(t.TempDir(), "token")
	token, err := LoadToken("")
	require.NoError(t, err)
	require.Equal(t, "variable", token)

	_, err = LoadToken(file)
	require.ErrorIs(t, err, os.ErrNotExist)
	for text, want := range map[string]string{"\ufeffsecret\r\n": "secret", "\xff\xfeo\x00k\x00\n\x00": "ok", " \n": "", strings.Repeat("x", maxToken+1): ""} {
		require.NoError(t, os.WriteFile(file, []byte(text), 0o600))
		token, err = LoadToken(file)
		require.Equal(t, want, token)
		if want == "" {
			require.ErrorIs(t, err, core.ErrAuth)
		}
	}
}
