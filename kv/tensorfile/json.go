package tensorfile

import (
	"bytes"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

// A jsonScanner reads the JSON of a safetensors header or index. encoding/json would hide
// faults there: it merges repeated keys, ignores case in field names, reads null
// as 0, and replaces broken text in a key.
type jsonScanner struct{ scanner }

// object calls member for each key of an object. member reads the value.
func (s *jsonScanner) object(member func(key string)) {
	s.expect("{")
	if s.take("}") {
		return
	}
	for more := true; more; more = s.take(",") {
		key := s.str()
		s.expect(":")
		member(key)
	}
	s.expect("}")
}

// naturals reads an array of at most limit integers.
func (s *jsonScanner) naturals(limit int) []int64 {
	values := []int64{}
	s.expect("[")
	if s.take("]") {
		return values
	}
	for more := true; more; more = s.take(",") {
		if len(values) == limit {
			s.want(fmt.Sprintf("at most %d numbers in the list", limit))
		}
		values = append(values, s.natural())
	}
	s.expect("]")
	return values
}

func (s *jsonScanner) str() string {
	if !s.take(`"`) {
		s.want("a string")
	}
	var text []byte
	for s.err == nil {
		switch r, n := utf8.DecodeRune(s.text[s.at:]); {
		case n == 0 || r < ' ':
			s.want("the rest of a string")
		case n == 1 && r == utf8.RuneError:
			s.want("UTF-8")
		case r == '"':
			s.at++
			return string(text)
		case r == '\\':
			text = utf8.AppendRune(text, s.escape())
		default:
			text = utf8.AppendRune(text, r)
			s.at += n
		}
	}
	return ""
}

// escape reads a character that starts with a backslash.
func (s *jsonScanner) escape() rune {
	if s.at+1 < len(s.text) {
		if i := strings.IndexByte(`"\/bfnrt`, s.text[s.at+1]); i >= 0 {
			s.at += 2
			return rune("\"\\/\b\f\n\r\t"[i])
		}
	}
	r := s.codeUnit("an escape sequence")
	if utf16.IsSurrogate(r) {
		const what = "both halves of a surrogate pair"
		if r = utf16.DecodeRune(r, s.codeUnit(what)); r == utf8.RuneError {
			s.want(what)
		}
	}
	return r
}

// codeUnit reads \u and four hexadecimal digits.
func (s *jsonScanner) codeUnit(what string) rune {
	if digits, ok := bytes.CutPrefix(s.text[s.at:], []byte(`\u`)); ok && len(digits) >= 4 {
		if unit, err := strconv.ParseUint(string(digits[:4]), 16, 16); err == nil {
			s.at += 6
			return rune(unit)
		}
	}
	s.want(what)
	return 0
}

// skip passes over a value of any kind.
func (s *jsonScanner) skip() {
	decoder := json.NewDecoder(bytes.NewReader(s.rest()))
	if decoder.Decode(new(json.RawMessage)) != nil {
		s.want("a JSON value")
		return
	}
	s.at += int(decoder.InputOffset())
}
