package wire

import "strings"

// MetadataPrefix starts the keys that hold the store's metadata. It is not UTF-8, so no file has such a key.
const MetadataPrefix = "\xff__metadata__/"

// IsMetadata reports whether a key is one of those, which users are not shown.
func IsMetadata(key string) bool { return strings.HasPrefix(key, MetadataPrefix) }
