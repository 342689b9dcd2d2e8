package settings

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"

	"github.com/pinion-ps/pinion/core/fabric"
)

// A tlsSwitch is empty until it is set, and then "on" or "off".
type tlsSwitch string

func (s *tlsSwitch) Set(text string) error {
	on, err := parseSwitch(text)
	if *s = "off"; on {
		*s = "on"
	}
	return err
}

func (s *tlsSwitch) String() string { return string(*s) }
func (*tlsSwitch) Type() string     { return "bool" }

type tlsFiles struct {
	wanted                        tlsSwitch
	certificate, key, authorities string
}

// load takes any of the files as asking for TLS.
func (f *tlsFiles) load() (*fabric.TLS, error) {
	switch {
	case *f == tlsFiles{}:
		return nil, nil
	case *f == tlsFiles{wanted: f.wanted}:
		return &fabric.TLS{Off: f.wanted == "off"}, nil
	case f.wanted == "off":
		return nil, Usage(errors.New("--tls=off leaves no use for --tls-cert, --tls-key and --tls-ca: leave out the one or the others"))
	case f.certificate == "" || f.authorities == "":
		return nil, Usage(errors.New("give both --tls-cert and --tls-ca, or --tls alone"))
	}
	pair, err := tls.LoadX509KeyPair(f.certificate, cmp.Or(f.key, f.certificate))
	if err != nil {
		return nil, fmt.Errorf("load the certificate %q and its key: %w", f.certificate, err)
	}
	text, err := os.ReadFile(f.authorities)
	if err != nil {
		return nil, fmt.Errorf("load the authorities: %w", err)
	}
	authorities := x509.NewCertPool()
	if !authorities.AppendCertsFromPEM(text) {
		return nil, fmt.Errorf("%q holds no certificate in PEM", f.authorities)
	}
	return &fabric.TLS{Certificate: &pair, Authorities: authorities}, nil
}
