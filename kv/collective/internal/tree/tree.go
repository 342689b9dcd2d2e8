// Package tree says who sends what to whom in a collective. It depends only on the ranks and their hosts.
//
// The ranks are the leaves of a tree. Those of one host form a subtree, and no node has many children, so a rank has
// few peers however large its group is. A tensor is cut into one part for each rank. In every node, each part has an
// owner among the ranks below that node: in a leaf the rank itself, and at the root the rank whose part it is.
//
// On the way up, the owners of a part in a node's children send it to its owner in the node, who combines them. That is
// a reduce-scatter. On the way down the same routes are taken backwards, which is an all-gather. So a part crosses the
// edge of each host once in each direction, however many ranks the host has.
package tree

import "slices"

const (
	// Fan is the most children of a node within a host. More would save steps, and cost connections.
	Fan = 8

	// hostFan is the same above the hosts. While they have one parent, each sends exactly as much as any other.
	hostFan = 16

	// maxHeight covers 8,192 ranks however they lie.
	maxHeight = 10
)

type node struct {
	children []*node
	leader   int // the first rank below it
	size     int // how many there are
	height   int
	oneHost  bool
}

// A Tree is that of one group.
type Tree struct {
	root  *node
	hosts [][]int

	// paths gives for each rank and height which child of its ancestor at that height leads to it.
	paths [][maxHeight]uint16

	// ancestors has each rank's, from the lowest.
	ancestors [][]*node
}

// New takes a name for the host of each rank. With flat, all ranks are children of the root.
func New(hosts []string, flat bool) *Tree {
	t := &Tree{paths: make([][maxHeight]uint16, len(hosts)), ancestors: make([][]*node, len(hosts))}
	index := map[string]int{}
	for rank, name := range hosts {
		if _, seen := index[name]; !seen {
			index[name], t.hosts = len(t.hosts), append(t.hosts, nil)
		}
		t.hosts[index[name]] = append(t.hosts[index[name]], rank)
	}
	leaves := make([]*node, len(hosts))
	for rank := range leaves {
		leaves[rank] = &node{leader: rank, size: 1, oneHost: true}
	}
	if flat {
		t.root = t.join(leaves, len(leaves), len(t.hosts) == 1)
		return t
	}
	var subtrees []*node
	for _, ranks := range t.hosts {
		var own []*node
		for _, rank := range ranks {
			own = append(own, leaves[rank])
		}
		subtrees = append(subtrees, t.join(own, Fan, true))
	}
	t.root = t.join(subtrees, hostFan, false)
	return t
}

// join puts nodes under one root, in levels that are as even as they can be.
func (t *Tree) join(nodes []*node, fan int, oneHost bool) *node {
	for len(nodes) > 1 {
		parents := make([]*node, (len(nodes)+fan-1)/fan)
		for i := range parents {
			p := &node{children: nodes[i*len(nodes)/len(parents) : (i+1)*len(nodes)/len(parents)], oneHost: oneHost}
			for _, child := range p.children {
				p.size, p.height = p.size+child.size, max(p.height, child.height+1)
			}
			for place, child := range p.children {
				t.adopt(p, place, child)
			}
			p.leader, parents[i] = p.children[0].leader, p
		}
		nodes = parents
	}
	return nodes[0]
}

func (t *Tree) adopt(parent *node, place int, below *node) {
	if below.height == 0 {
		t.paths[below.leader][parent.height] = uint16(place)
		t.ancestors[below.leader] = append(t.ancestors[below.leader], parent)
	}
	for _, child := range below.children {
		t.adopt(parent, place, child)
	}
}

// owner follows the path of the part's own rank as far as n has it, so ranks deal with those in the same place as theirs.
func (t *Tree) owner(n *node, part int) int {
	for n.height > 0 {
		n = n.children[int(t.paths[part][n.height])%len(n.children)]
	}
	return n.leader
}

// Hosts is how many there are.
func (t *Tree) Hosts() int { return len(t.hosts) }

// Family gives a rank's neighbours if each node is stood for by its first rank. Rank 0 has the parent -1.
func (t *Tree) Family(rank int) (parent int, children []int) {
	for _, n := range t.ancestors[rank] {
		if n.leader != rank {
			return n.leader, children
		}
		for _, child := range n.children[1:] {
			children = append(children, child.leader)
		}
	}
	return -1, children
}

// A Route is how one part moves within one node.
type Route struct {
	Part  int
	Ranks []int // that own it in each child
	Owner int   // the one of those that owns it in the node
}

// A Level is one rank's work in one of its ancestors.
type Level struct {
	Routes  []Route // of the parts that the rank owns in the child that it is in, in order
	Weights []int   // how many ranks each child has
	OneHost bool

	tree *Tree
	node *node
}

// Levels gives a rank's, from the lowest.
func (t *Tree) Levels(rank int) (levels []Level) {
	for _, n := range t.ancestors[rank] {
		l := Level{OneHost: n.oneHost, tree: t, node: n}
		for _, child := range n.children {
			l.Weights = append(l.Weights, child.size)
		}
		var ranks []int
		for part := range t.paths {
			if t.owner(n.children[l.Child(rank)], part) != rank {
				continue
			}
			// Neighbouring parts mostly share a list, which keeps a flat level's memory linear.
			if ranks == nil || n.height > 1 {
				ranks = make([]int, len(n.children))
				for i, child := range n.children {
					ranks[i] = t.owner(child, part)
				}
			}
			l.Routes = append(l.Routes, Route{part, ranks, t.owner(n, part)})
		}
		levels = append(levels, l)
	}
	return levels
}

// Child says which of the node's children a rank is in, or -1 if it is not below the node.
func (l *Level) Child(rank int) int {
	if !slices.Contains(l.tree.ancestors[rank], l.node) {
		return -1
	}
	return int(l.tree.paths[rank][l.node.height])
}

const (
	// align is a cache line, and a multiple of every element.
	align = 64

	// A part costs a few messages at each level, so a small tensor is given to few hosts, and few of their ranks.
	leastForHost = 4 << 10
	leastForRank = 16 << 10
)

// Cut sets each rank's part of a tensor. Every host gets as much as any other, so that all send the same.
func (t *Tree) Cut(parts [][]byte, whole []byte) {
	clear(parts)
	hosts := min(len(t.hosts), max(len(whole)/leastForHost, 1))
	for h, ranks := range t.hosts[:hosts] {
		share, least := piece(whole, h, hosts), leastForRank
		if len(parts) <= Fan {
			least = align
		}
		owners := min(len(ranks), max(len(share)/least, 1))
		for i, rank := range ranks[:owners] {
			parts[rank] = piece(share, i, owners)
		}
	}
}

func piece(whole []byte, i, of int) []byte {
	lines := (len(whole) + align - 1) / align
	return whole[min(lines*i/of*align, len(whole)):min(lines*(i+1)/of*align, len(whole))]
}
