package tensorfile

import (
	"bytes"
	"cmp"
	"strconv"
	"strings"
)

const spaces = " \t\r\n"

// A scanner reads what headers and indexes have in common: punctuation and
// integers. The first error sticks, and nothing matches after it, so a parser
// need only check at its end.
type scanner struct {
	text []byte
	what string // the text is, if not a header
	at   int
	err  error
}

func (s *scanner) fail(err error) {
	if s.err == nil {
		s.err = err
	}
}

// want fails because the text does not go on with what it should.
func (s *scanner) want(what string) {
	if s.err != nil {
		return
	}
	found := "its end"
	if rest := s.text[s.at:]; len(rest) > 0 {
		found = strconv.Quote(string(rest[:min(len(rest), 20)]))
	}
	s.err = invalid("the %s is malformed at its byte %d: expected %s, found %s", cmp.Or(s.what, "header"), s.at, what, found).Fix(copyAgain)
}

// rest skips spaces and gives the text that is left, or nothing after an error.
func (s *scanner) rest() []byte {
	if s.err != nil {
		return nil
	}
	for s.at < len(s.text) && strings.IndexByte(spaces, s.text[s.at]) >= 0 {
		s.at++
	}
	return s.text[s.at:]
}

// take consumes token if it comes next.
func (s *scanner) take(token string) bool {
	if !bytes.HasPrefix(s.rest(), []byte(token)) {
		return false
	}
	s.at += len(token)
	return true
}

func (s *scanner) expect(token string) {
	if !s.take(token) {
		s.want(strconv.Quote(token))
	}
}

// natural reads an integer that is not negative.
func (s *scanner) natural() int64 {
	rest, n := s.rest(), 0
	for n < min(len(rest), 20) && '0' <= rest[n] && rest[n] <= '9' {
		n++
	}
	value, err := strconv.ParseInt(string(rest[:n]), 10, 64)
	if err != nil || n > 1 && rest[0] == '0' {
		s.want("a whole number that is neither negative nor 2^63 or more")
		return 0
	}
	s.at += n
	return value
}

// finish checks that only padding is left, and returns the first error.
func (s *scanner) finish() error {
	if len(s.rest()) > 0 {
		s.want("only spaces")
	}
	return s.err
}
