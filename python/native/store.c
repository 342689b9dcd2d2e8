// Optimisers and deletion.

#include "native.h"

int as_optimizer(PyObject *given, pinion_optimizer *o) {
	return PyArg_Parse(given, "(iddddddddd)", &o->kind, &o->learning_rate, &o->weight_decay, &o->momentum, &o->beta1, &o->beta2, &o->epsilon, &o->l1, &o->l2, &o->beta);
}

PyObject *py_step(PyObject *Py_UNUSED(module), PyObject *args) {
	unsigned long long node;
	pinion_optimizer o;
	PyObject *gradients, *last[3];
	launch l;
	if (!PyArg_ParseTuple(args, "KO&OOOO", &node, as_optimizer, &o, &gradients, &last[0], &last[1], &last[2]) || prepare_launch(&l, gradients, NULL, 0, 0, last))
		return NULL;
	return launched(&l, WRITE, BLOCK(&l.blocking, lib.step(&l.blocking.context, node, &o, l.flight->tensors, l.flight->count, l.later)));
}

PyObject *py_delete(PyObject *Py_UNUSED(module), PyObject *args) {
	unsigned long long node;
	PyObject *keys, *last[3] = {Py_None, NULL, Py_False};
	launch l;
	if (!PyArg_ParseTuple(args, "KOO", &node, &keys, &last[1]) || prepare_launch(&l, keys, NULL, 0, 0, last))
		return NULL;
	return launched(&l, WRITE, BLOCK(&l.blocking, lib.delete(&l.blocking.context, node, l.flight->tensors, l.flight->count)));
}
