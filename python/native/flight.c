// Calls, and the tensors that they hold while they are under way.

#include "native.h"

#include <string.h>
#include <unistd.h>

#define FLIGHT "pinion.flight"

static void land(flight *f) {
	for (size_t i = 0; i < f->count; i++)
		let_go(&f->holds[i]);
	Py_XDECREF(f->lease);
	PyMem_Free(f);
}

// It takes the key's reference.
static int add(flight *f, PyObject *key, PyObject *object, int writes, PyObject *after) {
	if (!key)
		return -1;
	hold *h = &f->holds[f->count];
	pinion_tensor *t = &f->tensors[f->count++];
	Py_ssize_t size;
	if (!PyUnicode_Check(h->key = key))
		return PyErr_Format(PyExc_TypeError, "a key is a str, and %R is not", key), -1;
	if (take_hold(h, t, object, writes, after) || !(t->key = PyUnicode_AsUTF8AndSize(key, &size)))
		return -1;
	t->key_size = size;
	return 0;
}

// listed gives a dict, a list or a tuple. Hooks run while it is read, so its length is not relied on.
static PyObject *listed(PyObject *given) {
	if (!given)
		return PyTuple_New(0);
	if (PyDict_CheckExact(given) || PyList_CheckExact(given) || PyTuple_CheckExact(given))
		return Py_NewRef(given);
	if (PyObject_HasAttrString(given, "keys"))
		return PyObject_CallFunctionObjArgs((PyObject *)&PyDict_Type, given, NULL);
	if (PyObject_CheckBuffer(given) || PyObject_HasAttrString(given, "__dlpack__") || PyUnicode_Check(given))
		return PyErr_Format(PyExc_TypeError, "a call takes several tensors, as in {\"key\": tensor}, and not one %R", Py_TYPE(given));
	return PySequence_List(given);
}

// With unnamed, a tensor that comes with no key is named by its index.
static int add_all(flight *f, PyObject *all, int writes, int unnamed, PyObject *after) {
	Py_ssize_t at = 0;
	for (int status = 0;; ) {
		PyObject *key, *item, *object;
		if (status || f->count == f->room)
			return status;
		if (PyDict_CheckExact(all)) {
			if (!PyDict_Next(all, &at, &key, &object))
				return 0;
			Py_INCREF(key), item = Py_NewRef(object);
		} else if (at >= PySequence_Size(all)) {
			return 0;
		} else if (!(object = item = PySequence_GetItem(all, at++))) {
			return -1;
		} else if (PyTuple_Check(item) && PyTuple_Size(item) == 2) {
			key = Py_NewRef(PyTuple_GetItem(item, 0)), object = PyTuple_GetItem(item, 1);
		} else if (unnamed && at <= 10) {
			key = PyUnicode_FromOrdinal('0' + at - 1);
		} else {
			key = unnamed ? PyUnicode_FromFormat("%zd", at - 1) : PyErr_Format(PyExc_TypeError, "each tensor needs a key, as in {\"key\": tensor}");
		}
		status = add(f, key, object, writes, after);
		Py_DECREF(item);
	}
}

int prepare_launch(launch *l, PyObject *sources, PyObject *destinations, int unnamed, size_t traces, PyObject *const *last) {
	if (prepare(&l->blocking, last[1]))
		return -1;
	reap(2);
	PyObject *in = listed(sources), *out = in ? listed(destinations) : NULL;
	flight *f = NULL;
	if (out) {
		size_t first = PyObject_Size(in), room = first + PyObject_Size(out);
		if ((f = PyMem_Calloc(1, sizeof *f + room * (sizeof(hold) + sizeof(pinion_tensor)) + traces * sizeof(pinion_trace)))) {
			f->tensors = (pinion_tensor *)(f->holds + room), f->traces = (pinion_trace *)(f->tensors + room);
			f->room = first, f->trace_count = traces;
			int status = add_all(f, in, 0, unnamed, last[0]);
			l->first_count = f->count, f->room = room;
			if (status || add_all(f, out, 1, unnamed, last[0]))
				land(f), f = NULL;
		} else {
			PyErr_NoMemory();
		}
	}
	Py_XDECREF(in);
	Py_XDECREF(out);
	if (!(l->flight = f))
		return -1;
	f->lease = last[2] == Py_False ? NULL : Py_NewRef(last[2]);
	l->later = f->lease ? &f->call : NULL;
	return 0;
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

// abandon ends a call that nobody will wait for, or lists it if it has not finished. It leaves a pending exception as it is.
static void abandon(flight *f) {
	PyObject *type, *value, *traceback;
	PyErr_Fetch(&type, &value, &traceback);
	int finished = 1;
	lib.free_error(lib.poll(f->call, &finished));
	if (finished) {
		warn(lib.wait(NULL, f->call));
		land(f);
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

// A capsule's context is its flight, until someone waits for it. One that lasts until the program's end is left alone.
static void drop_flight(PyObject *capsule) {
	if (PyCapsule_GetContext(capsule) && Py_IsInitialized())
		abandon(PyCapsule_GetContext(capsule));
}

static PyObject *finish(flight *f, int status) {
	PyObject *traces = status ? NULL : f->trace_count ? PyBytes_FromStringAndSize((char *)f->traces, f->trace_count * sizeof *f->traces) : Py_NewRef(Py_None);
	land(f);
	return traces;
}

PyObject *launched(launch *l, int status) {
	flight *f = l->flight;
	if (!f->call)
		return finish(f, status);
	PyObject *capsule = status ? NULL : PyCapsule_New(f, FLIGHT, drop_flight);
	if (capsule)
		PyCapsule_SetContext(capsule, f);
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
	PyCapsule_SetContext(args[0], NULL);
	return finish(f, BLOCK(&b, lib.wait(&b.context, f->call)));
}

FAST(poll) {
	ARITY(1);
	int finished = 0;
	if (!PyCapsule_GetPointer(args[0], FLIGHT))
		return NULL;
	flight *f = PyCapsule_GetContext(args[0]);
	return f && check(lib.poll(f->call, &finished)) ? NULL : PyBool_FromLong(finished);
}

FAST(spent) {
	ARITY(1);
	return PyCapsule_GetPointer(args[0], FLIGHT) ? PyBool_FromLong(!PyCapsule_GetContext(args[0])) : NULL;
}

#define NODE(name) \
	pinion_node name = PyLong_AsUnsignedLongLong(args[0]); \
	if (PyErr_Occurred()) \
	return NULL

FAST(push) {
	ARITY(6);
	NODE(node);
	launch l;
	if (prepare_launch(&l, args[2], NULL, 0, 0, args + 3))
		return NULL;
	return launched(&l, BLOCK(&l.blocking, lib.push(&l.blocking.context, node, args[1] == Py_True, l.flight->tensors, l.flight->count, l.later)));
}

FAST(pull) {
	ARITY(5);
	NODE(node);
	launch l;
	if (prepare_launch(&l, NULL, args[1], 0, 0, args + 2))
		return NULL;
	return launched(&l, BLOCK(&l.blocking, lib.pull(&l.blocking.context, node, l.flight->tensors, l.flight->count, l.later)));
}

// pair_up orders the results as the tensors with the same keys are.
static int pair_up(flight *f, size_t count) {
	pinion_tensor *in = f->tensors, *out = in + count;
	for (size_t i = 0, j; i < count; i++) {
		for (j = i; j < f->count - count && (out[j].key_size != in[i].key_size || memcmp(out[j].key, in[i].key, in[i].key_size));)
			j++;
		if (j >= f->count - count)
			return invalid("give it the same keys", "out has no tensor %R", f->holds[i].key);
		pinion_tensor found = out[j];
		out[j] = out[i], out[i] = found;
	}
	return f->count == 2 * count ? 0 : invalid("give it the same keys", "out has %zu tensors, for %zu results", f->count - count, count);
}

FAST(push_pull) {
	ARITY(7);
	NODE(node);
	launch l;
	int in_place = args[3] == Py_None;
	if (prepare_launch(&l, in_place ? NULL : args[2], args[in_place ? 2 : 3], 0, 0, args + 4))
		return NULL;
	pinion_tensor *in = l.flight->tensors;
	size_t count = l.flight->count - l.first_count;
	return launched(&l, (!in_place && pair_up(l.flight, l.first_count)) ||
				    BLOCK(&l.blocking, lib.push_pull(&l.blocking.context, node, args[1] == Py_True, in, in + l.first_count, count, l.later)));
}

// traces is 0, or the number of servers.
FAST(exchange) {
	ARITY(8);
	size_t traces = PyLong_AsSize_t(args[4]);
	NODE(node);
	launch l;
	if (prepare_launch(&l, args[1], args[2], 1, traces, args + 5))
		return NULL;
	flight *f = l.flight;
	pinion_exchange e = {f->tensors, l.first_count, f->tensors + l.first_count, f->count - l.first_count, args[3] == Py_True, traces ? f->traces : NULL};
	return launched(&l, BLOCK(&l.blocking, lib.send_exchange(&l.blocking.context, node, &e, l.later)));
}
