package wire

import (
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"github.com/pinion-ps/pinion/core/fabric"
)

// These are the messages between the scheduler and the members of its job. They are JSON.

// A Role is what a process is to its job.
type Role string

// A plain client pushes and pulls. It has no rank, and takes no part in rounds or barriers.
const (
	Scheduler Role = "scheduler"
	Server    Role = "server"
	Worker    Role = "worker"
	Client    Role = "client"
)

// Hello is what a dialer says in the handshake.
type Hello struct {
	To Role `json:"to"`

	// To a server: who dials, and the identity that the scheduler gave for that server.
	From   Role   `json:"from,omitempty"`
	Rank   int    `json:"rank,omitempty"`
	Server string `json:"server,omitempty"`
}

// Greeting is the scheduler's side of the handshake.
type Greeting struct {
	// Everywhere is true if it listens on all of its host's addresses.
	Everywhere bool `json:"everywhere,omitempty"`
}

// An Epoch orders a job's changes, and comes from no clock. Its upper half is a term, which
// belongs to one scheduler, and its lower half counts within the term. Zero is before them all.
type Epoch uint64

// Term is the upper half.
func (e Epoch) Term() uint64 { return uint64(e >> 32) }

// NextTerm is the first epoch of the term after e's.
func (e Epoch) NextTerm() Epoch { return Epoch((e.Term() + 1) << 32) }

func (e Epoch) String() string { return fmt.Sprintf("%d.%d", e.Term(), uint32(e)) }

// A MemberState is all that a process has to tell the scheduler. It is sent whole at each change, so
// a scheduler that has just started learns the job from its members, and stores nothing itself.
type MemberState struct {
	ID   string `json:"id"` // of this start of the process
	Role Role   `json:"role"`
	Host string `json:"host,omitempty"`

	// Rank is the one that it asks for. Once Size is set, it is the one that it holds.
	Rank *int  `json:"rank,omitempty"`
	Size *Size `json:"size,omitempty"`

	// Launch is the rank that a launcher gave it. Stored is that of the shard which a server found on its disk.
	Launch *RankOf `json:"launch,omitempty"`
	Stored *RankOf `json:"stored,omitempty"`

	// Rosters counts the rosters that it has asked for. An Observer wants nothing else.
	Rosters  uint64 `json:"rosters,omitempty"`
	Observer bool   `json:"observer,omitempty"`

	// Epoch is the highest that it has heard of.
	Epoch Epoch `json:"epoch,omitempty"`

	Barriers [Scopes + 1]Arrivals `json:"barriers,omitzero"`

	// Origin is that of the store which it serves or uses.
	Origin Origin `json:"origin,omitzero"`

	// A worker is in Generation, and with Regroups waits for the next.
	Generation Generation `json:"generation,omitzero"`
	Regroups   bool       `json:"regroups,omitempty"`

	Server ServerState `json:"server,omitzero"`
}

// A ServerState is the part of a MemberState that only servers have.
type ServerState struct {
	// Addr is its offer: the addresses at which it may be reached, best first, between spaces.
	// One with no host is on the scheduler's host, wherever the reader has found that.
	Addr     string `json:"addr,omitempty"`
	Responds bool   `json:"responds,omitempty"`
	Durable  bool   `json:"durable,omitempty"`
	Logs     bool   `json:"logs,omitempty"` // it is durable, and syncs each commit to a log
	Used     bool   `json:"used,omitempty"` // a client has connected

	// Claimed says that it has locked its rank's files, and that the fields below are true of them.
	Claimed bool `json:"claimed,omitempty"`

	Assigned Epoch        `json:"assigned,omitempty"` // of the last Assignment that it has carried out
	Latest   CheckpointID `json:"latest,omitzero"`

	// Sealed says that it has changed nothing since Latest, whose other shards are sealed too.
	Sealed bool `json:"sealed,omitempty"`

	// Log is one in its folder that goes on from Latest, and has records.
	Log LogID `json:"log,omitzero"`

	// Unsettled says that it takes no clients: it needs the other servers to complete its assignment, or it is stopping.
	Unsettled bool `json:"unsettled,omitempty"`

	// Blind is that of its last Assignment.
	Blind bool `json:"blind,omitempty"`
}

// SchedulersAddr stands in an offer for the scheduler's own host and port.
const SchedulersAddr = ":0"

// MaxOffered limits the addresses of an offer, and maxOffer its bytes.
const (
	MaxOffered = 32
	maxOffer   = 2 << 10
)

// Offer joins as many addresses as a [ServerState] holds.
func Offer(addrs ...string) string {
	return shorten(strings.Join(addrs[:min(len(addrs), MaxOffered)], " "), maxOffer)
}

// ShareOfOffer keeps as much of an offer as lets one message list so many servers.
func ShareOfOffer(offer string, servers int) string {
	const rest, entry = 6 << 10, 48 // of the message, and of each server's JSON
	return shorten(offer, (fabric.MaxMessage-rest)/servers-entry)
}

// shorten drops addresses from the end, but never the first.
func shorten(offer string, limit int) string {
	for len(offer) > limit && strings.Contains(offer, " ") {
		offer = offer[:strings.LastIndexByte(offer, ' ')]
	}
	return offer
}

// A LogID names the logs that so many servers have written together.
type LogID struct {
	Origin  Origin `json:"origin"`
	Servers int    `json:"servers"`
}

// A Size is a job's, with the counts of one group. A count of 0 is left to the launchers.
type Size struct {
	Workers    int `json:"workers"`
	MinWorkers int `json:"min_workers,omitempty"` // 0 for all
	Servers    int `json:"servers"`
	Groups     int `json:"groups"`
}

// Valid reports whether the size is within the limits.
func (s Size) Valid() bool {
	return s.Groups >= 1 && s.Workers >= 0 && s.Workers <= MaxWorkers/s.Groups && s.Servers >= 0 && s.Servers <= MaxServers/s.Groups && s.MinWorkers >= 0
}

// A RankOf is a rank among so many. Count is 0 if it is not known.
type RankOf struct {
	Rank  int `json:"rank"`
	Count int `json:"count,omitempty"`
}

// A CheckpointID names a checkpoint. Version 0 is the empty store.
type CheckpointID struct {
	Version uint64 `json:"version"`
	ID      string `json:"id,omitempty"`
}

// An Origin records that the servers began from a checkpoint, and that any write after it was lost.
// A client that finds another origin than the one it knew reports a rollback.
type Origin struct {
	ID      string `json:"id,omitempty"` // the scheduler that decided it, and the epoch
	Version uint64 `json:"version,omitempty"`
	Time    int64  `json:"time"` // for people: microseconds since 1970
}

// When is the origin's time.
func (o Origin) When() time.Time { return time.UnixMicro(o.Time) }

// A Generation is the workers that run rounds together, from one regrouping to the next.
type Generation struct {
	Epoch Epoch  `json:"epoch"`
	Ranks []byte `json:"ranks,omitempty"` // a bit for each, over all groups
}

// Has reports whether a rank is in the generation.
func (g Generation) Has(rank int) bool {
	return rank/8 < len(g.Ranks) && g.Ranks[rank/8]>>(rank%8)&1 != 0
}

// MaxBarrierValue limits the value that is compared at a barrier.
const MaxBarrierValue = 2 << 10

// Arrivals is a member's progress through the barriers of one scope.
type Arrivals struct {
	Count  uint64    `json:"count"`
	Ended  uint64    `json:"ended,omitempty"` // of those, how many it has heard the outcome of
	Values [2][]byte `json:"values,omitzero"` // of the last two, each at its number modulo 2
}

// A Scope changes who takes part in a barrier. Package kv documents the bits.
type Scope uint8

// The bits of a Scope, and all of them.
const (
	BothRoles Scope = 1 << iota
	OwnGroup
	Scopes = BothRoles | OwnGroup
)

// An Update is a message from the scheduler. Receiving the same one twice does no harm.
type Update struct {
	Refusal    *Failure       `json:"refusal,omitempty"`
	Term       Epoch          `json:"term,omitempty"` // for a server to acknowledge
	Placement  *Placement     `json:"placement,omitempty"`
	Assignment *Assignment    `json:"assignment,omitempty"`
	Servers    *Servers       `json:"servers,omitempty"`
	Generation *NewGeneration `json:"generation,omitempty"`
	Barrier    *BarrierEnd    `json:"barrier,omitempty"`
	Departure  *Departure     `json:"departure,omitempty"`
	Roster     *Roster        `json:"roster,omitempty"`
}

// A Placement gives a process its rank, counted over all groups, and the job's size.
type Placement struct {
	Rank int  `json:"rank"`
	Size Size `json:"size"`
}

// GroupRank is the rank within the process's own group.
func (p Placement) GroupRank() int { return p.Rank / p.Size.Groups }

// An Assignment tells all servers what to hold, whenever one of them is new.
type Assignment struct {
	Epoch      Epoch        `json:"epoch"`
	Origin     Origin       `json:"origin"`
	Checkpoint CheckpointID `json:"checkpoint"`

	// Lossless lets those that hold the store keep it. Otherwise all load the checkpoint.
	Lossless bool `json:"lossless,omitempty"`

	// Log, if set, is replayed on top of the checkpoint.
	Log LogID `json:"log,omitzero"`

	// Replaces says that a server which holds no store stands in for one that had no data folder.
	// Blind says that the other servers cannot name all the keys that such a server held.
	Replaces bool `json:"replaces,omitempty"`
	Blind    bool `json:"blind,omitempty"`
}

// Keeps reports whether a server keeps the store that it holds. That need not be sealed any more: the server may have
// carried out an earlier lossless assignment, and taken writes, before the scheduler heard of that.
func (a *Assignment) Keeps(held Origin) bool { return a.Lossless && held == a.Origin }

// Servers lists those of the member's group, once all have carried out the same assignment.
type Servers struct {
	Origin Origin       `json:"origin"`
	List   []ServerAddr `json:"list"`
}

// A ServerAddr is one rank of the servers. It has an ID once that server has joined.
type ServerAddr struct {
	ID   string `json:"id,omitempty"`
	Addr string `json:"addr,omitempty"`
}

// A NewGeneration starts one. Its barriers count on from Base, so that they match the servers' counts.
type NewGeneration struct {
	Generation
	Base [Scopes + 1]uint64 `json:"base"`
}

// A BarrierEnd ends a member's barriers of one scope, up to Count.
type BarrierEnd struct {
	Scope   Scope    `json:"scope"`
	Epoch   Epoch    `json:"epoch"` // the worker's generation or the server's assignment, within which barriers are counted
	Count   uint64   `json:"count"`
	Dissent *Dissent `json:"dissent,omitempty"`
	Failure *Failure `json:"failure,omitempty"`
}

// Dissent has the first rank's value at a barrier, and that of the first rank with another.
type Dissent struct {
	FirstRank int    `json:"first_rank"`
	First     []byte `json:"first"`
	Rank      int    `json:"rank"`
	Other     []byte `json:"other"`
}

// A Departure tells the servers that a worker has gone, in case it never reached them.
type Departure struct {
	Generation Epoch    `json:"generation"`
	Rank       int      `json:"rank"`
	Why        *Failure `json:"why"`
}

// A Roster says who is in the job.
type Roster struct {
	Number      uint64 `json:"number"` // see [MemberState.Rosters]
	Groups      int    `json:"groups"` // the counts below are over all of them
	Workers     int    `json:"workers"`
	Present     int    `json:"present"`
	Waiting     int    `json:"waiting"`
	Generations uint64 `json:"generations"`

	Servers []ServerAddr   `json:"servers"`
	Members []RosterWorker `json:"members,omitempty"` // as many as fit a message

	Barrier *Wait `json:"barrier,omitempty"` // the one that has waited longest

	// What keeps a client, and what keeps a waiting worker, from starting.
	MissingServers string `json:"missing_servers,omitempty"`
	MissingWorkers string `json:"missing_workers,omitempty"`
}

// A RosterWorker is a worker that has a rank.
type RosterWorker struct {
	Rank int    `json:"rank"`
	Host string `json:"host"`
}

// JSON encodes one of this package's types, none of which can fail to encode.
func JSON(v any) []byte {
	text, _ := json.Marshal(v)
	return text
}

// Encode gives the message.
func (s MemberState) Encode() []byte { return JSON(s) }

// Encode gives the message.
func (u Update) Encode() []byte { return JSON(u) }

func checkMessage(valid bool) error {
	if !valid {
		return Malformed("control message")
	}
	return nil
}

// maxName limits an identity and a host's name.
const maxName = 300

// ParseMemberState decodes and checks a message to the scheduler.
func ParseMemberState(text []byte) (s MemberState, err error) {
	valid := json.Unmarshal(text, &s) == nil && s.ID != "" &&
		max(len(s.ID), len(s.Host), len(s.Server.Latest.ID), len(s.Origin.ID), len(s.Server.Log.Origin.ID)) <= maxName &&
		len(s.Server.Addr) <= maxOffer && len(s.Generation.Ranks) <= MaxWorkers/8 && (s.Size == nil || s.Size.Valid() && (s.Rank != nil || s.Role == Client))
	for _, a := range s.Barriers {
		valid = valid && max(len(a.Values[0]), len(a.Values[1])) <= MaxBarrierValue
	}
	return s, checkMessage(valid)
}

// ParseUpdate decodes and checks a message from the scheduler.
func ParseUpdate(text []byte) (u Update, err error) {
	valid := json.Unmarshal(text, &u) == nil
	if p := u.Placement; p != nil {
		valid = valid && p.Size.Valid() && p.Size.Servers >= 1 && p.Rank >= 0 && p.Rank < MaxWorkers
	}
	valid = valid && (u.Servers == nil || len(u.Servers.List) >= 1 && len(u.Servers.List) <= MaxServers) &&
		(u.Assignment == nil || u.Assignment.Log.Servers >= 0 && u.Assignment.Log.Servers <= MaxServers) &&
		(u.Departure == nil || u.Departure.Why != nil) && (u.Barrier == nil || u.Barrier.Scope <= Scopes)
	return u, checkMessage(valid)
}
