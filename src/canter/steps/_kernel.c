/* The plumbing of one step. plain.py does the same in Python, and documents each part.
 *
 * An env's step pushes the interpreter's code out of the caches, so the few lines between two steps cost microseconds.
 */
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#ifdef _WIN32
#include <windows.h>
#define FENCE() MemoryBarrier()
#define YIELD_CORE() SwitchToThread()
#else
#include <sched.h>
#define FENCE() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define YIELD_CORE() sched_yield()
#endif

/* Signals */

enum { POSTED, SLEEPS, SIGNAL = 0x07, TURN = 0xF8, NONE_YET = -1 };

typedef struct {
    PyObject_HEAD
    Py_buffer ours, theirs;
    int is_caller;
} Signals;

#define OURS(self) ((volatile uint8_t *)(self)->ours.buf)
#define THEIRS(self) ((volatile uint8_t *)(self)->theirs.buf)

static int has_turn(Signals *self) {
    return (((OURS(self)[POSTED] ^ THEIRS(self)[POSTED]) & TURN) == 0) == self->is_caller;
}

static double seconds_now(void) {
    struct timespec now;
#ifdef _WIN32
    timespec_get(&now, TIME_UTC);
#else
    clock_gettime(CLOCK_MONOTONIC, &now);
#endif
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

static PyObject *fence(PyObject *self, PyObject *none) {
    FENCE();
    return Py_NewRef(Py_None);
}

static PyObject *post(Signals *self, PyObject *number) {
    long signal = PyLong_AsLong(number);
    if (signal == -1 && PyErr_Occurred()) return NULL;
    FENCE();
    int turn = self->is_caller ? OURS(self)[POSTED] + SIGNAL + 1 : THEIRS(self)[POSTED];
    OURS(self)[POSTED] = (uint8_t)((turn & TURN) | (signal & SIGNAL));
    FENCE();
    return PyBool_FromLong(THEIRS(self)[SLEEPS]);
}

static PyObject *is_ready(Signals *self, PyObject *none) { return PyBool_FromLong(has_turn(self)); }

static PyObject *receive(Signals *self, PyObject *none) {
    long signal = has_turn(self) ? THEIRS(self)[POSTED] & SIGNAL : NONE_YET;
    FENCE();
    return PyLong_FromLong(signal);
}

static PyObject *spin(Signals *self, PyObject *limit) {
    double seconds = PyFloat_AsDouble(limit), waited = 0;
    if (seconds == -1 && PyErr_Occurred()) return NULL;
    if (!has_turn(self)) {
        Py_BEGIN_ALLOW_THREADS
        double start = seconds_now();
        do {
            YIELD_CORE();
            waited = fabs(seconds_now() - start); /* Windows' clock may be set back. */
        } while (!has_turn(self) && waited < seconds);
        Py_END_ALLOW_THREADS
    }
    return PyBool_FromLong(waited < seconds);
}

static void free_signals(Signals *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    PyBuffer_Release(&self->ours);
    PyBuffer_Release(&self->theirs);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *new_signals(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    Signals *self = (Signals *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    int held = PyArg_ParseTuple(arguments, "w*w*p", &self->ours, &self->theirs, &self->is_caller);
    if (held && self->ours.len > SLEEPS && self->theirs.len > SLEEPS) return (PyObject *)self;
    if (held) PyErr_SetString(PyExc_ValueError, "each end needs two bytes");
    Py_DECREF(self);
    return NULL;
}

/* Functions that hold some arrays */

typedef struct {
    Py_ssize_t count;
    Py_buffer buffers[];
} Arrays;

static void release(PyObject *capsule) {
    Arrays *arrays = PyCapsule_GetPointer(capsule, NULL);
    for (Py_ssize_t at = 0; at < arrays->count; at++) PyBuffer_Release(&arrays->buffers[at]);
    free(arrays);
}

/* A capsule with the buffer of each item of a tuple. That of None is empty. */
static PyObject *hold(PyObject *tuple, int flags) {
    Py_ssize_t count = PyTuple_Size(tuple);
    Arrays *arrays = calloc(1, sizeof *arrays + count * sizeof(Py_buffer));
    PyObject *capsule = arrays ? PyCapsule_New(arrays, NULL, release) : NULL;
    if (!capsule) return free(arrays), PyErr_NoMemory();
    for (; arrays->count < count; arrays->count++) {
        PyObject *array = PyTuple_GetItem(tuple, arrays->count);
        if (array != Py_None && PyObject_GetBuffer(array, &arrays->buffers[arrays->count], flags)) {
            Py_DECREF(capsule);
            return NULL;
        }
    }
    return capsule;
}

/* Stepping */

enum { PLACE, REWARDS, OBS, INFO_FORMS, INFOS };
enum { ARRAYS, TAKE, USUAL_INFO };
static PyObject *ndarray, *numpy_false;

static int is_false(PyObject *flag) { return flag == Py_False || flag == numpy_false; }

/* Copies an observation into its row, if it is just like one. */
static int store_observation(const Py_buffer *rows, Py_ssize_t env, PyObject *obs) {
    Py_buffer view;
    if ((PyObject *)Py_TYPE(obs) != ndarray) return 0;
    if (PyObject_GetBuffer(obs, &view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)) return PyErr_Clear(), 0;
    int fits = view.ndim == rows->ndim - 1 && view.itemsize == rows->itemsize && !strcmp(view.format, rows->format);
    for (int axis = 0; fits && axis < view.ndim; axis++) fits = view.shape[axis] == rows->shape[axis + 1];
    if (fits) memmove((char *)rows->buf + env * view.len, view.buf, view.len);
    PyBuffer_Release(&view);
    return fits;
}

/* Packs one value at the next place that is aligned for it, and says whether it could. */
static int pack(PyObject *value, char code, char **into, const char *end) {
    union { double d; float f; int64_t q; char flag; } packed;
    size_t size = code == 'f' ? 4 : code == '?' ? 1 : 8;
    if (code == 'd') packed.d = PyFloat_AsDouble(value);
    else if (code == 'f') packed.f = (float)PyFloat_AsDouble(value);
    else if (code == '?') packed.flag = PyObject_IsTrue(value) == 1;
    else if (code == 'q' || (code == 'l' && sizeof(long) == 8)) packed.q = PyLong_AsLongLong(value);
    else return 0;
    if (PyErr_Occurred()) return PyErr_Clear(), 0;
    *into += -(uintptr_t)*into % size;
    if (*into + size > end) return 0;
    memcpy(*into, &packed, size);
    *into += size;
    return 1;
}

/* Stores an info if it is empty or of the usual form, and says whether it was. */
static int store_info(const Py_buffer *buffers, PyObject *usual, Py_ssize_t env, PyObject *info) {
    PyObject *keys, *types, *key, *value;
    const char *codes;
    long long form = 0;
    if (!PyDict_CheckExact(info)) return 0;
    if (PyDict_Size(info)) {
        if (PyList_Size(usual) != 4) return 0;
        form = PyLong_AsLongLong(PyList_GetItem(usual, 0)), codes = PyBytes_AsString(PyList_GetItem(usual, 3));
        keys = PyList_GetItem(usual, 1), types = PyList_GetItem(usual, 2);
        if (PyTuple_Size(keys) != PyDict_Size(info) || PyErr_Occurred()) return PyErr_Clear(), 0;
        char *into = (char *)buffers[INFOS].buf + env * buffers[INFOS].shape[1], *end = into + buffers[INFOS].shape[1];
        for (Py_ssize_t next = 0, at = 0; PyDict_Next(info, &next, &key, &value); at++)
            if (key != PyTuple_GetItem(keys, at) || (PyObject *)Py_TYPE(value) != PyTuple_GetItem(types, at)
                || !pack(value, codes[at], &into, end))
                return PyErr_Clear(), 0;
    }
    ((int64_t *)buffers[INFO_FORMS].buf)[env] = form;
    return 1;
}

/* Stores a result if it is an ordinary one, and says whether it was. If not, it may have stored a part. */
static int store(const Py_buffer *buffers, PyObject *usual_info, Py_ssize_t env, PyObject *result) {
    if (!buffers[OBS].obj || !PyTuple_CheckExact(result) || PyTuple_Size(result) != 5) return 0;
    PyObject *reward = PyTuple_GetItem(result, 1), *info = PyTuple_GetItem(result, 4);
    if (!is_false(PyTuple_GetItem(result, 2)) || !is_false(PyTuple_GetItem(result, 3))) return 0;
    if (!PyFloat_Check(reward) && !PyLong_CheckExact(reward)) return 0;
    double value = PyFloat_AsDouble(reward);
    if (value == -1 && PyErr_Occurred()) return PyErr_Clear(), 0;
    if (!store_observation(&buffers[OBS], env, PyTuple_GetItem(result, 0))) return 0;
    ((double *)buffers[REWARDS].buf)[env] = value;
    return !buffers[INFOS].obj || store_info(buffers, usual_info, env, info);
}

/* `held` is a tuple of the arrays, `take` and the usual info, since the garbage collector cannot see into a capsule. */
static PyObject *step_each(PyObject *held, PyObject *const *arguments, Py_ssize_t given) {
    if (given != 2) return PyErr_Format(PyExc_TypeError, "it takes the steps and the actions");
    const Py_buffer *buffers = ((Arrays *)PyCapsule_GetPointer(PyTuple_GetItem(held, ARRAYS), NULL))->buffers;
    PyObject *take = PyTuple_GetItem(held, TAKE), *usual = PyTuple_GetItem(held, USUAL_INFO), *action, *actions;
    Py_ssize_t envs = PySequence_Size(arguments[0]);
    if (envs < 0) return NULL;
    if (envs > buffers[REWARDS].len / 8) return PyErr_Format(PyExc_IndexError, "there are more envs than rows");
    if (!(actions = PyObject_GetIter(arguments[1]))) return NULL;
    for (Py_ssize_t env = 0; env < envs && (action = PyIter_Next(actions)); env++) {
        *(int64_t *)buffers[PLACE].buf = env;
        PyObject *step = PySequence_GetItem(arguments[0], env);
        PyObject *result = step ? PyObject_CallFunctionObjArgs(step, action, NULL) : NULL;
        if (result && !store(buffers, usual, env, result))
            Py_XDECREF(PyObject_CallFunction(take, "nO", env, result));
        Py_XDECREF(result);
        Py_XDECREF(step);
        Py_DECREF(action);
        if (PyErr_Occurred()) break;
    }
    Py_DECREF(actions);
    if (PyErr_Occurred()) return NULL;
    return Py_NewRef(Py_None);
}

static PyObject *stepper(PyObject *module, PyObject *arguments) {
    static PyMethodDef definition = {"step_each", (PyCFunction)(void (*)(void))step_each, METH_FASTCALL, NULL};
    if (PyTuple_Size(arguments) != 7 || !PyList_Check(PyTuple_GetItem(arguments, 1)))
        return PyErr_Format(PyExc_TypeError, "it takes a function, a list and five arrays");
    PyObject *given = PyTuple_GetSlice(arguments, 2, 7), *held = NULL, *function = NULL;
    PyObject *capsule = given ? hold(given, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | PyBUF_WRITABLE) : NULL;
    Py_XDECREF(given);
    if (!capsule) return NULL;
    const Py_buffer *buffers = ((Arrays *)PyCapsule_GetPointer(capsule, NULL))->buffers, *obs = &buffers[OBS];
    const Py_buffer *infos = &buffers[INFOS];
    Py_ssize_t envs = buffers[REWARDS].len / 8;
    if (buffers[PLACE].len != 8 || buffers[REWARDS].itemsize != 8
        || (obs->obj && (obs->ndim < 1 || obs->shape[0] != envs || strchr(obs->format, 'O')))
        || (infos->obj && (infos->ndim != 2 || infos->shape[0] != envs || buffers[INFO_FORMS].len != 8 * envs)))
        PyErr_SetString(PyExc_ValueError, "the arrays do not fit one another");
    else if ((held = PyTuple_Pack(3, capsule, PyTuple_GetItem(arguments, 0), PyTuple_GetItem(arguments, 1))))
        function = PyCFunction_New(&definition, held);
    Py_XDECREF(held);
    Py_DECREF(capsule);
    return function;
}

/* Recording */

static PyObject *record(PyObject *capsule, PyObject *number) {
    const Arrays *arrays = PyCapsule_GetPointer(capsule, NULL);
    Py_ssize_t t = PyLong_AsSsize_t(number);
    if (t == -1 && PyErr_Occurred()) return NULL;
    for (const Py_buffer *stored = arrays->buffers; stored < arrays->buffers + arrays->count; stored += 2) {
        const Py_buffer *now = stored + 1;
        if (!now->len) continue;
        if (t < 0 || t >= stored->len / now->len) return PyErr_Format(PyExc_IndexError, "there is no step %zd", t);
        memcpy((char *)stored->buf + t * now->len, now->buf, now->len);
    }
    return Py_NewRef(Py_None);
}

static PyObject *recorder(PyObject *module, PyObject *pairs) {
    static PyMethodDef definition = {"record", record, METH_O, NULL};
    Py_ssize_t count = PySequence_Size(pairs);
    PyObject *all = count < 0 ? NULL : PyTuple_New(2 * count);
    for (Py_ssize_t at = 0; all && at < 2 * count; at++) {
        PyObject *pair = PySequence_GetItem(pairs, at / 2), *array = pair ? PySequence_GetItem(pair, at % 2) : NULL;
        Py_XDECREF(pair);
        if (!array || PyTuple_SetItem(all, at, array)) Py_CLEAR(all);
    }
    PyObject *capsule = all ? hold(all, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE) : NULL;
    PyObject *function = capsule ? PyCFunction_New(&definition, capsule) : NULL;
    Py_XDECREF(capsule);
    Py_XDECREF(all);
    return function;
}

PyMODINIT_FUNC PyInit__kernel(void) {
    static PyMethodDef methods[] = {
        {"fence", fence, METH_NOARGS, NULL},
        {"post", (PyCFunction)post, METH_O, NULL},
        {"is_ready", (PyCFunction)is_ready, METH_NOARGS, NULL},
        {"receive", (PyCFunction)receive, METH_NOARGS, NULL},
        {"spin", (PyCFunction)spin, METH_O, NULL},
        {NULL},
    };
    static PyType_Slot slots[] = {{Py_tp_new, new_signals}, {Py_tp_dealloc, free_signals}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec signals = {"canter.steps._kernel.Signals", sizeof(Signals), 0, Py_TPFLAGS_DEFAULT, slots};
    static PyMethodDef functions[] = {
        {"stepper", stepper, METH_VARARGS, NULL}, {"recorder", recorder, METH_O, NULL}, {NULL}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernel", NULL, -1, functions};
    PyObject *numpy = PyImport_ImportModule("numpy");
    ndarray = numpy ? PyObject_GetAttrString(numpy, "ndarray") : NULL;
    numpy_false = ndarray ? PyObject_GetAttrString(numpy, "False_") : NULL;
    PyObject *type = numpy_false ? PyType_FromSpec(&signals) : NULL, *module = type ? PyModule_Create(&definition) : NULL;
    if (module && PyModule_AddObjectRef(module, "Signals", type)) Py_CLEAR(module);
#ifdef Py_GIL_DISABLED
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED); /* Nothing here changes once it is made. */
#endif
    Py_XDECREF(type);
    Py_XDECREF(numpy);
    return module;
}
