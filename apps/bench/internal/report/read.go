package report

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"reflect"
	"regexp"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
	"github.com/pinion-ps/pinion/core/textfile"
)

// Limits of the input. A browser still opens a report of so many results in a moment.
const (
	maxFile    = 32 << 20
	maxResults = 20_000
	maxName    = 512

	// A figure that is not 0 lies between these.
	leastFigure, mostFigure = 1e-12, 1e19
)

// between matches what may stand between results: spaces, the punctuation of an array, and lines of notes.
var between = regexp.MustCompile(`^(?:[\s\[,\]]+|#.*)*`)

func skip(text []byte) []byte { return text[len(between.Find(text)):] }

// Read appends the results that "bench --json" has printed to a file.
func Read(results []measure.Result, name string, in io.Reader) ([]measure.Result, error) {
	text, err := io.ReadAll(io.LimitReader(textfile.NewReader(in), maxFile+1))
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", name, err)
	}
	if len(text) > maxFile {
		return nil, fmt.Errorf("%s is longer than the limit of %d MiB\ngive a file that \"bench --json\" has printed", name, maxFile>>20)
	}
	before := len(results)
	for rest := skip(text); len(rest) > 0; rest = skip(rest) {
		r, length, err := decode(rest)
		if err == nil && len(results) == maxResults {
			err = fmt.Errorf("a report holds at most %d results\nmake several reports", maxResults)
		}
		if err != nil {
			line := 1 + bytes.Count(text[:len(text)-len(rest)], []byte("\n"))
			return nil, fmt.Errorf("%s:%d: %w", name, line, err)
		}
		results, rest = append(results, r), rest[length:]
	}
	if len(results) == before {
		return nil, fmt.Errorf("%s holds no results\n%s", name, saveThem)
	}
	return results, nil
}

const saveThem = "save only the output of a measurement with --json, as in: bench latency --json >results.json"

// decode reads the result at the start of text, and returns its length.
func decode(text []byte) (r measure.Result, length int, err error) {
	if text[0] != '{' {
		return r, 0, fmt.Errorf("this is not a JSON object\n%s", saveThem)
	}
	var fields map[string]json.RawMessage
	decoder := json.NewDecoder(bytes.NewReader(text))
	if err = decoder.Decode(&fields); err != nil {
		return r, 0, fmt.Errorf("the result that starts here is cut short or damaged: %w\nmend it, or remove it", err)
	}
	for _, name := range []string{"test", "provider", "bytes", "p50_us", "p99_us", "gb_per_s", "verified"} {
		if value := string(fields[name]); value == "" || value == "null" || value == `""` {
			return r, 0, fmt.Errorf("this is not a result, since it has no %q\n%s", name, saveThem)
		}
	}
	length = int(decoder.InputOffset())
	err = json.Unmarshal(text[:length], &r)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return r, 0, fmt.Errorf("%q is a JSON %.40s, and must be %s", wrong.Field, wrong.Value, kinds[wrong.Type.Kind()])
	}
	return r, length, errors.Join(err, checkLimits(r))
}

var kinds = map[reflect.Kind]string{
	reflect.Int: "a whole number", reflect.Int64: "a whole number", reflect.Float64: "a number", reflect.String: "text in quotes", reflect.Bool: "true or false",
}

func checkLimits(r measure.Result) error {
	for name, value := range r.Fields() {
		var x float64
		switch v := reflect.ValueOf(value); {
		case v.CanInt():
			x = float64(v.Int())
		case v.CanFloat():
			x = v.Float()
		case v.Kind() == reflect.String && v.Len() > maxName:
			return fmt.Errorf("%q has %d bytes, and the limit is %d", name, v.Len(), maxName)
		}
		if x != 0 && (x < leastFigure || x > mostFigure) {
			return fmt.Errorf("%q is %v, and must be 0 or from %g to %g", name, value, leastFigure, mostFigure)
		}
	}
	return nil
}
