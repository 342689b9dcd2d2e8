package providertest

import "github.com/pinion-ps/pinion/core"

// A railed link may have no other rails, which is the same as not being [core.Striped].
type railed interface {
	core.Link
	core.Striped
}

// A fullLink has every optional interface.
type fullLink interface {
	railed
	core.Polled
	core.Mapper
	core.RemoteQueue
}

// like returns a wrapper with only those optional interfaces that the wrapped link has.
func like(wrapped core.Link, w fullLink) core.Link {
	_, polled := wrapped.(core.Polled)
	_, maps := wrapped.(core.Mapper)
	_, writes := wrapped.(core.RemoteWriter)
	_, queues := wrapped.(core.RemoteQueue)
	switch {
	case polled && queues && !maps:
		return struct {
			railed
			core.Polled
			core.RemoteQueue
		}{w, w, w}
	case queues && !maps:
		return struct {
			railed
			core.RemoteQueue
		}{w, w}
	case polled && maps && writes:
		return struct {
			railed
			core.Polled
			core.Mapper
			core.RemoteWriter
		}{w, w, w, w}
	case polled && maps:
		return struct {
			railed
			core.Polled
			core.Mapper
		}{w, w, w}
	case polled && writes:
		return struct {
			railed
			core.Polled
			core.RemoteWriter
		}{w, w, w}
	case maps && writes:
		return struct {
			railed
			core.Mapper
			core.RemoteWriter
		}{w, w, w}
	case polled:
		return struct {
			railed
			core.Polled
		}{w, w}
	case maps:
		return struct {
			railed
			core.Mapper
		}{w, w}
	case writes:
		return struct {
			railed
			core.RemoteWriter
		}{w, w}
	}
	return struct{ railed }{w}
}
