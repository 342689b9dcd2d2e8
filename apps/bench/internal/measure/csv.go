package measure

import (
	"encoding/csv"
	"fmt"
	"io"
	"strings"
)

// writeCSV gives each field of the JSON form a column. A field that JSON leaves out is empty.
func writeCSV(out io.Writer, r Result, head bool) error {
	var names, cells []string
	for name, value := range r.Fields() {
		names, cells = append(names, name), append(cells, cell(value))
	}
	rows := [][]string{names, cells}
	if !head {
		rows = rows[1:]
	}
	return csv.NewWriter(out).WriteAll(rows)
}

func cell(value any) string {
	switch v := value.(type) {
	case nil:
		return ""
	case float64:
		return number(v)
	case string:
		// A spreadsheet would run such text as a formula.
		if v = Printable(v); strings.IndexAny(strings.TrimSpace(v), "=+-@") == 0 {
			return "'" + v
		}
		return v
	}
	return fmt.Sprint(value)
}
