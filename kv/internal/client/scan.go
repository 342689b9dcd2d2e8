package client

import (
	"context"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"slices"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/async"
	"github.com/pinion-ps/pinion/kv/internal/storage/rows"
	"github.com/pinion-ps/pinion/kv/internal/tensor"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// Now is the cursor that skips all that has been written.
const Now = "now"

const (
	// A page of wide rows has fewer of them, but never so few that the ids which share a hash would not fit.
	pageBytes = 8 << 20
	leastRows = 16
)

// A RowBatch is a page of a scan. Package kv documents it.
type RowBatch struct {
	Reset  bool
	Gone   []uint64
	IDs    []uint64
	Rows   []float32
	Cursor string
	Done   bool
}

// A cursor has all the state of a scan, and the servers have none. A pass goes through the servers in turn.
type cursor struct {
	Marks  []mark         `json:"marks"`
	Open   bool           `json:"open,omitempty"` // a pass is under way
	Server int            `json:"server,omitempty"`
	At     wire.ScanPlace `json:"at,omitzero"`
}

// A mark says that the reader has one server's changes up to Since, and after this pass up to Until.
type mark struct {
	History uint64    `json:"history"`
	Since   rows.Time `json:"since,omitempty"`
	Until   rows.Time `json:"until,omitempty"`
}

func parseCursor(text string) (k cursor, err error) {
	if text == "" || text == Now {
		return k, nil
	}
	decoded, err := base64.RawURLEncoding.DecodeString(text)
	if err != nil || json.Unmarshal(decoded, &k) != nil || k.Server < 0 || k.Server > len(k.Marks) || k.Marks == nil || !k.At.Valid() {
		return k, core.Errorf(core.ErrInvalid, "%s is not a cursor", wire.Quote(text)).Fix("give one that a scan has given, or none for all rows")
	}
	return k, nil
}

// A scan is one call of NextRows.
type scan struct {
	cursor
	client *Client
	key    string
	query  wire.ScanQuery
	batch  RowBatch
}

// NextRows returns the batch that follows a cursor.
func (c *Client) NextRows(ctx context.Context, key string, width int, init rows.Init, from string) (_ RowBatch, err error) {
	s := &scan{client: c, key: key, query: wire.ScanQuery{Width: width, Init: init}}
	if s.cursor, err = parseCursor(from); err != nil {
		return RowBatch{}, err
	}
	for b := &s.batch; err == nil && !b.Done && len(b.IDs)+len(b.Gone) == 0; {
		switch {
		case !s.Open || len(s.Marks) != len(c.servers):
			err = s.begin(ctx, from == Now)
		case s.Server == len(s.Marks):
			for i := range s.Marks {
				s.Marks[i].Since, s.Marks[i].Until = s.Marks[i].Until, 0
			}
			s.Open, s.Server, b.Done = false, 0, true
		default:
			err = s.next(ctx)
		}
	}
	if err != nil {
		return RowBatch{}, err
	}
	s.batch.Cursor = base64.RawURLEncoding.EncodeToString(wire.JSON(s.cursor))
	return s.batch, nil
}

func (s *scan) ask(ctx context.Context, q wire.ScanQuery, servers ...*connection) ([]wire.ScanPage, error) {
	questions, pages := make([]question, len(servers)), make([]wire.ScanPage, len(servers))
	for i, server := range servers {
		questions[i] = question{server: server, key: s.key, payload: wire.JSON(q)}
	}
	answers, err := s.client.lookUp(ctx, wire.Scan, questions...)
	for i, answer := range answers {
		if p := &pages[i]; json.Unmarshal(answer, p) != nil || len(p.IDs)%8 != 0 || !p.Gone && len(p.IDs) > 8*q.Most {
			return nil, wire.Malformed("page of a scan")
		}
	}
	return pages, err
}

// begin starts a pass. That has all rows unless every server can say what has changed.
func (s *scan) begin(ctx context.Context, skip bool) error {
	pages, err := s.ask(ctx, s.query, s.client.servers...)
	if err != nil {
		return err
	}
	known := slices.EqualFunc(s.Marks, pages, func(m mark, p wire.ScanPage) bool { return m.History == p.History && m.Since >= p.Horizon })
	if !known {
		s.Marks, s.batch.Reset = make([]mark, len(pages)), !skip
	}
	for i, p := range pages {
		m := &s.Marks[i]
		if m.History, m.Until = p.History, max(p.Mark, m.Since); skip {
			m.Since = m.Until
		}
	}
	s.Open, s.Server, s.At = true, 0, wire.ScanPlace{Grave: s.Marks[0].Since}
	return nil
}

func (s *scan) next(ctx context.Context) error {
	m, q, server := s.Marks[s.Server], s.query, s.Server
	q.Since, q.Until, q.At, q.Most = m.Since, m.Until, s.At, min(max(pageBytes/(4*q.Width), leastRows), wire.MaxRows)
	page := wire.ScanPage{History: m.History, Done: true}
	if m.Since < m.Until {
		pages, err := s.ask(ctx, q, s.client.servers[server])
		if err != nil {
			return err
		}
		page = pages[0]
	}
	if page.History != m.History || page.Gone && q.At.Grave < page.Horizon {
		s.cursor = cursor{}
		return nil
	}
	if s.At = page.At; page.Done {
		s.Server++
		s.At = wire.ScanPlace{Grave: s.Marks[s.Server%len(s.Marks)].Since}
	}
	ids := make([]uint64, len(page.IDs)/8)
	for i := range ids {
		ids[i] = binary.LittleEndian.Uint64(page.IDs[8*i:])
	}
	if page.Gone || len(ids) == 0 {
		s.batch.Gone = ids
		return nil
	}
	return s.pull(ctx, server, ids)
}

// pull leaves out the rows that have gone since they were listed.
func (s *scan) pull(ctx context.Context, server int, ids []uint64) error {
	width, each := s.query.Width, rowsPerRequest(s.query.Width)
	values, stored := make([]float32, width*len(ids)), make([]byte, len(ids))
	h, err := s.client.startListed(ctx, Scope{}, wire.PullRows, len(ids)/each+1, nil, func(k *call) error {
		k.batch.width = width
		for at := 0; at < len(ids); at += each {
			n, header := min(each, len(ids)-at), wire.Request{Op: wire.PullRows, Flags: wire.FlagStored, Init: s.query.Init}
			k.requestRows(header, s.key, server, tensor.Bytes(ids[at:][:n]), n, tensor.Bytes(values[at*width:])).answer = stored[at:][:n]
		}
		return nil
	})
	if err = async.Finish(ctx, h, err); err != nil {
		return err
	}
	b := &s.batch
	b.IDs, b.Rows = ids[:0], values[:0]
	for i, id := range ids {
		if stored[i] != 0 {
			b.IDs, b.Rows = append(b.IDs, id), append(b.Rows, values[i*width:][:width]...)
		}
	}
	return nil
}
