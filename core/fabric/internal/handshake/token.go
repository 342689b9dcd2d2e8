package handshake

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/textfile"
)

const (
	tokenVariable = "PINION_TOKEN"
	maxToken      = 4096
)

// LoadToken returns the token from file, the variable or the user's own file, whichever is given first.
func LoadToken(file string) (string, error) {
	if file != "" {
		return readToken(file)
	}
	if token := strings.TrimSpace(os.Getenv(tokenVariable)); token != "" {
		return token, nil
	}
	file, err := defaultTokenFile()
	if err == nil {
		err = createToken(file)
	}
	if err != nil {
		return "", core.Errorf(core.ErrAuth, "make a token file: %w", err).
			Fix("set %s to the same secret for every process of the job, or give --token-file", tokenVariable)
	}
	return readToken(file)
}

func defaultTokenFile() (string, error) {
	dir, err := os.UserConfigDir()
	return filepath.Join(dir, "pinion", "token"), err
}

// createToken leaves a whole token at file, whoever wins the race to make it.
// A hard link never replaces a file, and is atomic on NFS too.
func createToken(file string) error {
	if _, err := os.Stat(file); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(file), 0o700); err != nil {
		return err
	}
	f, err := os.CreateTemp(filepath.Dir(file), ".token-*")
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(f.Name()) }()
	_, err = f.WriteString(rand.Text() + "\n")
	if err = errors.Join(err, f.Sync(), f.Close()); err != nil {
		return err
	}
	if err = os.Link(f.Name(), file); errors.Is(err, fs.ErrExist) {
		return nil
	}
	return err
}

func readToken(file string) (string, error) {
	text, err := textfile.Read(file, maxToken)
	if err != nil {
		return "", core.Errorf(core.ErrAuth, "read the token: %w", err)
	}
	token := strings.TrimSpace(string(text))
	if token == "" || len(text) > maxToken {
		return "", core.Errorf(core.ErrAuth, "the token file %s is empty, or longer than %d bytes", file, maxToken).
			Fix("put the job's secret in it, on one line")
	}
	return token, nil
}

func errWrongToken() error {
	file, err := defaultTokenFile()
	if err != nil {
		file = "~/.config/pinion/token"
	}
	return core.Errorf(core.ErrAuth, "its token differs from ours").
		Fix("give every process of the job the same token: set %s, or give --token-file, or copy %s from the scheduler's host",
			tokenVariable, file)
}
