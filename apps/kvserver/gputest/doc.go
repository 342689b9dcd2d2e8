// Package gputest tests GPU memory through package kv and the commands, as a CUDA
// program would use it. "make test-gpu" runs it, on the stand-ins or on a real GPU.
package gputest
