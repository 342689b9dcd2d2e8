package settings

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/agnivade/levenshtein"
	"github.com/pelletier/go-toml/v2"
	"github.com/spf13/pflag"

	"github.com/pinion-ps/pinion/core/textfile"
)

// maxFile is far more than any list of settings needs. It stops a tensor file that
// was named by mistake, and bounds how deep the parser can be made to recurse.
const maxFile = 64 << 10

// readFile sets the flags that have no value yet.
func readFile(path string, flags *pflag.FlagSet, others []*pflag.FlagSet) error {
	text, err := textfile.Read(path, maxFile)
	if err != nil {
		return fmt.Errorf("read the settings: %w", err)
	}
	if err = applyFile(text, flags, others); err != nil {
		return fmt.Errorf("the settings in %q: %w", path, err)
	}
	return nil
}

func applyFile(text []byte, flags *pflag.FlagSet, others []*pflag.FlagSet) error {
	values, err := parseFile(text)
	if err != nil {
		return err
	}
	known := func(key string) bool {
		has := func(set *pflag.FlagSet) bool { return set.Lookup(key) != nil }
		return isSetting(key) && key != "config" && (has(flags) || slices.ContainsFunc(others, has))
	}
	for _, key := range slices.Sorted(maps.Keys(values)) {
		if !known(key) {
			return unknownKey(key, values[key], known, append(others, flags))
		}
		f := flags.Lookup(key)
		if f == nil || f.Changed {
			continue
		}
		value, err := asFlag(values[key])
		if err != nil {
			return fmt.Errorf("invalid value for the key %s: %w", key, err)
		}
		if value == "" {
			continue
		}
		if err = set(f, value); err != nil {
			return fmt.Errorf("invalid value %q for the key %s: %w", value, key, err)
		}
	}
	return nil
}

func parseFile(text []byte) (values map[string]any, err error) {
	if len(text) > maxFile {
		return nil, fmt.Errorf("the file is longer than the limit of %d KiB", maxFile>>10)
	}
	err = toml.Unmarshal(text, &values)
	if syntax := new(toml.DecodeError); errors.As(err, &syntax) {
		line, _ := syntax.Position()
		return nil, fmt.Errorf("line %d: %w\nwrite TOML in UTF-8, with each key once and text in quotes: pin-budget = \"8MiB\"", line, err)
	}
	return values, err
}

func unknownKey(key string, value any, known func(string) bool, sets []*pflag.FlagSet) error {
	usual := strings.TrimPrefix(strings.TrimLeft(strings.ReplaceAll(strings.ToLower(key), "_", "-"), "-"), "pinion-")
	remedy := suggest(usual, "keys are named as the flags that --help lists", sets...)
	if _, table := value.(map[string]any); table {
		remedy = "put every key at the top of the file, under no [table]"
	} else if known(usual) {
		remedy = "write it as " + usual
	} else if usual == "token" {
		remedy = "put the secret in a file of its own, and name that with token-file"
	}
	return fmt.Errorf("unknown key %q\n%s", key, remedy)
}

// suggest names the setting that is nearest to a wrong name, if one is near.
func suggest(wrong, otherwise string, sets ...*pflag.FlagSet) string {
	wrong = strings.ToLower(wrong[:min(len(wrong), 100)])
	nearest, least := "", len(wrong)/2+1
	for _, set := range sets {
		set.VisitAll(func(f *pflag.Flag) {
			distance := levenshtein.ComputeDistance(wrong, f.Name)
			if len(wrong) > 3 && (strings.Contains(f.Name, wrong) || len(f.Name) > 3 && strings.Contains(wrong, f.Name)) {
				distance = min(distance, 2)
			}
			if isSetting(f.Name) && f.Name != "config" && !f.Hidden && distance < least {
				nearest, least = f.Name, distance
			}
		})
	}
	if nearest == "" {
		return otherwise
	}
	return "did you mean " + nearest + "?"
}

// asFlag gives a value as it would be written on the command line.
func asFlag(value any) (string, error) {
	switch v := value.(type) {
	case string, bool, int64:
		return fmt.Sprint(v), nil
	case float64:
		return strconv.FormatFloat(v, 'f', -1, 64), nil
	case []any:
		if len(v) == 0 {
			return "", errors.New("the list is empty")
		}
		items := make([]string, len(v))
		for i := range v {
			var err error
			if items[i], err = asFlag(v[i]); err != nil {
				return "", err
			}
		}
		return strings.Join(items, ","), nil
	}
	return "", errors.New("give text in quotes, a number, true, false or a list")
}
