// Package version publishes numbered versions of a model, and fetches them. It is the clients' side, and builds on the store's commits.
//
// A name has these keys, which [wire.VersionKey] puts together:
//
//	ID/LEAF   a piece: one publisher's slice of one tensor
//	ID/       the manifest, which lists a version's tensors and their pieces
//	ID.RANK/  a share: the manifest of one rank's pieces, until the version is published
//	index/    the versions that are kept
//	head/     an empty tensor whose shape has the index's revision
//
// To follow a publish: one transaction stages the pieces and the manifest, reads the index, deletes all keys that the new index no longer
// accounts for, and writes that. It also sets the head with the shape that it has read, which the store refuses if the index has changed since.
// Where several ranks publish, they first meet at the registrar, and the others commit their pieces before rank 0 does the above.
// If one of them fails, the registrar sweeps those away; see package registry.
//
// To follow a fetch: the reader waits at the registrar, has every server hold the version, and pulls the manifest, which shows that the hold
// came in time. A plan then cuts what it wants into items, each of which lies in one part of one piece. It asks for them in order: as deltas if
// a probe finds that it has an earlier version, and from another reader if the registrar knows one with the same plan; see package relay.
package version
