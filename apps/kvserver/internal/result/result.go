// Package result prints what a command has to show, for people or as JSON.
package result

import (
	"encoding/json"
	"fmt"
	"io"
)

// A Printer writes each result in one go, so that its lines stay whole.
type Printer struct {
	Out  io.Writer
	JSON bool
}

// Print takes what a call returned. It prints the result, unless the call failed.
func (p Printer) Print(result fmt.Stringer, err error) error {
	if err != nil {
		return err
	}
	if p.JSON {
		err = json.NewEncoder(p.Out).Encode(result)
	} else {
		_, err = fmt.Fprintln(p.Out, result)
	}
	if err != nil {
		return fmt.Errorf("the work is done, but its result cannot be printed: %w", err)
	}
	return nil
}
