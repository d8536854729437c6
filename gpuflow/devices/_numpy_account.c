/* One task's account of NumPy memory, installed as NumPy's data handler. `_numpy_account.pyi` gives the interface.
 *
 * This is C because NumPy calls a handler without the GIL and while exceptions propagate. Python is entered only when
 * an allocation would pass the limit, and never on a free. `account.py` is the same book-keeping for CuPy.
 */
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "overflow.h"
#include "ram/ram.h"

#define MAX_STEPS 63 /* with the open step, records.MAX_USAGE_POINTS */
#define MAX_BLOCK_BYTES ((size_t)1 << 60)
#define PAGE_BYTES 4096
/* Up to so many freed blocks of these sizes are kept for the task's next temporaries. malloc gives such blocks straight
 * back to the kernel on a worker, and faulting their pages in again takes ten times as long as adding two arrays. */
#define MAX_SPARES 4
#define LEAST_SPARE_BYTES (128 << 10)
#define MOST_SPARE_BYTES (32 << 20)
#define HUGE_PAGES_FROM_BYTES (4 << 20)

enum { RETRY, OVERDRAW, REFUSE, OVERFLOW }; /* contract.LimitAction */

/* Comes before each block's data, and keeps malloc's alignment. */
typedef struct {
    _Alignas(16) int64_t size;
    Slab *slab; /* NULL on the heap */
    Pages *pages;
} Header;

typedef struct {
    double start_s, length_s;
    double waste; /* byte-seconds by which the step overstates what was held */
    int64_t bytes;
} Step;

typedef struct {
    Step steps[MAX_STEPS];
    int count;
    double tolerance; /* the most waste that one step may have */
    double open_since_s;
    int64_t open_bytes;
} Curve;

typedef struct {
    PyObject_HEAD
    PyDataMem_Handler handler;
    Py_buffer resident; /* one int64 that all the accounts of a back end share */
    PyObject *at_limit, *previous_handler;
    char *overflow_folder;
    unsigned long thread;
    unsigned forks;
    pthread_mutex_t mutex; /* guards the rest; never held while waiting for the GIL */
    int64_t live, peak, limit, overdrawn, overflow, most_overflow, recent_peak;
    /* They never take a task past its limit or its peak so far, but for the scalars between two temporaries. */
    Header *spares[MAX_SPARES];
    int64_t spare_bytes;
    bool is_running, is_asking, is_closed;
    double origin_s, asked_at_s;
    Curve curve;
} Account;

static unsigned forks;
static bool wants_huge_pages;

static void count_fork(void) { forks++; }

/* A forked child has nobody to ask, and may have inherited the mutex locked. */
static bool is_inherited(const Account *self) { return self->forks != forks; }

static void lock(Account *self) {
    if (!is_inherited(self)) pthread_mutex_lock(&self->mutex);
}

static void unlock(Account *self) {
    if (!is_inherited(self)) pthread_mutex_unlock(&self->mutex);
}

static double now_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* ---- Usage over time ---- */

static Step joined(Step first, Step second) {
    Step low = first.bytes < second.bytes ? first : second;
    int64_t bytes = first.bytes < second.bytes ? second.bytes : first.bytes;
    double waste = first.waste + second.waste + (double)(bytes - low.bytes) * low.length_s;
    return (Step){first.start_s, first.length_s + second.length_s, waste, bytes};
}

static void append_step(Curve *curve, Step step) {
    if (curve->count) {
        Step both = joined(curve->steps[curve->count - 1], step);
        if (both.waste <= curve->tolerance) {
            curve->steps[curve->count - 1] = both;
            return;
        }
    }
    curve->steps[curve->count++] = step;
}

static void move_curve(Curve *curve, double at_s, int64_t bytes) {
    while (curve->count == MAX_STEPS) {
        curve->tolerance = 2 * curve->tolerance + 1e-3;
        curve->count = 0;
        for (int i = 0; i < MAX_STEPS; i++) append_step(curve, curve->steps[i]);
    }
    append_step(curve, (Step){curve->open_since_s, at_s - curve->open_since_s, 0, curve->open_bytes});
    curve->open_since_s = at_s;
    curve->open_bytes = bytes;
}

/* ---- Counting ---- */

static void add_live(Account *self, int64_t bytes) {
    self->live += bytes;
    if (self->is_closed) atomic_fetch_add((_Atomic int64_t *)self->resident.buf, bytes);
}

/* Change what is held in each tier, and note it. A reservation counts towards the peak only here, once it is real. */
static void settle(Account *self, int64_t live_change, int64_t overflow_change) {
    lock(self);
    add_live(self, live_change);
    self->overflow += overflow_change;
    int64_t held = self->live + self->overflow;
    if (self->is_running) {
        if (held > self->peak) self->peak = held;
        if (held + self->spare_bytes > self->recent_peak) self->recent_peak = held + self->spare_bytes;
        if (self->overflow > self->most_overflow) self->most_overflow = self->overflow;
        if (self->live - self->limit > self->overdrawn) self->overdrawn = self->live - self->limit;
        if (held != self->curve.open_bytes)
            move_curve(&self->curve, (self->is_asking ? self->asked_at_s : now_s()) - self->origin_s, held);
    }
    unlock(self);
}

/* No exception can pass through NumPy's allocator, so one that means "stop" is raised again asynchronously. */
static void redirect_error(Account *self) {
    if (PyErr_ExceptionMatches(PyExc_Exception)) {
        PyErr_WriteUnraisable(self->at_limit);
        return;
    }
    PyObject *type = Py_NewRef(PyErr_Occurred());
    PyErr_Clear();
    PyThreadState_SetAsyncExc(self->thread, type);
    Py_DECREF(type);
}

static long ask(Account *self, int64_t bytes, bool can_refuse) {
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    long action = can_refuse ? REFUSE : OVERDRAW;
    PyObject *answer = PyObject_CallFunction(self->at_limit, "LO", (long long)bytes, can_refuse ? Py_True : Py_False);
    if (answer) {
        action = PyLong_AsLong(answer);
        Py_DECREF(answer);
    } else {
        redirect_error(self);
    }
    PyErr_Restore(type, value, traceback);
    PyGILState_Release(gil);
    return action;
}

/* The handler travels with copies of the task's context, even to the event loop, so other threads must not block. */
static bool may_block(const Account *self) {
    return self->is_running && !self->is_asking && !is_inherited(self) && PyThread_get_thread_ident() == self->thread;
}

/* Returns a LimitAction. The bytes are live after RETRY and OVERDRAW. */
static long reserve(Account *self, int64_t bytes, bool can_refuse) {
    long action = RETRY;
    lock(self);
    while (action == RETRY && self->live + bytes > self->limit && may_block(self)) {
        self->is_asking = true;
        self->asked_at_s = now_s();
        unlock(self);
        action = ask(self, bytes, can_refuse);
        lock(self);
        self->is_asking = false;
        self->origin_s += now_s() - self->asked_at_s;
    }
    if (action == RETRY || action == OVERDRAW) add_live(self, bytes);
    unlock(self);
    return action;
}

/* ---- NumPy's allocator interface ---- */

static Header *header_of(void *data) { return (Header *)data - 1; }

static Header *on_heap(Header *block, size_t size) {
    if (!block) return NULL;
#ifdef MADV_HUGEPAGE
    /* As NumPy's own allocator does; large arrays are several times slower without it. */
    if (size >= HUGE_PAGES_FROM_BYTES && wants_huge_pages) {
        size_t offset = PAGE_BYTES - (uintptr_t)block % PAGE_BYTES;
        madvise((char *)block + offset, size - offset, MADV_HUGEPAGE);
    }
#endif
    *block = (Header){(int64_t)size, NULL, pages_add(block + 1, (int64_t)size)};
    return block;
}

static Header *in_file(const Account *self, size_t size) {
    Slab *slab;
    Header *block = overflow_allocate(self->overflow_folder, size + sizeof(Header), &slab);
    if (block) *block = (Header){(int64_t)size, slab, NULL};
    return block;
}

static void free_from_heap(Header *block) {
    if (!block) return;
    Header header = *block;
    pages_remove(header.pages, header.size);
    pages_discard(block + 1, header.size);
    free(block);
    pages_removed(header.pages, header.size);
}

static bool is_spare_size(int64_t size) { return LEAST_SPARE_BYTES <= size && size <= MOST_SPARE_BYTES; }

/* A block that is freed stops being live and becomes a spare in one step. The oldest spare makes way for it. */
static bool keep_as_spare(Account *self, Header *block) {
    if (block->slab || !is_spare_size(block->size) || is_inherited(self)) return false;
    lock(self);
    bool is_kept = self->is_running && self->live + self->spare_bytes <= self->limit;
    Header *oldest = is_kept ? self->spares[MAX_SPARES - 1] : NULL;
    if (is_kept) {
        memmove(self->spares + 1, self->spares, (MAX_SPARES - 1) * sizeof *self->spares);
        self->spares[0] = block;
        self->spare_bytes += block->size - (oldest ? oldest->size : 0);
        add_live(self, -block->size);
    }
    unlock(self);
    free_from_heap(oldest);
    return is_kept;
}

/* Returns a spare of that size, if there is one. The others are freed unless they fit beside what is live. */
static Header *take_spare(Account *self, int64_t size) {
    Header *found = NULL, *dropped[MAX_SPARES] = {NULL};
    if (is_inherited(self)) return NULL;
    lock(self);
    for (int i = 0; self->spare_bytes && !found && i < MAX_SPARES; i++) {
        if (!self->spares[i] || self->spares[i]->size != size) continue;
        found = self->spares[i];
        self->spare_bytes -= size;
        memmove(self->spares + i, self->spares + i + 1, (size_t)(MAX_SPARES - 1 - i) * sizeof *self->spares);
        self->spares[MAX_SPARES - 1] = NULL;
    }
    int64_t room = !self->is_running ? 0 : self->peak < self->limit ? self->peak : self->limit;
    if (self->spare_bytes && self->live + self->spare_bytes >= room + LEAST_SPARE_BYTES) {
        memcpy(dropped, self->spares, sizeof dropped);
        memset(self->spares, 0, sizeof dropped);
        self->spare_bytes = 0;
    }
    unlock(self);
    for (int i = 0; i < MAX_SPARES; i++) free_from_heap(dropped[i]);
    return found;
}

static void fit_spares(Account *self) { take_spare(self, 0); }

static void release(Account *self, Header *block) {
    if (!block->slab) {
        free_from_heap(block);
        return;
    }
    lock(self);
    bool is_running = self->is_running;
    unlock(self);
    overflow_free(block->slab, block, is_running);
}

static int64_t live_in(const Header *block) { return block && !block->slab ? block->size : 0; }

static int64_t overflow_in(const Header *block) { return block && block->slab ? block->size : 0; }

static void *allocate(Account *self, size_t size, bool is_zeroed) {
    long action = size > MAX_BLOCK_BYTES ? REFUSE : reserve(self, (int64_t)size, true);
    if (action == REFUSE) return NULL;
    Header *block;
    if (action == OVERFLOW) {
        block = in_file(self, size);
        if (block && is_zeroed) memset(block + 1, 0, size);
        settle(self, 0, overflow_in(block));
    } else {
        block = take_spare(self, is_zeroed ? 0 : (int64_t)size);
        if (!block) block = on_heap(is_zeroed ? calloc(1, size + sizeof(Header)) : malloc(size + sizeof(Header)), size);
        settle(self, live_in(block) - (int64_t)size, 0);
    }
    return block ? block + 1 : NULL;
}

static void *handle_malloc(void *account, size_t size) { return allocate(account, size, false); }

static void *handle_calloc(void *account, size_t count, size_t item_size) {
    if (item_size && count > MAX_BLOCK_BYTES / item_size) return NULL;
    return allocate(account, count * item_size, true);
}

static Header *moved(Account *self, Header *from, Header *to) {
    if (!from || !to) return to;
    memcpy(to + 1, from + 1, (size_t)(from->size < to->size ? from->size : to->size));
    release(self, from);
    return to;
}

static Header *resized_in_file(Account *self, Header *old, size_t size) {
    if (old && old->slab) {
        size_t room = overflow_block_bytes(old->slab), needed = size + sizeof(Header);
        if (room / 2 < needed && needed <= room) {
            old->size = (int64_t)size;
            return old;
        }
    }
    return moved(self, old, in_file(self, size));
}

static Header *resized_on_heap(Account *self, Header *old, size_t size) {
    if (!old || old->slab) return moved(self, old, on_heap(malloc(size + sizeof(Header)), size));
    Header header = *old;
    pages_remove(header.pages, header.size);
    Header *block = realloc(old, size + sizeof(Header));
    on_heap(block ? block : old, block ? size : (size_t)header.size);
    pages_removed(header.pages, header.size);
    return block;
}

/* Never refused, not even by a full disk: some callers, pandas among them, ignore the failure and crash. */
static void *handle_realloc(void *account, void *data, size_t size) {
    if (size > MAX_BLOCK_BYTES) return NULL;
    Header *old = data ? header_of(data) : NULL;
    int64_t was_live = live_in(old), was_overflow = overflow_in(old), growth = (int64_t)size - was_live;
    long action = RETRY;
    int64_t reserved = 0;
    if (was_overflow >= (int64_t)size) {
        action = was_overflow ? OVERFLOW : RETRY; /* a block that shrinks has nothing to ask for */
    } else if (growth > 0) {
        action = reserve(account, growth, false);
        if (action == RETRY || action == OVERDRAW) reserved = growth;
        fit_spares(account);
    }
    Header *block = action == OVERFLOW ? resized_in_file(account, old, size) : NULL;
    if (!block) block = resized_on_heap(account, old, size);
    if (!block) {
        settle(account, -reserved, 0);
        return NULL;
    }
    settle(account, live_in(block) - was_live - reserved, overflow_in(block) - was_overflow);
    return block + 1;
}

static void handle_free(void *account, void *data, size_t Py_UNUSED(size)) {
    if (!data) return;
    Header header = *header_of(data);
    if (keep_as_spare(account, header_of(data))) {
        settle(account, 0, 0);
        return;
    }
    release(account, header_of(data));
    settle(account, -live_in(&header), -overflow_in(&header));
}

/* ---- The Python type ---- */

static PyObject *account_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    long long limit;
    const char *name, *folder;
    Account *self = (Account *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    pthread_mutex_init(&self->mutex, NULL);
    if (!PyArg_ParseTuple(args, "Lsw*y", &limit, &name, &self->resident, &folder)) goto failed;
    if (!(self->overflow_folder = strdup(folder))) {
        PyErr_NoMemory();
        goto failed;
    }
    if (self->resident.len != sizeof(int64_t)) {
        PyErr_SetString(PyExc_ValueError, "resident must hold one 64-bit integer");
        goto failed;
    }
    strncpy(self->handler.name, name, sizeof self->handler.name - 1);
    self->handler.version = 1;
    self->handler.allocator = (PyDataMemAllocator){self, handle_malloc, handle_calloc, handle_realloc, handle_free};
    self->limit = limit;
    self->forks = forks;
    return (PyObject *)self;
failed:
    Py_DECREF(self);
    return NULL;
}

static void account_dealloc(Account *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    Py_XDECREF(self->at_limit);
    Py_XDECREF(self->previous_handler);
    PyBuffer_Release(&self->resident);
    free(self->overflow_folder);
    if (!is_inherited(self)) pthread_mutex_destroy(&self->mutex);
    PyObject_Free(self);
    Py_DECREF(type);
}

static void release_account(PyObject *capsule) { Py_DECREF((PyObject *)PyCapsule_GetContext(capsule)); }

static PyObject *account_enter(Account *self, PyObject *at_limit) {
    if (self->thread) return PyErr_Format(PyExc_RuntimeError, "a meter runs one task");
    /* Every array keeps the capsule alive, and the capsule keeps the account alive. */
    PyObject *capsule = PyCapsule_New(&self->handler, "mem_handler", release_account);
    if (!capsule) return NULL;
    PyCapsule_SetContext(capsule, Py_NewRef((PyObject *)self));
    self->previous_handler = PyDataMem_SetHandler(capsule);
    Py_DECREF(capsule);
    if (!self->previous_handler) return NULL;
    self->at_limit = Py_NewRef(at_limit);
    lock(self);
    self->thread = PyThread_get_thread_ident();
    self->origin_s = now_s();
    self->is_running = true;
    unlock(self);
    Py_RETURN_NONE;
}

static PyObject *account_leave(Account *self, PyObject *Py_UNUSED(nothing)) {
    lock(self);
    self->is_running = false;
    bool has_overflowed = self->most_overflow > 0;
    unlock(self);
    if (has_overflowed) overflow_trim();
    fit_spares(self);
    PyObject *capsule = PyDataMem_SetHandler(self->previous_handler);
    Py_CLEAR(self->previous_handler);
    Py_CLEAR(self->at_limit);
    if (!capsule) return NULL;
    Py_DECREF(capsule);
    Py_RETURN_NONE;
}

static PyObject *account_set_limit(Account *self, PyObject *argument) {
    int64_t limit = PyLong_AsLongLong(argument);
    if (limit == -1 && PyErr_Occurred()) return NULL;
    lock(self);
    if (limit < self->live) limit = self->live;
    self->limit = limit;
    unlock(self);
    fit_spares(self);
    return PyLong_FromLongLong(limit);
}

static PyObject *account_close(Account *self, PyObject *Py_UNUSED(nothing)) {
    lock(self);
    if (!self->is_closed) atomic_fetch_add((_Atomic int64_t *)self->resident.buf, self->live);
    self->is_closed = true;
    Curve curve = self->curve;
    unlock(self);
    PyObject *usage = PyList_New(curve.count + 1);
    for (int i = 0; usage && i <= curve.count; i++) {
        Step step = i < curve.count ? curve.steps[i] : (Step){.start_s = curve.open_since_s, .bytes = curve.open_bytes};
        PyObject *point = Py_BuildValue("dL", step.start_s, (long long)step.bytes);
        if (!point || PyList_SetItem(usage, i, point)) Py_CLEAR(usage);
    }
    return usage;
}

static PyObject *account_take_recent_peak(Account *self, PyObject *Py_UNUSED(nothing)) {
    lock(self);
    int64_t bytes = self->recent_peak;
    self->recent_peak = self->curve.open_bytes + self->spare_bytes;
    unlock(self);
    return PyLong_FromLongLong(bytes);
}

static PyObject *account_get(Account *self, void *offset) {
    lock(self);
    int64_t bytes = *(int64_t *)((char *)self + (size_t)offset);
    unlock(self);
    return PyLong_FromLongLong(bytes);
}

static PyGetSetDef account_properties[] = {
    {"live_bytes", (getter)account_get, NULL, NULL, (void *)offsetof(Account, live)},
    {"overflow_bytes", (getter)account_get, NULL, NULL, (void *)offsetof(Account, overflow)},
    {"most_overflow_bytes", (getter)account_get, NULL, NULL, (void *)offsetof(Account, most_overflow)},
    {"peak_bytes", (getter)account_get, NULL, NULL, (void *)offsetof(Account, peak)},
    {"limit_bytes", (getter)account_get, NULL, NULL, (void *)offsetof(Account, limit)},
    {"overdrawn_bytes", (getter)account_get, NULL, NULL, (void *)offsetof(Account, overdrawn)},
    {NULL},
};

static PyMethodDef account_methods[] = {
    {"enter", (PyCFunction)account_enter, METH_O, NULL},
    {"leave", (PyCFunction)account_leave, METH_NOARGS, NULL},
    {"set_limit", (PyCFunction)account_set_limit, METH_O, NULL},
    {"take_recent_peak_bytes", (PyCFunction)account_take_recent_peak, METH_NOARGS, NULL},
    {"close", (PyCFunction)account_close, METH_NOARGS, NULL},
    {NULL},
};

static PyType_Slot account_slots[] = {
    {Py_tp_new, account_new},
    {Py_tp_dealloc, account_dealloc},
    {Py_tp_getset, account_properties},
    {Py_tp_methods, account_methods},
    {0, NULL},
};

static PyType_Spec account_spec = {
    "gpuflow.devices._numpy_account.NumpyAccount", sizeof(Account), 0, Py_TPFLAGS_DEFAULT, account_slots,
};

static PyModuleDef module_definition = {PyModuleDef_HEAD_INIT, .m_name = "_numpy_account", .m_size = -1};

PyMODINIT_FUNC PyInit__numpy_account(void) {
    import_array();
    const char *setting = getenv("NUMPY_MADVISE_HUGEPAGE");
    wants_huge_pages = !setting || strcmp(setting, "0");
    pthread_atfork(NULL, NULL, count_fork);
    overflow_start();
    PyObject *module = PyModule_Create(&module_definition);
    PyObject *type = PyType_FromSpec(&account_spec);
    if (module && (!type || PyModule_AddObjectRef(module, "NumpyAccount", type) || sampler_add_to(module)))
        Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
