package wire

import (
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/dtype"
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

func TestAnotherVersionIsRefusedWithBoth(t *testing.T) {
	for text, version := range map[string]int{`{"id":"a","role":"worker"}`: 1, `{"version":9,"role":[]}`: 9} {
		_, errState := ParseMemberState([]byte(text))
		_, errUpdate := ParseUpdate([]byte(text))
		for _, err := range []error{errState, errUpdate} {
			require.ErrorIs(t, Fail(err).Err(), core.ErrVersion)
			require.ErrorContains(t, err, fmt.Sprintf("versions %d and %d", version, fabric.ProtocolVersion))
		}
	}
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
			require.True(t, errors.Is(err, core.ErrProtocol) || errors.Is(err, core.ErrVersion), err)
		} else {
			require.True(t, s.Size == nil || s.Size.Groups > 0 && (s.Rank != nil || s.Role == Client))
		}
		if n, err := ParseUpdate(b); err != nil {
			require.True(t, errors.Is(err, core.ErrProtocol) || errors.Is(err, core.ErrVersion), err)
		} else {
			require.True(t, n.Placement == nil || n.Placement.Size.Groups > 0)
			require.True(t, n.Servers == nil || len(n.Servers.List) > 0)
			require.True(t, n.Departure == nil || n.Departure.Why.Err() != nil)
		}
	})
}
