package wire

import (
	"bytes"
	"encoding/json"
	"strings"
	"time"

	"github.com/pinion-ps/pinion/kv/internal/box"
)

// VersionPrefix starts the keys that hold published versions. Users are not shown them. In full, such a key is
//
//	VersionPrefix NAME "\x00" OWNER "/" LEAF
//
// Only its leaf decides its home. So a tensor lies on the same servers in every version, and all keys with no leaf lie on the [Registrar].
const VersionPrefix = "\xff__version__/"

// The owners of a name's two keys that are of no one version.
const (
	HeadOwner  = "head"
	IndexOwner = "index"
)

// Limits. Package kv documents them.
const (
	MaxNameLength = 128
	MaxKept       = 256
	MaxTagLength  = 256
)

// IDLength is that of the owner of a version's keys. The owner of a rank's share goes on with a dot and the rank.
const IDLength = 16

// NamePrefix starts all keys of a name.
func NamePrefix(name string) string { return VersionPrefix + name + "\x00" }

// VersionKey puts a key together.
func VersionKey(name, owner, leaf string) string { return NamePrefix(name) + owner + "/" + leaf }

// ParseVersionKey reports false for any other key.
func ParseVersionKey(key string) (name, owner, leaf string, ok bool) {
	if key, ok = strings.CutPrefix(key, VersionPrefix); ok {
		name, key, _ = strings.Cut(key, "\x00")
		owner, leaf, ok = strings.Cut(key, "/")
	}
	return name, owner, leaf, ok
}

// IsVersion reports whether a key has VersionPrefix.
func IsVersion(key string) bool { return strings.HasPrefix(key, VersionPrefix) }

// Registrar is the server that has every name's index, and answers a [Query].
func Registrar(servers int) int { return Home("", servers) }

// An Index says which versions of a name are kept, oldest first. Revision counts its changes, and Last is the highest number that it has given.
type Index struct {
	Revision uint64 `json:"revision"`
	Last     uint64 `json:"last"`
	Versions []Kept `json:"versions"`

	// Lost says that Versions went with a server that had no data folder.
	Lost bool `json:"lost,omitempty"`
}

// Newest is the zero Kept if there is none.
func (x *Index) Newest() Kept {
	if len(x.Versions) == 0 {
		return Kept{}
	}
	return x.Versions[len(x.Versions)-1]
}

// Kept is one version.
type Kept struct {
	Number   uint64    `json:"number"`
	ID       string    `json:"id"`
	Time     time.Time `json:"time"`
	Tensors  int       `json:"tensors"`
	Bytes    int64     `json:"bytes"`
	Manifest int64     `json:"manifest"` // its length
}

// A Query is the payload of a Consult.
type Query struct {
	Kind QueryKind `json:"kind"`
	Name string    `json:"name"`

	// Has is the highest version that the client has published or fetched.
	Has uint64 `json:"has,omitempty"`

	// After is the version that a reader holds, fetches or waits beyond.
	After uint64 `json:"after,omitempty"`

	// Process names a reader to people. Host is empty unless it takes part in relaying, and Plan is the same for those that want the same bytes.
	Process string     `json:"process,omitempty"`
	Host    string     `json:"host,omitempty"`
	Plan    string     `json:"plan,omitempty"`
	Offer   ServerAddr `json:"offer,omitzero"`
	Private bool       `json:"private,omitempty"` // the offer is on loopback

	// Member is random, and names one rank's call. The first to come gives the draft its ID.
	Member string   `json:"member,omitempty"`
	Draft  string   `json:"draft,omitempty"`
	Tag    string   `json:"tag,omitempty"`
	Rank   int      `json:"rank,omitempty"`
	Ranks  int      `json:"ranks,omitempty"`
	Why    *Failure `json:"why,omitempty"`
}

// A QueryKind is what a Query asks.
type QueryKind string

// The kinds. Package registry has their rules.
const (
	QueryLook   QueryKind = "look"   // what is the index?
	QueryRead   QueryKind = "read"   // the same, from a reader
	QueryWait   QueryKind = "wait"   // the same, once it has a version above After
	QuerySource QueryKind = "source" // which reader can relay the plan for version After?
	QueryHave   QueryKind = "have"   // the reader now holds version After

	QueryMeet   QueryKind = "meet"   // answered with the draft once all ranks have come
	QueryFinish QueryKind = "finish" // rank 0 is answered once all have stored their shares, and the others with the outcome
	QueryEnd    QueryKind = "end"    // gives the draft up unless it has been published; answered with the outcome
)

// ParseQuery decodes and checks one.
func ParseQuery(payload []byte) (q Query, err error) {
	ok := json.Unmarshal(payload, &q) == nil && len(q.Name) <= MaxNameLength && !strings.Contains(q.Name, "\x00") &&
		max(len(q.Process), len(q.Host), len(q.Plan), len(q.Offer.ID), len(q.Offer.Addr), len(q.Tag), len(q.Draft)) <= MaxTagLength
	switch q.Kind {
	case QueryLook, QueryRead, QueryWait, QuerySource, QueryHave:
	case QueryMeet, QueryFinish, QueryEnd:
		ok = ok && len(q.Member) == IDLength && q.Ranks <= MaxWorkers && q.Rank >= 0 && q.Rank < q.Ranks
	default:
		ok = false
	}
	if !ok {
		return q, Malformed("query")
	}
	return q, nil
}

// An Answer is the reply to a Query.
type Answer struct {
	Index

	// Floor is the highest version that any client has seen. It is above Last if the store has lost some.
	Floor uint64 `json:"floor,omitempty"`

	// Drafts are those that may yet be published.
	Drafts []string `json:"drafts,omitempty"`

	// The outcome of a draft is Published or, in the answer to QueryEnd, a Failure.
	Draft     string   `json:"draft,omitempty"`
	Published Kept     `json:"published,omitzero"`
	Failure   *Failure `json:"failure,omitempty"`

	// Source is zero if the reader must use the servers. Depth is how many readers lie between it and them, and Followers how many may soon ask it.
	Source    ServerAddr `json:"source,omitzero"`
	Depth     int        `json:"depth,omitempty"`
	Followers int        `json:"followers,omitempty"`
}

// A NameReport is a name's part of a [ServerReport].
type NameReport struct {
	Name    string         `json:"name"`
	Newest  uint64         `json:"newest"`
	Kept    int            `json:"kept"`
	Bytes   int64          `json:"bytes"`
	Readers int            `json:"readers"`
	Behind  []ReaderReport `json:"behind,omitempty"` // the furthest behind first
}

// A ReaderReport says which version a reader holds, or 0.
type ReaderReport struct {
	Process string `json:"process"`
	Version uint64 `json:"version"`
	Waiting bool   `json:"waiting,omitempty"`
}

// A Selection is the payload of an Extract: the bytes of a box that lie in one part of a key.
type Selection struct {
	Part int64  // where that starts
	Base string // the ID of the version from which a delta is wanted, or empty
	Box  box.Box
}

// Append encodes s.
func (s *Selection) Append(b []byte) []byte {
	b = append(le.AppendUint64(b, uint64(s.Part)), make([]byte, IDLength)...)
	copy(b[len(b)-IDLength:], s.Base)
	return s.Box.Append(b)
}

// ParseSelection decodes and checks one.
func ParseSelection(b []byte) (s Selection, err error) {
	ok := len(b) > 8+IDLength && le.Uint64(b) < MaxTensorSize
	if ok {
		s.Part, s.Base = int64(le.Uint64(b)), string(bytes.TrimRight(b[8:8+IDLength], "\x00"))
		s.Box, ok = box.Parse(b[8+IDLength:], MaxTensorSize)
	}
	if !ok {
		return s, Malformed("selection")
	}
	return s, nil
}

// An Encoding says what an Extract has written.
type Encoding uint8

// The encodings.
const (
	Absent Encoding = iota // nothing, since the server or the reader does not have it
	Raw                    // the bytes themselves
	Delta                  // see package delta
)

// Extracted is the payload of the reply to an Extract.
type Extracted [13]byte

// NewExtracted takes the length of what was written, and for a delta the checksum of the bytes that it leads to.
func NewExtracted(encoding Encoding, length int, sum uint64) (e Extracted) {
	e[0] = byte(encoding)
	le.PutUint32(e[1:], uint32(length))
	le.PutUint64(e[5:], sum)
	return e
}

// Parse returns the same. It checks them against the size of the selection.
func (e Extracted) Parse(size int) (encoding Encoding, length int, sum uint64, err error) {
	encoding, length, sum = Encoding(e[0]), int(le.Uint32(e[1:])), le.Uint64(e[5:])
	if encoding > Delta || length > size || encoding == Raw && length < size {
		return Absent, 0, 0, Malformed("reply")
	}
	return encoding, length, sum, nil
}
