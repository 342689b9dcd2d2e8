//go:build cgo

// go-nvml calls NVML's functions by name, and leaves them undefined until it has opened the driver. A program
// like that cannot start if it is bound at once (LD_BIND_NOW, -z now, RTLD_NOW), with or without a driver.
// This file defines each of those names, as a function that finds the real one when it is called.
//
// The definitions are hidden, so that neither dlsym nor another library in the process sees them.

#define _GNU_SOURCE
#include <dlfcn.h>

enum { NVML_ERROR_FUNCTION_NOT_FOUND = 13 };

// Every function of NVML takes at most six arguments, each an integer or a pointer, so all are passed in registers.
static __attribute__((noinline)) long forward(long a, long b, long c, long d, long e, long f, const char *name) {
	long (*real)(long, long, long, long, long, long) = dlsym(RTLD_DEFAULT, name);
	return real ? real(a, b, c, d, e, f) : NVML_ERROR_FUNCTION_NOT_FOUND;
}

#define FORWARD(name) \
	__attribute__((weak, visibility("hidden"))) long nvml##name(long a, long b, long c, long d, long e, long f) { \
		return forward(a, b, c, d, e, f, "nvml" #name); \
	}

#include "functions.h"
