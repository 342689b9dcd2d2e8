// A request's tensors lie in the pool, which a forked child shares. The user did not ask for that, so the child gets copies of them.

#include "native.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static Tensor *first;

void keep_private(Tensor *t) {
	if ((t->next = first))
		first->link = &t->next;
	t->link = &first, first = t;
}

void forget_private(Tensor *t) {
	if (t->link && (*t->link = t->next))
		t->next->link = t->link;
	t->link = NULL;
}

static size_t pages_of(const Tensor *t, char **start) {
	uintptr_t mask = getpagesize() - 1, from = (uintptr_t)t->t.data & ~mask;
	*start = (char *)from;
	return ((uintptr_t)t->t.data + bytes_of(&t->t) - from + mask) & ~mask;
}

// The copies are made before the fork, since the parent may change the tensors as soon as that has returned. Tensors
// that share a page each have a copy of all of it.
PyObject *py_before_fork(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
	char *start;
	for (Tensor *t = first; t; t = t->next) {
		size_t size = pages_of(t, &start);
		void *copy = t->copy ? t->copy : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
		if (copy == MAP_FAILED)
			return PyErr_NoMemory();
		t->copy = memcpy(copy, start, size);
	}
	Py_RETURN_NONE;
}

void drop_copy(Tensor *t) {
	char *start;
	if (t->copy)
		munmap(t->copy, pages_of(t, &start));
	t->copy = NULL;
}

PyObject *py_after_fork(PyObject *Py_UNUSED(module), PyObject *in_child) {
	char *start;
	for (Tensor *t = first; t; t = t->next) {
		size_t size = pages_of(t, &start);
		if (in_child == Py_True && t->copy && mremap(t->copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, start) != MAP_FAILED)
			t->copy = NULL;
		drop_copy(t);
	}
	while (in_child == Py_True && first)
		forget_private(first);
	Py_RETURN_NONE;
}
