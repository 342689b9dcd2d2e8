package main

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// stringLiterals lists those of a Go file, which is read from path if source is nil.
func stringLiterals(t *testing.T, path string, source any) (texts []string) {
	file, err := parser.ParseFile(token.NewFileSet(), path, source, parser.SkipObjectResolution)
	require.NoError(t, err)
	for node := range ast.Preorder(file) {
		if literal, ok := node.(*ast.BasicLit); ok && literal.Kind == token.STRING {
			text, err := strconv.Unquote(literal.Value)
			require.NoError(t, err)
			texts = append(texts, text)
		}
	}
	return texts
}

// quotes reports whether message is part of one literal. A "…" in it stands for text that starts with a formatting verb.
func quotes(message string, literals []string) bool {
	return slices.ContainsFunc(literals, regexp.MustCompile(strings.ReplaceAll(regexp.QuoteMeta(message), "…", "%.*")).MatchString)
}

func TestTroubleshootingQuotesRealMessages(t *testing.T) {
	const root = "../.."
	var literals []string
	for _, dir := range []string{"apps", "core", "kv", "mempool", "providers"} {
		require.NoError(t, filepath.WalkDir(filepath.Join(root, dir), func(path string, _ fs.DirEntry, err error) error {
			if err == nil && strings.HasSuffix(path, ".go") && !strings.HasSuffix(path, "_test.go") {
				literals = append(literals, stringLiterals(t, path, nil)...)
			}
			return err
		}))
	}
	page, err := os.ReadFile(filepath.Join(root, "docs/troubleshooting.md"))
	require.NoError(t, err)
	rows := regexp.MustCompile("(?m)^\\| `(.*?)` \\| ").FindAllSubmatch(page, -1)
	require.NotEmpty(t, rows)
	for _, row := range rows {
		for message := range strings.SplitSeq(string(row[1]), "`, `") {
			assert.True(t, quotes(message, literals), "nothing prints %q", message)
		}
	}
}

func TestACommentIsNoMessage(t *testing.T) {
	literals := stringLiterals(t, "", `package p; const a, b = "%d bytes are pinned", "in vain" // the link is down`)
	assert.True(t, quotes("… bytes are", literals))
	assert.False(t, quotes("the link is down", literals))
	assert.False(t, quotes("… in vain", literals))
}

// anchors lists those that a Markdown page's headings give it.
func anchors(page string) (names []string) {
	for _, heading := range regexp.MustCompile(`(?m)^#+ (.*)`).FindAllStringSubmatch(page, -1) {
		names = append(names, strings.ReplaceAll(regexp.MustCompile(`[^\w -]`).ReplaceAllString(strings.ToLower(heading[1]), ""), " ", "-"))
	}
	return names
}

func TestTheManualsLinksLeadSomewhere(t *testing.T) {
	var links int
	for _, pattern := range []string{"../../*.md", "../../docs/*.md", "../../docs/internals/*.md"} {
		pages, err := filepath.Glob(pattern)
		require.NoError(t, err)
		for _, page := range pages {
			text, err := os.ReadFile(page)
			require.NoError(t, err)
			prose := regexp.MustCompile("(?s)```.*?```").ReplaceAllString(string(text), "")
			for _, link := range regexp.MustCompile(`\]\(([\w./-]*)#?([\w-]*)\)`).FindAllStringSubmatch(prose, -1) {
				target := page
				if link[1] != "" {
					target = filepath.Join(filepath.Dir(page), link[1])
				}
				links++
				if _, err = os.Stat(target); assert.NoError(t, err, page) && link[2] != "" {
					linked, err := os.ReadFile(target)
					require.NoError(t, err)
					assert.Contains(t, anchors(string(linked)), link[2], "%s links to %s", page, target)
				}
			}
		}
	}
	require.Greater(t, links, 100)
}
