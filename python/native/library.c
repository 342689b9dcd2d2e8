// Opening libpinion, blocking in it, and raising its errors.

#include "native.h"

#include <dlfcn.h>
#include <string.h>

struct library lib;
struct hooks hooks;

static unsigned long main_thread;

static int find_main_thread(void) {
	PyObject *threading = PyImport_ImportModule("threading");
	PyObject *thread = threading ? PyObject_CallMethod(threading, "main_thread", NULL) : NULL;
	PyObject *ident = thread ? PyObject_GetAttrString(thread, "ident") : NULL;
	if (ident)
		main_thread = PyLong_AsUnsignedLong(ident);
	Py_XDECREF(ident);
	Py_XDECREF(thread);
	Py_XDECREF(threading);
	return PyErr_Occurred() ? -1 : 0;
}

static int throw(PyObject *exception) {
	if (exception) {
		PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
		Py_DECREF(exception);
	}
	return -1;
}

int load(void) {
	if (lib.open)
		return 0;
	if (find_main_thread())
		return -1;
	void *handle = NULL;
	Dl_info self;
	char path[PATH_MAX];
	if (dladdr(&lib, &self) && strrchr(self.dli_fname, '/')) {
		snprintf(path, sizeof path, "%.*s/lib/libpinion.so", (int)(strrchr(self.dli_fname, '/') - self.dli_fname), self.dli_fname);
		handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
	}
	struct library found;
#define FIND(name) && (found.name = dlsym(handle, "pinion_" #name))
	if (handle FUNCTIONS(FIND)) {
		lib = found;
		return 0;
	}
	return throw(PyObject_CallFunction(hooks.error, "iys", PINION_UNAVAILABLE, dlerror(), "install a wheel that was built for this machine"));
}

PyObject *exception_of(pinion_error *e) {
	PyObject *exception = PyObject_CallFunction(hooks.error, "iyyiiKii", e->kind, e->cause, e->remedy, e->partial, e->quarantined, (unsigned long long)e->version, e->touched, e->again);
	lib.free_error(e);
	return exception;
}

int check(pinion_error *error) { return error ? throw(exception_of(error)) : 0; }

int invalid(const char *remedy, const char *format, ...) {
	va_list values;
	va_start(values, format);
	PyObject *cause = PyUnicode_FromFormatV(format, values);
	va_end(values);
	return cause ? throw(PyObject_CallFunction(hooks.error, "iNs", PINION_INVALID, cause, remedy)) : -1;
}

int refuse_size(size_t most) {
	return throw(PyObject_CallFunction(hooks.error, "iNs", PINION_LIMIT, PyUnicode_FromFormat("a call has more tensors than the limit of %zu", most), "split it"));
}

static int run_signal_handlers(void *argument) {
	blocking *b = argument;
	PyEval_RestoreThread(b->thread);
	int raised = PyErr_Occurred() || PyErr_CheckSignals();
	b->thread = PyEval_SaveThread();
	return raised;
}

int prepare(blocking *b, PyObject *timeout) {
	*b = (blocking){.context.argument = b};
	if (load())
		return -1;
	if (PyThread_get_thread_ident() == main_thread)
		b->context.cancelled = run_signal_handlers;
	if (timeout == Py_None)
		return 0;
	double seconds = PyFloat_AsDouble(timeout);
	if (!(seconds >= 0))
		return PyErr_Occurred() ? -1 : invalid("give a number of seconds, or None", "a timeout cannot be %R", timeout);
	if (seconds < 1e9)
		b->context.timeout_ns = (int64_t)(seconds * 1e9) + 1;
	return 0;
}

void begin(blocking *b) { b->thread = PyEval_SaveThread(); }

int end(blocking *b, pinion_error *error) {
	PyEval_RestoreThread(b->thread);
	if (!PyErr_Occurred())
		return check(error);
	lib.free_error(error);
	return -1;
}
