package tensorfile

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/kv/dtype"
)

var goodNPY = []struct {
	name    string
	content []byte
	dtype   dtype.Type
	shape   []int64
	data    string
}{
	{"scalar", npyOf("'<i4'", "()", "abcd"), dtype.Int32, []int64{}, "abcd"},
	{"empty", npyOf("'>f8'", "(3, 0)", ""), dtype.Float64, []int64{3, 0}, ""},
	{"native order", npyOf("'=u2'", "(2,)", "abcd"), dtype.Uint16, []int64{2}, "abcd"},
	{"no order", npyOf("'|f2'", "(2,)", "abcd"), dtype.Float16, []int64{2}, "abcd"},
	{"bare type", npyOf("'?'", "(1,)", "\x01"), dtype.Bool, []int64{1}, "\x01"},
	{"big-endian bytes", npyOf("'>i1'", "(2,)", "ab"), dtype.Int8, []int64{2}, "ab"},
	{"big-endian complex", npyOf("'>c8'", "(1,)", "abcdefgh"), dtype.Complex64, []int64{1}, "dcbahgfe"},
	{"Python 2, padded to 16", npyFile(1, "{u'descr': u'<i2', 'fortran_order': False, 'shape': (1L, 2L), }      \n", "abcd"),
		dtype.Int16, []int64{1, 2}, "abcd"},
	{"another writer's style", npyFile(2, `{"shape":(2,3,),"fortran_order":True,"descr":"u1"}`, "adbecf"),
		dtype.Uint8, []int64{2, 3}, "abcdef"},
	{"Fortran and big-endian", npyFile(3, "{'descr':'>i2','fortran_order':True,'shape':(2,1,2)}", "bafedchg"),
		dtype.Int16, []int64{2, 1, 2}, "abcdefgh"},
	{"Fortran and empty", npyFile(1, "{'descr':'<f4','fortran_order':True,'shape':(2,0,2)}", ""),
		dtype.Float32, []int64{2, 0, 2}, ""},
}

var badNPY = []badFile{
	{"an object array", npyOf("'|O'", "(2,)", "\x80\x04")},
	{"a structured array", npyOf("[('x', '<f4')]", "(1,)", "abcd")},
	{"strings", npyOf("'<U1'", "(1,)", "abcd")},
	{"strings", npyOf("'|S4'", "(1,)", "abcd")},
	{"datetime", npyOf("'<M8[ns]'", "(0,)", "")},
	{"timedelta", npyOf("'<m8[s]'", "(0,)", "")},
	{"complex long doubles", npyOf("'<c32'", "(0,)", "")},
	{"long doubles", npyOf("'<f16'", "(0,)", "")},
	{"bfloat16", npyOf("'<V2'", "(0,)", "")},
	{"an unknown element type", npyOf("''", "(0,)", "")},
	{"an unknown element type", npyOf("'<i3'", "(0,)", "")},
	{"version 4.0", npyFile(4, "{}", "")},
	{"cut off: float32[2] needs 8 B, and the file has only 4 B", npyOf("'<f4'", "(2,)", "abcd")},
	{"several arrays", npyOf("'|u1'", "(2,)", "abcd")},
	{"negative", npyOf("'<f4'", "(-1,)", "")},
	{"2^63", npyOf("'<f4'", "(9223372036854775808,)", "")},
	{"too large", npyOf("'<f4'", "(4294967296, 4294967296)", "")},
	{"65 dimensions", npyOf("'|u1'", "("+strings.Repeat("1,", 65)+")", "a")},
	{`expected ","`, npyOf("'|u1'", "(1)", "a")},
	{`expected ")"`, npyOf("'|u1'", "(1, 1.5)", "a")},
	{"True or False", npyFile(1, "{'fortran_order': 0}", "")},
	{`lacks the field "shape"`, npyFile(1, "{'descr': '<f4', 'fortran_order': False}", "")},
	{`repeated field, "shape"`, npyOf("'|u1'", "(), 'shape': ()", "a")},
	{"expected a string", npyFile(1, "{'descr", "")},
	{"only spaces", npyOf("'|u1'", "()} {", "a")},
}

func TestNPYVariants(t *testing.T) {
	for _, c := range goodNPY {
		t.Run(c.name, func(t *testing.T) {
			r := open(t, save(t, c.content))
			assert.Equal(t, NPY, r.Format())
			assert.Nil(t, r.Metadata())
			require.Equal(t, []Entry{{"tensor", c.dtype, c.shape, int64(len(c.data))}}, r.Entries())
			for from := range len(c.data) + 1 {
				for to := from; to <= len(c.data); to++ {
					p := make([]byte, to-from)
					require.NoError(t, r.ReadAt(0, p, int64(from)))
					require.Equal(t, c.data[from:to], string(p))
				}
			}
		})
	}
}

func TestBadNPY(t *testing.T) { assertRefused(t, badNPY) }
