package report

import (
	"bytes"
	"encoding/json"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
)

const oneResult = `{"test":"latency","provider":"shm","bytes":8,"p50_us":0.4,"p99_us":0.9,"gb_per_s":0.02,"verified":true}`

func read(text string) ([]measure.Result, error) { return Read(nil, "r.json", strings.NewReader(text)) }

// saved is the output of real runs.
func saved(t testing.TB) (string, []measure.Result) {
	text, err := os.ReadFile("testdata/results.json")
	require.NoError(t, err)
	results, err := read(string(text))
	require.NoError(t, err)
	require.Len(t, results, bytes.Count(text, []byte("\n")))
	return string(text), results
}

func TestFilesAreReadAsPeopleSaveThem(t *testing.T) {
	text, want := saved(t)
	indented, err := json.MarshalIndent(want, "", "  ")
	require.NoError(t, err)
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
	require.NoError(t, err)
	for name, variant := range map[string]string{
		"CRLF":                   strings.ReplaceAll(text, "\n", "\r\n"),
		"blank lines":            "\n" + strings.ReplaceAll(text, "\n", " \n\t\n"),
		"a byte order mark":      "\ufeff" + text,
		"joined with no newline": strings.ReplaceAll(text, "\n", ""),
		"unknown fields":         strings.ReplaceAll(text, `{"test"`, `{"host":{"cores":[1,2]},"test"`),
		"notes":                  "# node 1\n" + text + "# the end",
		"an indented array":      string(indented),
		"UTF-16":                 utf16,
	} {
		got, err := read(variant)
		require.NoError(t, err, name)
		require.Equal(t, want, got, name)
	}
}

func TestBadInputIsNamedByFileAndLine(t *testing.T) {
	with := func(old, replacement string) string { return strings.Replace(oneResult, old, replacement, 1) }
	for bad, message := range map[string]string{
		"test  provider  size":                   "r.json:3: this is not a JSON object\nsave only",
		oneResult[:40]:                           "r.json:3: the result that starts here is cut short",
		oneResult[:40] + "\n" + oneResult:        "r.json:3: the result that starts here is cut short",
		`{"setting":"depth"}`:                    `r.json:3: this is not a result, since it has no "test"`,
		with("0.4", "null"):                      `r.json:3: this is not a result, since it has no "p50_us"`,
		with(":8", ":\n\"8\""):                   `r.json:3: "bytes" is a JSON string, and must be a whole number`,
		with(":8", ":8.0"):                       `r.json:3: "bytes" is a JSON number 8.0, and must be a whole number`,
		with("0.9", "-1"):                        `r.json:3: "p99_us" is -1, and must be`,
		with("0.9", "1e300"):                     `r.json:3: "p99_us" is 1e+300, and must be`,
		with("shm", strings.Repeat("x", 513)):    `r.json:3: "provider" has 513 bytes, and the limit is 512`,
		strings.Repeat(" ", maxFile) + oneResult: "r.json is longer than the limit of 32 MiB",
	} {
		_, err := read(oneResult + "\r\n\n" + bad)
		require.ErrorContains(t, err, message)
	}
	_, err := read("\ufeff\n")
	require.ErrorContains(t, err, "r.json holds no results")
	_, err = Read(make([]measure.Result, maxResults-1), "r.json", strings.NewReader(oneResult+"\n"+oneResult))
	require.ErrorContains(t, err, "r.json:2: a report holds at most 20000")
}

// Whatever is read can be drawn, converted and read again.
func FuzzRead(f *testing.F) {
	f.Add(oneResult + "\r\n" + strings.NewReplacer(":8", ":0", "0.4", "1e-12", "0.02", "1e19").Replace(oneResult))
	f.Add(strings.Replace(oneResult, "{", `{"peer":"ucx","speedup":2,"speedup_least":3,"target":1,"pin_budget_bytes":1,`, 1) +
		strings.Replace(oneResult, "{", `{"pin_budget_bytes":9223372036854775807,`, 1))
	f.Fuzz(func(t *testing.T, text string) {
		results, err := read(text)
		if err != nil {
			require.ErrorContains(t, err, "r.json")
			return
		}
		var page, again bytes.Buffer
		require.NoError(t, Write(&page, nil, results))
		require.NotRegexp(t, `\s(c?[xy][12]?|d|points|transform)="[^"]*(NaN|Inf|Zgotmpl)`, page.String())
		for _, p := range []measure.Printer{{Out: &again, Format: measure.JSON}, {Out: io.Discard, Format: measure.CSV}, {Out: io.Discard, Format: measure.Benchstat}} {
			for _, r := range results {
				require.Equal(t, r.Check(), p.Print(r))
			}
		}
		reread, err := read(again.String())
		require.NoError(t, err)
		require.Equal(t, results, reread)
	})
}
