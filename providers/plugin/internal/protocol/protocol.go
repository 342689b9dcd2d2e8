// Package protocol is what a host and its plugin say to each other over gRPC.
//
// Messages are JSON. Plugins are built apart from their host, so a change that an existing
// plugin would misread needs a new [Version], and the host then refuses that plugin.
package protocol

import (
	"log/slog"
	"net/netip"
	"time"

	goplugin "github.com/hashicorp/go-plugin"
)

// Version covers the calls, the descriptors and the layout of package rings.
const Version = 1

// Handshake tells a plugin that a host has started it.
var Handshake = goplugin.HandshakeConfig{ProtocolVersion: Version, MagicCookieKey: "PINION_AS_PLUGIN", MagicCookieValue: "provider"}

// The descriptors that a plugin inherits.
const (
	FdSocketDir = 3 + iota // in which it listens; a path through /proc is short whatever TMPDIR is
	FdHost                 // a stream socket to the service [Host]
	FdLifeline             // a packet socket that brings descriptors, and ends with the host
	FdPool
	FdRings
	FdPluginBell // an eventfd
	FdHostBell
	FdEnd
)

// The two services.
const (
	Plugin = "pinion.plugin.v1.Plugin"
	Host   = "pinion.plugin.v1.Host"
)

// The plugin's methods. Probe comes first.
const (
	Probe      Method[Env, Identity]        = "/" + Plugin + "/Probe"
	Inspect    Method[None, Findings]       = "/" + Plugin + "/Inspect"
	Open       Method[None, None]           = "/" + Plugin + "/Open"
	Check      Method[None, None]           = "/" + Plugin + "/Check" // a plugin may lack it
	Connect    Method[Meeting, Links]       = "/" + Plugin + "/Connect"
	Abandon    Method[Ref, None]            = "/" + Plugin + "/Abandon" // a Connect
	Halt       Method[Ref, None]            = "/" + Plugin + "/Halt"
	CloseLink  Method[Ref, None]            = "/" + Plugin + "/CloseLink"
	Register   Method[Region, Registration] = "/" + Plugin + "/Register"
	Deregister Method[Ref, None]            = "/" + Plugin + "/Deregister"
	Run        Method[Ref, None]            = "/" + Plugin + "/Run" // the task of a Charge or a Release
	Close      Method[None, None]           = "/" + Plugin + "/Close"
)

// The host's methods.
const (
	Exchange Method[Bytes, Bytes]       = "/" + Host + "/Exchange"
	Hijack   Method[Ref, None]          = "/" + Host + "/Hijack" // the bootstrap connection's socket is then on the lifeline
	Budget   Method[None, Allowance]    = "/" + Host + "/Budget"
	Reserve  Method[Claim, Reservation] = "/" + Host + "/Reserve"
	Charge   Method[Claim, Charged]     = "/" + Host + "/Charge"
	Release  Method[Ending, None]       = "/" + Host + "/Release"
	Unpin    Method[Ref, None]          = "/" + Host + "/Unpin" // a device
	Log      Method[Record, None]       = "/" + Host + "/Log"
)

// None is the empty message.
type None struct{}

// A Ref names something by the number that its maker gave it.
type Ref struct {
	ID uint64 `json:"id"`
}

// Env is core.Env.
type Env struct {
	Interface    string        `json:"interface"`
	Near         string        `json:"near"`
	TrafficClass uint8         `json:"traffic_class"`
	ServiceLevel uint8         `json:"service_level"`
	Streams      int           `json:"streams"`
	Peers        int           `json:"peers"`
	PeerTimeout  time.Duration `json:"peer_timeout_ns"`
	LogLevel     slog.Level    `json:"log_level"`
}

// An Identity is what a plugin says of itself.
type Identity struct {
	Name    string `json:"name"`
	Process int    `json:"process"`
}

// Findings are those of a core.Inspector.
type Findings struct {
	List []Finding `json:"list"`
}

// A Finding is core.Finding.
type Finding struct {
	Subject string `json:"subject"`
	Text    string `json:"text"`
	Remedy  string `json:"remedy"`
}

// A Meeting is core.Meeting.
type Meeting struct {
	ID     uint64         `json:"id"`
	Dialed bool           `json:"dialed"`
	Local  netip.AddrPort `json:"local"`
	Remote netip.AddrPort `json:"remote"`
	Secret []byte         `json:"secret"`
	Within time.Duration  `json:"within_ns"` // 0 for no limit
	Relay  bool           `json:"relay"`     // the peer's provider is a plugin too

	Encrypted bool `json:"encrypted,omitempty"`
}

// Links are the rails to one peer.
type Links struct {
	List []Link `json:"list"`
}

// A Link is known by its slot among the rings. It has a device if it takes remote writes.
type Link struct {
	Slot   uint64  `json:"slot"`
	Name   string  `json:"name"`
	Device *Device `json:"device"`
}

// A Device is core.Device.
type Device struct {
	ID        uint64 `json:"id"`
	Name      string `json:"name"`
	Node      int    `json:"node"`
	MaxRegion int64  `json:"max_region"`
	Least     int64  `json:"least"`
	Free      bool   `json:"free"`
	Acks      bool   `json:"acks"`
}

// A Place is core.Place.
type Place struct {
	Segment uint64 `json:"segment"`
	Size    uint64 `json:"size"`
	Offset  uint64 `json:"offset"`
}

// A Region is pool memory to pin. Address is where it lies in the host.
type Region struct {
	Device  uint64 `json:"device"`
	Place   Place  `json:"place"`
	Len     int    `json:"len"`
	Address uint64 `json:"address"`
}

// A Registration is a pinned region. Its ID is its local key in the host.
type Registration struct {
	ID     uint64 `json:"id"`
	Remote uint64 `json:"remote"`
	Shift  uint64 `json:"shift"`
}

// Bytes are one side of an exchange.
type Bytes struct {
	Meeting uint64 `json:"meeting"`
	Data    []byte `json:"data"`
}

// An Allowance is core.Budget.
type Allowance struct {
	Bytes    int64 `json:"bytes"`
	PageSize int   `json:"page_size"`
	Node     int   `json:"node"`
}

// A Claim asks for part of the budget, and is released by its ID.
type Claim struct {
	ID     uint64        `json:"id"`
	Device Device        `json:"device"`
	Bytes  int64         `json:"bytes"`
	Within time.Duration `json:"within_ns"` // 0 for no limit
	Task   uint64        `json:"task"`      // creates what is charged
}

// A Reservation names the registration of the memory that was reserved.
type Reservation struct {
	Registration uint64 `json:"registration"`
}

// Charged is what the kernel counted.
type Charged struct {
	Bytes int64 `json:"bytes"`
}

// An Ending releases a claim.
type Ending struct {
	ID   uint64 `json:"id"`
	Task uint64 `json:"task"` // destroys what is charged
}

// A Record is a line for the host's log. Attrs are names and values in turn.
type Record struct {
	Level   slog.Level `json:"level"`
	Message string     `json:"message"`
	Attrs   []string   `json:"attrs"`
}
