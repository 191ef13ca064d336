/* One step of acting with small dense networks, as one call. kernel.py says when it serves, and lays out its weights.
 *
 * On a few rows NumPy spends more on entering each of its dozen calls than on their arithmetic.
 */
#include <Python.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { ROWS = 4, LANES = 8, COLUMNS = 2 * LANES }; /* A tile of sums, which just fills the multipliers' pipelines. */
enum { WEIGHTS, WIDTHS, PLAYERS, OBS, OUTS, NOISE, CHOICES, BUFFERS };

#if defined(_MSC_VER) && !defined(__clang__)
#define PLAIN_C /* It has no vector types. */
#define INLINE static __forceinline
#else
#define INLINE static inline __attribute__((always_inline))
typedef float Lanes __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#endif

typedef struct {
    Py_buffer buffers[BUFFERS];
    Py_ssize_t networks, size, layers, widest, steps, rows, inputs, outputs;
    int relu;
    float limit;
    float *scratch; /* [2, ROWS, widest] */
} Plan;

/* expm1(2x) / (expm1(2x) + 2), with 2x = n ln 2 + r and Taylor's series in r. Unlike libm's, it vectorises. */
INLINE float tanh_of(float x) {
    x = x > 10 ? 10 : x;
    x = x < -10 ? -10 : x;
    const float rounder = 12582912.0f + 127; /* Adding this leaves n, with an exponent's bias, in the lowest bits. */
    union { float value; uint32_t bits; } power = {x * 2.88539008f + rounder};
    float n = power.value - rounder, r = 2 * x - n * 0.693359375f + n * 2.12194440e-4f;
    float series = r + r * r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r / 5040)))));
    power.bits <<= 23;
    float grown = power.value * series + (power.value - 1);
    return grown / (grown + 2);
}

/* y [ROWS, outputs] = x [ROWS, inputs] @ w + b, where `layer` is b and then w. */
INLINE void dense(const float *x, const float *layer, float *y, Py_ssize_t inputs, Py_ssize_t outputs) {
    for (Py_ssize_t column = 0; column < outputs; column += COLUMNS) {
#ifdef PLAIN_C
        for (int row = 0; row < ROWS; row++) {
            float sums[COLUMNS];
            memcpy(sums, layer + column, sizeof sums);
            for (Py_ssize_t input = 0; input < inputs; input++) {
                const float *w = layer + (1 + input) * outputs + column, value = x[row * inputs + input];
                for (int lane = 0; lane < COLUMNS; lane++) sums[lane] += value * w[lane];
            }
            memcpy(y + row * outputs + column, sums, sizeof sums);
        }
#else
        const Lanes *w = (const Lanes *)(layer + column);
        Lanes sums[ROWS][2];
        for (int row = 0; row < ROWS; row++) sums[row][0] = w[0], sums[row][1] = w[1];
        for (Py_ssize_t input = 0; input < inputs; input++) {
            w += outputs / LANES;
            for (int row = 0; row < ROWS; row++) {
                sums[row][0] += x[row * inputs + input] * w[0];
                sums[row][1] += x[row * inputs + input] * w[1];
            }
        }
        for (int row = 0; row < ROWS; row++) {
            Lanes *into = (Lanes *)(y + row * outputs + column);
            into[0] = sums[row][0], into[1] = sums[row][1];
        }
#endif
    }
}

/* Up to ROWS observations, from row `first`, standardised, and compressed as `compressed` in readers.py does. */
INLINE void read_rows(const Plan *plan, const float *origin, Py_ssize_t first, Py_ssize_t count, float *x) {
    const Py_buffer *obs = &plan->buffers[OBS];
    const float *mean = origin + plan->inputs, *scale = mean + plan->inputs, *tail = scale + plan->inputs, limit = plan->limit;
    memset(x, 0, ROWS * plan->inputs * sizeof *x);
    for (Py_ssize_t at = first * plan->inputs; count--;)
        for (Py_ssize_t input = 0; input < plan->inputs; input++, at++) {
            float raw = obs->itemsize == 4 ? ((float *)obs->buf)[at] : (float)(((double *)obs->buf)[at] - origin[input]);
            float value = (raw - mean[input]) * scale[input];
            float size = value < 0 ? -value : value;
            *x++ = size > limit ? (value < 0 ? -limit : limit) * (1 + tail[input] * (1 - 2 / (1 + size / limit))) : value;
        }
}

/* Stores one row's outputs at place `at` of [T * N] and, if wanted, the choice that the Gumbel-max trick makes. */
INLINE void write_row(const Plan *plan, Py_ssize_t at, const float *out) {
    memcpy((float *)plan->buffers[OUTS].buf + at * plan->outputs, out, plan->outputs * sizeof *out);
    if (!plan->buffers[CHOICES].len) return;
    const float *noise = (float *)plan->buffers[NOISE].buf + at * plan->outputs;
    int64_t best = 0;
    for (int64_t choice = 1; choice < plan->outputs; choice++)
        best = out[choice] + noise[choice] > out[best] + noise[best] ? choice : best;
    ((int64_t *)plan->buffers[CHOICES].buf)[at] = best;
}

INLINE void run(const Plan *plan, Py_ssize_t t) {
    const int64_t *widths = plan->buffers[WIDTHS].buf;
    const int64_t *players = plan->buffers[PLAYERS].buf;
    for (Py_ssize_t first = 0, count; first < plan->rows; first += count) {
        count = 1;
        while (count < ROWS && first + count < plan->rows && players[first + count] == players[first]) count++;
        if (players[first] < 0 || players[first] >= plan->networks) continue;
        float *x = plan->scratch, *y = x + ROWS * plan->widest, *spent;
        const float *network = (float *)plan->buffers[WEIGHTS].buf + players[first] * plan->size;
        const float *layer = network + 4 * plan->inputs;
        read_rows(plan, network, first, count, x);
        for (Py_ssize_t depth = 0; depth < plan->layers; depth++) {
            Py_ssize_t inputs = widths[depth], outputs = widths[depth + 1];
            Py_ssize_t hidden = depth + 1 < plan->layers ? count * outputs : 0;
            dense(x, layer, y, inputs, outputs);
            if (plan->relu) for (Py_ssize_t at = 0; at < hidden; at++) y[at] = y[at] < 0 ? 0 : y[at];
            else for (Py_ssize_t at = 0; at < hidden; at++) y[at] = tanh_of(y[at]);
            layer += (1 + inputs) * outputs;
            spent = x, x = y, y = spent;
        }
        for (Py_ssize_t row = 0; row < count; row++)
            write_row(plan, t * plan->rows + first + row, x + row * widths[plan->layers]);
    }
}

/* The same code twice, so that one build runs on any x86-64 processor and is fast on recent ones. */
static void run_anywhere(const Plan *plan, Py_ssize_t t) { run(plan, t); }
static void (*run_here)(const Plan *, Py_ssize_t) = run_anywhere;
#ifdef __x86_64__
__attribute__((target("avx2,fma"))) static void run_on_avx2(const Plan *plan, Py_ssize_t t) { run(plan, t); }
#endif

static PyObject *step(PyObject *capsule, PyObject *number) {
    const Plan *plan = PyCapsule_GetPointer(capsule, NULL);
    Py_ssize_t t = PyLong_AsSsize_t(number);
    if (t < 0 || t >= plan->steps) return PyErr_Format(PyExc_IndexError, "the rollout has no step %R", number);
    run_here(plan, t);
    return Py_NewRef(Py_None);
}

static void release(PyObject *capsule) {
    Plan *plan = PyCapsule_GetPointer(capsule, NULL);
    for (int at = 0; at < BUFFERS; at++) PyBuffer_Release(&plan->buffers[at]);
    free(plan->scratch);
    free(plan);
}

/* Works out the sizes, and says whether the buffers have them, so that no step can run past an end. */
static int measure(Plan *plan) {
    const Py_buffer *buffers = plan->buffers;
    const int64_t *widths = buffers[WIDTHS].buf;
    plan->layers = buffers[WIDTHS].len / 8 - 1;
    if (plan->layers < 1 || buffers[OUTS].ndim != 3 || buffers[OUTS].itemsize != 4 || widths[0] < 1) return 0;
    plan->steps = buffers[OUTS].shape[0], plan->rows = buffers[OUTS].shape[1], plan->outputs = buffers[OUTS].shape[2];
    plan->inputs = plan->widest = widths[0];
    plan->size = 4 * plan->inputs;
    for (Py_ssize_t depth = 1; depth <= plan->layers; depth++) {
        if (widths[depth] < 1 || widths[depth] % COLUMNS) return 0;
        plan->size += (1 + widths[depth - 1]) * widths[depth];
        plan->widest = widths[depth] > plan->widest ? widths[depth] : plan->widest;
    }
    Py_ssize_t number = buffers[OBS].itemsize, choices = buffers[CHOICES].len;
    plan->networks = buffers[WEIGHTS].len / (4 * plan->size);
    return buffers[WEIGHTS].len == 4 * plan->networks * plan->size && plan->outputs <= widths[plan->layers]
        && buffers[PLAYERS].len == 8 * plan->rows
        && (number == 4 || number == 8) && buffers[OBS].len == number * plan->rows * plan->inputs
        && (!choices || (choices == 8 * plan->steps * plan->rows && buffers[NOISE].len == buffers[OUTS].len));
}

static PyObject *stepper(PyObject *module, PyObject *arguments) {
    static PyMethodDef definition = {"step", step, METH_O, NULL};
    Plan *plan = calloc(1, sizeof *plan);
    PyObject *capsule = plan ? PyCapsule_New(plan, NULL, release) : NULL, *arrays[BUFFERS], *function = NULL;
    if (!capsule) return free(plan), PyErr_NoMemory();
    int held = PyArg_ParseTuple(arguments, "OOpfOOOOO", &arrays[WEIGHTS], &arrays[WIDTHS], &plan->relu, &plan->limit,
                                &arrays[PLAYERS], &arrays[OBS], &arrays[OUTS], &arrays[NOISE], &arrays[CHOICES]);
    for (int at = 0; held && at < BUFFERS; at++)
        held = !PyObject_GetBuffer(arrays[at], &plan->buffers[at], PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE);
    if (held && !measure(plan)) PyErr_SetString(PyExc_ValueError, "the arrays do not fit the network");
    else if (held && !(plan->scratch = calloc(2 * ROWS * plan->widest, sizeof(float)))) PyErr_NoMemory();
    else if (held) function = PyCFunction_New(&definition, capsule);
    Py_DECREF(capsule);
    return function;
}

PyMODINIT_FUNC PyInit__kernel(void) {
    static PyMethodDef functions[] = {{"stepper", stepper, METH_VARARGS, NULL}, {NULL}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernel", NULL, -1, functions};
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) run_here = run_on_avx2;
#endif
    PyObject *module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED); /* Each stepper has memory of its own. */
#endif
    if (module && PyModule_AddIntMacro(module, COLUMNS)) Py_CLEAR(module);
    return module;
}
