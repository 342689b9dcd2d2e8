// Package watch tells when memory of this process loses its pages, through userfaultfd.
//
// A card goes on using the pages that were registered, whatever is mapped at their addresses later. The kernel reports
// each munmap, mremap and discarding madvise of a watched range to a thread, which lasts as long as the process.
// That needs Linux 5.11, or 6.10 on arm64, and no seccomp filter that forbids the call, as Docker's default one does.
package watch
