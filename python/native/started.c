// Calls that have been started: waiting for them, and seeing to those that nobody waits for.

#include "native.h"

#include <time.h>
#include <unistd.h>

#define FLIGHT "pinion.flight"

// Every call that has been started, and that nobody has begun to wait for.
static flight *unwaited;

static void list(flight *f) {
	if ((f->later = unwaited))
		unwaited->link = &f->later;
	f->link = &unwaited, unwaited = f;
}

static void unlist(flight *f) {
	if (f->link && (*f->link = f->later))
		f->later->link = f->link;
	if (f->capsule)
		PyCapsule_SetContext(f->capsule, NULL);
	f->link = NULL, f->capsule = NULL;
}

// deliver does what is left for a call that has succeeded. Autograd may have saved a destination since the call was started.
static int deliver(flight *f) {
	PyObject *result = f->write_back ? PyObject_CallNoArgs(f->write_back) : Py_NewRef(Py_None);
	Py_XDECREF(result);
	if (result)
		Py_CLEAR(f->write_back);
	for (size_t i = 0; result && f->call && i < f->count; i++) {
		if (note_change(&f->holds[i]))
			return -1;
		Py_CLEAR(f->holds[i].written);
	}
	return result ? 0 : -1;
}

// outcome waits for a started call, and gives its error to the caller.
static pinion_error *outcome(flight *f, const pinion_context *context) {
	pinion_error *error = f->ended ? f->error : lib.wait(context, f->call);
	f->error = NULL;
	return error;
}

// has_finished does not wait. A call that cannot be asked, as in a forked child, counts as finished.
static int has_finished(flight *f) {
	int finished = 1;
	if (!f->ended)
		lib.free_error(lib.poll(f->call, &finished));
	return finished;
}

// finish ends a call whose outcome is known.
static PyObject *finish(flight *f, int status) {
	PyObject *result = status || deliver(f) ? NULL : Py_NewRef(Py_None);
	if (result && f->trace_count) {
		Py_DECREF(result);
		result = PyBytes_FromStringAndSize((char *)f->traces, f->trace_count * sizeof *f->traces);
	}
	land(f);
	return result;
}

// Calls whose handles were dropped go on, and keep their tensors until they have finished.
static flight *dropped, **dropped_end = &dropped;
static size_t dropped_count;

// While there are any, a thread looks at them this often.
#define TEND_EVERY_US 20000
static int tending;

static PyObject *tend(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(args)) {
	while (dropped) {
		PyThreadState *thread = PyEval_SaveThread();
		usleep(TEND_EVERY_US);
		PyEval_RestoreThread(thread);
		reap(SIZE_MAX);
	}
	tending = 0;
	Py_RETURN_NONE;
}

// It uses _thread, because threading takes locks that a destructor's thread may hold. If it fails, later calls still reap.
static void start_tending(void) {
	static PyMethodDef definition = {"tend", tend, METH_NOARGS, NULL};
	tending = 1;
	PyObject *module = PyImport_ImportModule("_thread");
	PyObject *thread = module ? PyObject_CallMethod(module, "start_new_thread", "N()", PyCFunction_New(&definition, NULL)) : NULL;
	if (!thread)
		tending = 0, PyErr_Clear();
	Py_XDECREF(thread);
	Py_XDECREF(module);
}

static void warn(pinion_error *error) {
	if (error && error->kind != PINION_FORKED && PyErr_WarnFormat(PyExc_RuntimeWarning, 2, "a call whose handle was dropped has failed: %s", error->cause))
		PyErr_WriteUnraisable(NULL);
	lib.free_error(error);
}

// It is 1 from the program's end, and 2 once a write has failed since. The status is then all that can tell.
static int exiting;

static void exit_in_failure(void) {
	fflush(NULL);
	_exit(1);
}

// abandon ends a call that nobody will wait for, or lists it if it has not finished. It leaves a pending exception as it is.
static void abandon(flight *f) {
	PyObject *type, *value, *traceback;
	PyErr_Fetch(&type, &value, &traceback);
	if (has_finished(f)) {
		unlist(f);
		pinion_error *error = outcome(f, NULL);
		if (error && error->kind != PINION_FORKED && f->kind == WRITE && exiting == 1)
			exiting = Py_AtExit(exit_in_failure) ? 1 : 2;
		PyObject *result = finish(f, error != NULL);
		if (!result && !error)
			PyErr_WriteUnraisable(NULL);
		Py_XDECREF(result);
		warn(error);
	} else {
		f->next = NULL, *dropped_end = f, dropped_end = &f->next, dropped_count++;
		if (!tending)
			start_tending();
	}
	PyErr_Restore(type, value, traceback);
}

void reap(size_t most) {
	for (most = most < dropped_count ? most : dropped_count; most > 0 && dropped; most--) {
		flight *f = dropped;
		if (dropped_count--, !(dropped = f->next))
			dropped_end = &dropped;
		abandon(f);
	}
}

static void disown(flight *f) {
	PyCapsule_SetContext(f->capsule, NULL);
	f->capsule = NULL;
	abandon(f);
}

// A capsule's context is its flight, until someone waits for it. One that lasts until the program's end is left alone.
static void drop_flight(PyObject *capsule) {
	if (PyCapsule_GetContext(capsule) && Py_IsInitialized())
		disown(PyCapsule_GetContext(capsule));
}

PyObject *launched(launch *l, call_kind kind, int status) {
	flight *f = l->flight;
	f->kind = kind;
	if (!f->call)
		return finish(f, status);
	PyObject *capsule = status ? NULL : PyCapsule_New(f, FLIGHT, drop_flight);
	list(f);
	if (capsule)
		PyCapsule_SetContext(f->capsule = capsule, f);
	else
		abandon(f);
	return capsule;
}

FAST(wait) {
	ARITY(2);
	blocking b;
	if (!PyCapsule_GetPointer(args[0], FLIGHT) || prepare(&b, args[1]))
		return NULL;
	flight *f = PyCapsule_GetContext(args[0]);
	if (!f)
		return invalid("", "this call was interrupted, or another thread is waiting for it"), NULL;
	unlist(f);
	return finish(f, BLOCK(&b, outcome(f, &b.context)));
}

FAST(poll) {
	ARITY(1);
	int finished = 0;
	if (!PyCapsule_GetPointer(args[0], FLIGHT))
		return NULL;
	flight *f = PyCapsule_GetContext(args[0]);
	if (f && !f->ended) {
		if (check(lib.poll(f->call, &finished)))
			return NULL;
		// Results that went through copies are put in place now. If that fails, wait tries again, and raises.
		if (finished) {
			PyCapsule_SetContext(args[0], NULL); // That lets other threads run, none of which may end the flight meanwhile.
			f->capsule = NULL, f->ended = 1, f->error = lib.wait(NULL, f->call);
			if (!f->error && deliver(f))
				PyErr_Clear();
			PyCapsule_SetContext(f->capsule = args[0], f);
		}
	}
	return PyBool_FromLong(finished || (f && f->ended));
}

FAST(spent) {
	ARITY(1);
	return PyCapsule_GetPointer(args[0], FLIGHT) ? PyBool_FromLong(!PyCapsule_GetContext(args[0])) : NULL;
}

static double now(void) {
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec + t.tv_nsec / 1e9;
}

// unfinished reports whether settle has to wait.
static int unfinished(PyObject *lease, int collectives) {
	for (flight *f = unwaited; f; f = f->later)
		if ((lease == Py_None || lease == f->lease) && (f->kind == WRITE || (f->kind == COLLECTIVE && collectives)) && !has_finished(f))
			return 1;
	return 0;
}

// It takes a lease, or None at the program's end. It waits for the writes that were started under that, and for so many seconds for the calls
// that other processes wait for. At the program's end, the failure of a call that nobody has waited for is a warning, and for a write also status 1.
PyObject *py_settle(PyObject *Py_UNUSED(module), PyObject *args) {
	PyObject *lease;
	double patience, start = now();
	if (!PyArg_ParseTuple(args, "Od", &lease, &patience))
		return NULL;
	exiting = exiting ? exiting : lease == Py_None;
	while (unfinished(lease, now() - start < patience)) {
		PyThreadState *thread = PyEval_SaveThread();
		usleep(1000);
		PyEval_RestoreThread(thread);
		if (PyErr_CheckSignals())
			return NULL;
	}
	for (flight *f = unwaited; lease == Py_None && f;) {
		if (f->capsule && f->kind == WRITE)
			disown(f), f = unwaited; // A warning may run any code, so the list is read anew.
		else
			f = f->later;
	}
	Py_RETURN_NONE;
}
