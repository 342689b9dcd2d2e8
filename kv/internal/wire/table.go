package wire

import (
	"encoding/json"

	"github.com/pinion-ps/pinion/kv/internal/storage/rows"
)

// MaxBagIDs limits the ids of one request for bags, which with their weights and the key must fit a message.
const MaxBagIDs = 3 << 10

// Lists cuts up the payload of a request for rows: their ids; or for bags, where each ends, the ids, and perhaps their weights.
func (r *Request) Lists(payload []byte) (ids, ends, weights []byte, ok bool) {
	count, each := int(r.Shape[0]), 8
	if !r.Flags.Has(FlagBags) {
		return payload, nil, nil, len(payload) == each*count
	}
	if r.Flags.Has(FlagWeighted) {
		each += 4
	}
	rest := len(payload) - 2*count
	if rest < 0 || rest%each != 0 || rest/each > MaxBagIDs || r.Op != PullRows {
		return nil, nil, nil, false
	}
	end := 0
	for i := range count {
		if next := int(le.Uint16(payload[2*i:])); next >= end {
			end = next
		} else {
			return nil, nil, nil, false
		}
	}
	return payload[2*count:][:rest/each*8], payload[:2*count], payload[2*count+rest/each*8:], end == rest/each
}

// A TableEntry is one server's part of a table.
type TableEntry struct {
	Key     []byte      `json:"key"`
	Width   int         `json:"width"`
	Init    rows.Init   `json:"init"`
	Policy  rows.Policy `json:"policy,omitzero"`
	Rows    int64       `json:"rows"`
	Bytes   int64       `json:"bytes"`             // of memory
	Waiting int64       `json:"waiting,omitempty"` // ids whose updates are counted
	TableCounts
}

// TableCounts are since the server started. Package kv documents them.
type TableCounts struct {
	Misses      int64 `json:"misses,omitempty"`
	Admissions  int64 `json:"admissions,omitempty"`
	Evictions   int64 `json:"evictions,omitempty"`
	Expirations int64 `json:"expirations,omitempty"`
}

// Plus adds another server's figures.
func (e TableEntry) Plus(f TableEntry) TableEntry {
	e.Rows, e.Bytes, e.Waiting = e.Rows+f.Rows, e.Bytes+f.Bytes, e.Waiting+f.Waiting
	e.TableCounts = TableCounts{e.Misses + f.Misses, e.Admissions + f.Admissions, e.Evictions + f.Evictions, e.Expirations + f.Expirations}
	return e
}

// A ScanQuery asks for the next page of the ids that have gone since a time, up to Until, and then of those that have been written since.
type ScanQuery struct {
	Width int       `json:"width"`
	Init  rows.Init `json:"init"`
	Since rows.Time `json:"since,omitempty"` // 0 for all rows
	Until rows.Time `json:"until,omitempty"`
	At    ScanPlace `json:"at,omitzero"`
	Most  int       `json:"most,omitempty"` // rows; with 0, the page has no ids
}

// A ScanPlace is how far a scan has come on one server.
type ScanPlace struct {
	Grave rows.Time `json:"grave,omitempty"`
	rows.Place
}

// ParseScanQuery decodes and checks one.
func ParseScanQuery(payload []byte) (q ScanQuery, err error) {
	if json.Unmarshal(payload, &q) != nil || q.Most < 0 || q.Most > MaxRows || !q.At.Valid() || q.Init.Check() != nil {
		return q, Malformed("scan")
	}
	return q, nil
}

// A ScanPage answers one.
type ScanPage struct {
	// Times and places mean something only within one History. Every change after the page is later than Mark. The graves begin after Horizon.
	History uint64    `json:"history"`
	Mark    rows.Time `json:"mark"`
	Horizon rows.Time `json:"horizon"`

	IDs  []byte    `json:"ids,omitempty"`
	Gone bool      `json:"gone,omitempty"` // they have no rows
	At   ScanPlace `json:"at,omitzero"`
	Done bool      `json:"done,omitempty"`
}
