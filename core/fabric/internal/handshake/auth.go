package handshake

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"io"
	"slices"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/netif"
)

// Version is that of everything which two processes say to each other.
const Version = 5

// MaxJobName limits the name of a job.
const MaxJobName = 256

// The greeting is the magic, the version and a byte of flags. Its shape never changes,
// so that processes of any two releases can name each other's version when they refuse.
const (
	magic = "PINION"

	flagTLS    = 1 << 7 // the sender asks for TLS at any address
	flagPublic = 1 << 6 // it sees a public address at either end
	flagPlain  = 1 << 5 // it has TLS turned off

	nonceSize = 32
)

// greet returns both greetings, the dialer's first, and settles whether a TLS handshake follows. The proofs
// cover the greetings, so nobody in between can take a flag out.
func (b *bootstrap) greet() ([]byte, error) {
	flags := b.host.cfg.TLS.flags()
	if netif.Public(b.Local.Addr()) || netif.Public(b.Remote.Addr()) {
		flags |= flagPublic
	}
	ours := append([]byte(magic), Version, flags)
	if b.dialed {
		if _, err := b.conn.Write(ours); err != nil {
			return nil, err
		}
	}
	theirs := make([]byte, len(ours))
	if _, err := io.ReadFull(b.conn, theirs); err != nil {
		return nil, err
	}
	if string(theirs[:len(magic)]) != magic {
		return nil, core.Errorf(core.ErrProtocol, "it does not speak Pinion's protocol").Fix("check the address and the port")
	}
	both := slices.Concat(ours, theirs)
	if !b.dialed {
		both = slices.Concat(theirs, ours)
		if _, err := b.conn.Write(ours); err != nil {
			return nil, err
		}
	}
	if version := theirs[len(magic)]; version != Version {
		return nil, core.Errorf(core.ErrVersion, "it speaks version %d of the protocol, and this process speaks version %d", version, Version).
			Fix("run the same release of Pinion in every process of the job")
	}
	either, differs := flags|theirs[len(magic)+1], flags^theirs[len(magic)+1]
	switch {
	case differs&flagTLS != 0:
		return nil, core.Errorf(core.ErrAuth, "only one of the two processes runs with --tls").Fix("give it to every process of the job, or to none")
	case differs&flagPlain != 0 && either&flagPublic != 0:
		return nil, core.Errorf(core.ErrAuth, "a connection with a public address is encrypted, and only one of the two processes runs with --tls=off").
			Fix("give it to every process of the job, or to none")
	}
	b.encrypted = flags&flagPlain == 0 && either&(flagTLS|flagPublic) != 0
	return both, nil
}

// authenticate has each side prove that it knows the token, by an HMAC over both sides' random
// challenges. The dialer goes first, so that whoever dials gets nothing to try guesses against.
// A dialer that wants a certain identity gives no proof to a listener with another.
func (b *bootstrap) authenticate(identity string) error {
	cfg := &b.host.cfg
	greeting, err := b.greet()
	var binding []byte
	if err == nil && b.encrypted {
		binding, err = b.encrypt()
	}
	if err != nil {
		return err
	}
	nonce := make([]byte, nonceSize)
	_, _ = rand.Read(nonce) // It is documented never to fail.
	hello, err := b.swap(message{Step: stepHello, Identity: identity, Job: cfg.Job, Nonce: nonce, NoAuth: cfg.NoAuth})
	switch {
	case err != nil:
		return err
	case len(hello.Nonce) != nonceSize || len(hello.Job) > MaxJobName:
		return core.Errorf(core.ErrProtocol, "it sent a malformed hello")
	case hello.Identity != identity && identity != "" && (b.dialed || hello.Identity != ""):
		return errElsewhere
	case hello.Job != cfg.Job:
		return core.Errorf(core.ErrRefused, "it belongs to job %q, and this process to job %q", hello.Job, cfg.Job).
			Fix("check the address, or give both the same --job")
	case hello.NoAuth != cfg.NoAuth:
		return core.Errorf(core.ErrAuth, "only one of the two processes runs with --auth off").
			Fix("give every process of the job the same token, or all of them --auth off")
	}
	nonces := slices.Concat(nonce, hello.Nonce)
	if !b.dialed {
		nonces = slices.Concat(hello.Nonce, nonce)
	}
	sign := func(purpose string) []byte {
		mac := hmac.New(sha256.New, []byte(cfg.Token))
		mac.Write(slices.Concat(greeting, nonces, binding, []byte(purpose+"\x00"+cfg.Job)))
		return mac.Sum(nil)
	}
	b.secret = sign("link")

	if b.dialed {
		answer, err := b.swap(message{Step: stepProof, Proof: sign("dialer")})
		if err == nil && !hmac.Equal(answer.Proof, sign("listener")) {
			return errWrongToken()
		}
		return err
	}
	proof, err := b.expect(stepProof)
	if err != nil {
		return err
	}
	if !hmac.Equal(proof.Proof, sign("dialer")) {
		_ = b.send(message{Step: stepProof})
		return errWrongToken()
	}
	return b.send(message{Step: stepProof, Proof: sign("listener")})
}
