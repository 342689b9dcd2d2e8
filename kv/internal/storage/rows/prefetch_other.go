//go:build !amd64 && !arm64

package rows

import "unsafe"

func prefetch(unsafe.Pointer, uintptr) {}
