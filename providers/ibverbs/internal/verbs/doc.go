// Package verbs is the part of libibverbs that the provider uses.
//
// The library is opened at run time, and abi.h declares its types, so that a
// build needs no RDMA package and a binary starts on a machine that has none.
// Without cgo this package is empty.
//
// Calls on the data path take arrays, cross into C once, and allocate nothing.
// A failure is the library's errno.
package verbs
