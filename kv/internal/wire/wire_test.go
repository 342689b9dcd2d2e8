package wire

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/internal/box"
)

func TestEveryByteHasOneServer(t *testing.T) {
	for _, servers := range []int{1, 2, 3, 7, MaxServers} {
		for _, size := range []int64{0, 4, MinPart, MinPart + 4, 1<<20 - 4, 37<<20 + 12, 2<<30 + 4096} {
			l := NewLayout(fmt.Sprint("key", size), size, servers)
			require.Zero(t, RangeAlign%l.Part)
			owners := make([]int, (size+l.Part-1)/l.Part)
			for server := range servers {
				var share, index int64
				for at := l.First(server, 0); at < size; at += l.Stride() {
					require.Equal(t, index, l.Index(at))
					require.Equal(t, at, l.First(server, at))
					owners[at/l.Part]++
					share += min(l.Part, size-at)
					index++
				}
				require.Equal(t, share, l.Share(server))
				require.InDelta(t, size/int64(servers), share, float64(l.Part))
			}
			for _, count := range owners {
				require.Equal(t, 1, count)
			}
		}
	}
}

func TestFailuresKeepTheirKindAndRemedy(t *testing.T) {
	for _, kind := range kinds[1:] {
		sent := core.Errorf(kind, "cause").Fix("remedy")
		got := Fail(sent).Err()
		require.ErrorIs(t, got, kind)
		require.EqualError(t, got, sent.Error())
	}
	require.ErrorIs(t, Fail(errors.New("of no kind")).Err(), core.ErrRefused)
	require.ErrorIs(t, (&Failure{Code: 200}).Err(), core.ErrRefused)
}

func TestTheOffersOfAnyJobFitAMessage(t *testing.T) {
	offer := Offer(slices.Repeat([]string{"[2001:db8:1111:2222:3333:4444:5555:6666]:65535", "192.168.100.100:65535"}, 100)...)
	_, err := ParseMemberState(MemberState{ID: "a", Server: ServerState{Addr: offer}}.Encode())
	require.NoError(t, err)
	for _, servers := range []int{1, 40, MaxServers} {
		list := slices.Repeat([]ServerAddr{{ID: strings.Repeat("I", 26), Addr: ShareOfOffer(offer, servers)}}, servers)
		members := slices.Repeat([]RosterWorker{{Rank: MaxWorkers, Host: strings.Repeat("h", 64)}}, 64)
		require.Less(t, len(Update{Roster: &Roster{Servers: list, Members: members}}.Encode()), fabric.MaxMessage, servers)
	}
	require.Equal(t, offer, ShareOfOffer(offer, 16))
}

func FuzzRequest(f *testing.F) {
	for op := Push; op < Ops; op++ {
		r := Request{Op: op, Flags: FlagMean, ID: 7, Seq: 3, Offset: 1 << 20, Length: 1 << 20, Spec: Spec{dtype.Float32, []int64{1024, 1024}}}
		f.Add(r.Append(nil, "key"))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		var r Request
		if err := r.Parse(b); err != nil {
			require.ErrorIs(t, err, core.ErrProtocol)
			return
		}
		require.Equal(t, b, r.Append(nil, string(r.Key)))
		if r.Op.Moves() {
			require.True(t, r.Offset >= 0 && r.Length >= 0 && r.Length <= r.Size-r.Offset)
		}
	})
}

func FuzzReply(f *testing.F) {
	f.Add(AppendReply(nil, 9, 2))
	f.Add((&Times{1, 2, 3, 4}).Append(AppendReply(nil, 9, 0)))
	f.Add(Receipt{Serial: 300, Settled: 7, Keep: true}.Append(AppendReply(nil, 9, 0)))
	f.Fuzz(func(t *testing.T, b []byte) {
		if times, ok := ParseTimes(b); ok {
			require.Equal(t, b[replyHead:], times.Append(nil))
		}
		id, code, err := ParseReply(b)
		if err != nil {
			require.ErrorIs(t, err, core.ErrProtocol)
			return
		}
		require.Equal(t, b[:5], AppendReply(nil, id, code))
		if receipt, ok := ParseReceipt(b); ok && receipt.Settled <= receipt.Serial {
			again, _ := ParseReceipt(receipt.Append(AppendReply(nil, id, code)))
			require.Equal(t, receipt, again)
		}
	})
}

func FuzzSpans(f *testing.F) {
	f.Add(AppendSpans(nil, fabric.Spans{{From: 32, To: 48}, {From: 0, To: 16}, {From: 8, To: 32}, {From: -1, To: 2}, {From: 70, To: 60}}))
	f.Fuzz(func(t *testing.T, b []byte) {
		spans, end := ParseSpans(b), int64(-1)
		for _, s := range spans {
			require.True(t, end < s.From && s.From < s.To, spans)
			end = s.To
		}
		require.Equal(t, spans, ParseSpans(AppendSpans(nil, spans)))
	})
}

func FuzzEntries(f *testing.F) {
	f.Add(Entry{"a", Spec{dtype.Int64, nil}}.Append(Entry{"", Spec{dtype.Float16, []int64{0, 3}}}.Append(nil)))
	f.Fuzz(func(t *testing.T, b []byte) {
		entries, err := ParseEntries(b)
		if err != nil {
			require.ErrorIs(t, err, core.ErrProtocol)
			return
		}
		var again []byte
		for _, e := range entries {
			again = e.Append(again)
		}
		require.Equal(t, string(b), string(again))
	})
}

func FuzzVersions(f *testing.F) {
	column, _ := box.New(32, []int64{4, 4}, []int64{0, 1}, []int64{4, 1})
	extracted := NewExtracted(Delta, 8, 1)
	f.Add((&Selection{Part: 8, Base: "0123456789abcdef", Box: column}).Append(nil))
	f.Add(JSON(Query{Kind: QueryMeet, Name: "m", Member: "0123456789abcdef", Rank: 1, Ranks: 2}))
	f.Add([]byte(VersionKey("a/b", HeadOwner, "c/d")))
	f.Add(extracted[:])
	f.Fuzz(func(t *testing.T, b []byte) {
		if s, err := ParseSelection(b); err == nil {
			again, err := ParseSelection(s.Append(nil))
			require.NoError(t, err)
			require.Equal(t, s, again)
		}
		if q, err := ParseQuery(b); err == nil && q.Kind == QueryMeet {
			require.True(t, q.Rank >= 0 && q.Rank < q.Ranks)
		}
		if name, owner, leaf, ok := ParseVersionKey(string(b)); ok {
			require.Equal(t, string(b), VersionKey(name, owner, leaf))
		}
		var e Extracted
		copy(e[:], b)
		if _, length, _, err := e.Parse(16); err == nil {
			require.True(t, length >= 0 && length <= 16)
		}
	})
}

func FuzzTables(f *testing.F) {
	f.Add(JSON(ScanQuery{Width: 2, Most: 16, At: ScanPlace{Grave: 1}}), uint8(1))
	f.Add(append([]byte{1}, make([]byte, 1+12)...), uint8(1))
	f.Fuzz(func(t *testing.T, b []byte, bags uint8) {
		if q, err := ParseScanQuery(b); err == nil {
			require.True(t, q.Most <= MaxRows && q.At.Bucket>>q.At.Bits == 0)
		}
		r := Request{Op: PullRows, Flags: FlagBags | FlagWeighted, Spec: Spec{Shape: []int64{int64(bags), 1}}}
		if ids, ends, weights, ok := r.Lists(b); ok {
			require.Equal(t, string(b), string(slices.Concat(ends, ids, weights)))
			require.Len(t, ids, 2*len(weights))
		}
	})
}

func FuzzControl(f *testing.F) {
	f.Add(MemberState{ID: "a", Role: Worker, Rank: new(2), Size: &Size{Workers: 3, Servers: 1, Groups: 1}}.Encode())
	f.Add(Update{Placement: &Placement{Size: Size{Servers: 1, Groups: 1}}, Servers: &Servers{List: []ServerAddr{{Addr: ":1"}}}}.Encode())
	f.Add(Update{Departure: &Departure{Why: Fail(core.ErrPeerLost)}, Barrier: &BarrierEnd{Scope: Scopes}}.Encode())
	f.Add(JSON(Membership{Generation: 1, Index: 1, Size: 2}))
	f.Fuzz(func(t *testing.T, b []byte) {
		if m, err := ParseMembership(b); err == nil {
			require.True(t, m.Index >= 0 && m.Index < m.Size && m.Generation != 0)
		}
		if s, err := ParseMemberState(b); err != nil {
			require.ErrorIs(t, err, core.ErrProtocol)
		} else {
			require.True(t, s.Size == nil || s.Size.Groups > 0 && (s.Rank != nil || s.Role == Client))
		}
		if n, err := ParseUpdate(b); err != nil {
			require.ErrorIs(t, err, core.ErrProtocol)
		} else {
			require.True(t, n.Placement == nil || n.Placement.Size.Groups > 0)
			require.True(t, n.Servers == nil || len(n.Servers.List) > 0)
			require.True(t, n.Departure == nil || n.Departure.Why.Err() != nil)
		}
	})
}
