//go:build amd64 || arm64

package rows

import "unsafe"

// prefetch starts to bring n bytes into the cache. They need not exist.
//
//go:noescape
func prefetch(p unsafe.Pointer, n uintptr)
