/* Samples the RAM that no meter explains, and notes with each change what the threads did meanwhile. `attribution.py`
 * judges that, and `_numpy_account.pyi` gives the interface.
 *
 * This is C because a task can take memory and give it back without once letting go of the GIL.
 */
#include "ram.h"

#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define MAX_THREADS 1024
/* The wait between samples is this share of the time since a task last started, within the two bounds. */
#define INTERVAL_SHARE 0.01
#define LEAST_INTERVAL_S 0.002
#define MOST_INTERVAL_S 0.02
/* Where samples are dear, as while a huge array is filled, they take at most this share of a core. */
#define MOST_LOAD 0.05
/* Sampling goes on for so long after the last task, since the next usually follows at once. */
#define LINGER_S 1.0
/* While the GIL is held no changes are taken. Past this many, the rest make one. */
#define MAX_CHANGES 4096

typedef struct {
    int id, stat; /* an id of 0 marks a free place */
    int64_t faults, counted_faults;
    double cpu_s, recent_cpu_s;
    _Atomic int64_t touched_bytes;
} Thread;

typedef struct {
    int id;
    int64_t faults, touched_bytes;
    double cpu_s;
    bool is_asleep;
} Work;

typedef struct Change {
    struct Change *next;
    double at_s;
    int64_t bytes, spike_bytes, freed_bytes, other_faults;
    int count;
    Work work[];
} Change;

/* It guards all of the below, and is never held while waiting for the GIL. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t news = PTHREAD_COND_INITIALIZER;
static Thread threads[MAX_THREADS];
static int thread_count, change_count;
static Change *changes, **last_link = &changes;
static bool has_baseline;
static int64_t unexplained_bytes, reported_bytes, high_water_bytes, counted_other_faults;
static Residency previous;
/* These are used without the mutex. */
static _Atomic bool has_changes, is_sampling;
static _Atomic int task_count;
static _Atomic double started_at_s;
static _Atomic int64_t peak_anonymous_bytes;

static double seconds_of(clockid_t clock) {
    struct timespec now;
    return clock_gettime(clock, &now) ? -1 : (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* The clock that `pthread_getcpuclockid` gives, but safe to read once the thread has ended. */
static double cpu_s_of(int id) { return seconds_of((clockid_t)(~(unsigned)id << 3 | 6)); }

static int open_of(int id, const char *name) {
    char path[64];
    snprintf(path, sizeof path, "/proc/self/task/%d/%s", id, name);
    return open(path, O_RDONLY | O_CLOEXEC);
}

static bool read_faults(Thread *thread) {
    char text[512], *rest;
    long long faults;
    ssize_t length = pread(thread->stat, text, sizeof text - 1, 0);
    if (length <= 0) return false;
    text[length] = 0;
    if (!(rest = strrchr(text, ')')) || sscanf(rest, ") %*s %*s %*s %*s %*s %*s %*s %lld", &faults) != 1) return false;
    thread->faults = faults;
    return true;
}

/* It waits for time to pass, and so not for another thread. */
static bool is_asleep(int id) {
    char text[16] = "";
    int file = open_of(id, "syscall");
    if (file < 0) return false;
    bool was_read = read(file, text, sizeof text - 1) > 0;
    close(file);
    return was_read && atoi(text) == SYS_clock_nanosleep;
}

static void forget(Thread *thread) {
    counted_other_faults += thread->faults; /* the process's count keeps those of a thread that has ended */
    close(thread->stat);
    thread->id = 0;
}

static void read_clocks(void) {
    for (Thread *thread = threads; thread < threads + thread_count; thread++) {
        if (!thread->id) continue;
        double cpu_s = cpu_s_of(thread->id);
        thread->recent_cpu_s = cpu_s - thread->cpu_s;
        thread->cpu_s = cpu_s;
        if (cpu_s < 0) forget(thread);
    }
}

/* What the threads did since this was last called. `faults` is the process's count from just before. */
static Change *take_work(int64_t faults) {
    Change *change = calloc(1, sizeof *change + (size_t)thread_count * sizeof(Work));
    if (!change) return NULL;
    int64_t other_faults = faults;
    for (Thread *thread = threads; thread < threads + thread_count; thread++) {
        if (thread->id && !read_faults(thread)) forget(thread);
        if (!thread->id) continue;
        other_faults -= thread->faults;
        int64_t touched_bytes = atomic_exchange(&thread->touched_bytes, 0);
        change->work[change->count++] =
            (Work){thread->id, thread->faults - thread->counted_faults, touched_bytes, thread->recent_cpu_s, false};
        thread->counted_faults = thread->faults;
    }
    if (other_faults > counted_other_faults) {
        change->other_faults = other_faults - counted_other_faults;
        counted_other_faults = other_faults;
    }
    if (!faults) change->other_faults = INT32_MAX; /* a sandbox that counts none: any thread may have made them */
    return change;
}

/* A new high-water mark shows what came and went between two samples. The mark is the user's, and is never reset. */
static int64_t spike_bytes_below(int64_t mark_bytes, const Residency *now) {
    int64_t seen_bytes = now->total_bytes > previous.total_bytes ? now->total_bytes : previous.total_bytes;
    int64_t bytes = mark_bytes - seen_bytes - (now->returned_bytes - previous.returned_bytes);
    return mark_bytes > high_water_bytes && bytes >= GRAIN_BYTES ? bytes : 0;
}

static bool has_touched_much(void) {
    for (Thread *thread = threads; thread < threads + thread_count; thread++)
        if (thread->id && thread->touched_bytes >= 16 * GRAIN_BYTES) return true;
    return false;
}

static bool sample(void) {
    Residency now;
    struct rusage usage;
    if (!pages_read(unexplained_bytes, &now) || getrusage(RUSAGE_SELF, &usage)) return false;
    read_clocks();
    if (now.anonymous_bytes > peak_anonymous_bytes) peak_anonymous_bytes = now.anonymous_bytes;
    if (unexplained_bytes < now.least_bytes) unexplained_bytes = now.least_bytes;
    if (unexplained_bytes > now.most_bytes) unexplained_bytes = now.most_bytes;
    int64_t mark_bytes = (int64_t)usage.ru_maxrss * 1024, spike_bytes = spike_bytes_below(mark_bytes, &now);
    int64_t bytes = unexplained_bytes - reported_bytes;
    bool is_news = has_baseline && (spike_bytes || llabs(bytes) >= GRAIN_BYTES);
    if (is_news && change_count >= MAX_CHANGES) return true;
    /* Work on NumPy's blocks is dropped as it goes, or it would cloud the next change. */
    Change *change = is_news || !has_baseline || has_touched_much() ? take_work(usage.ru_minflt) : NULL;
    if (change && is_news) {
        change->at_s = seconds_of(CLOCK_MONOTONIC);
        change->bytes = bytes;
        change->spike_bytes = spike_bytes;
        change->freed_bytes = previous.small_bytes > now.small_bytes ? previous.small_bytes - now.small_bytes : 0;
        for (int i = 0; i < change->count && change->other_faults; i++)
            change->work[i].is_asleep = is_asleep(change->work[i].id);
        *last_link = change;
        last_link = &change->next;
        change_count++;
        has_changes = true;
        pthread_cond_signal(&news);
    } else {
        free(change);
    }
    if (is_news || !has_baseline) reported_bytes = unexplained_bytes;
    has_baseline = true;
    high_water_bytes = mark_bytes;
    previous = now;
    return true;
}

static void keep_sampling(void) {
    for (double busy_at_s = seconds_of(CLOCK_MONOTONIC);;) {
        pthread_mutex_lock(&mutex);
        double now_s = seconds_of(CLOCK_MONOTONIC), cpu_s = seconds_of(CLOCK_THREAD_CPUTIME_ID);
        if (task_count || started_at_s > busy_at_s) busy_at_s = now_s;
        if (now_s - busy_at_s > LINGER_S) {
            /* A task counts itself before it looks at the flag, so one of the two sees the other. */
            is_sampling = false;
            if (!task_count || atomic_exchange(&is_sampling, true)) break;
        }
        sample();
        pthread_mutex_unlock(&mutex);
        double wait_s = INTERVAL_SHARE * (now_s - started_at_s);
        wait_s = wait_s < LEAST_INTERVAL_S ? LEAST_INTERVAL_S : wait_s > MOST_INTERVAL_S ? MOST_INTERVAL_S : wait_s;
        double rest_s = (seconds_of(CLOCK_THREAD_CPUTIME_ID) - cpu_s) / MOST_LOAD;
        usleep((useconds_t)(1e6 * (rest_s > wait_s ? rest_s : wait_s)));
    }
    pthread_cond_broadcast(&news);
    pthread_mutex_unlock(&mutex);
}

static Thread *watch(int id) {
    Thread *place = NULL;
    for (Thread *thread = threads; thread < threads + thread_count; thread++) {
        if (thread->id == id) return thread;
        if (!thread->id) place = thread;
    }
    if (!place && thread_count < MAX_THREADS) place = &threads[thread_count++];
    if (!place || (place->stat = open_of(id, "stat")) < 0) return NULL;
    place->id = id;
    place->faults = place->touched_bytes = 0;
    read_faults(place);
    counted_other_faults -= place->counted_faults = place->faults;
    place->cpu_s = cpu_s_of(id);
    return place;
}

/* ---- For Python ---- */

#define WITHOUT_GIL(statement) \
    Py_BEGIN_ALLOW_THREADS statement; \
    Py_END_ALLOW_THREADS
#define LOCKED(statement) WITHOUT_GIL(pthread_mutex_lock(&mutex); statement; pthread_mutex_unlock(&mutex))
#define FUNCTION(name) static PyObject *name(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing))

static PyObject *py_watch_thread(PyObject *Py_UNUSED(module), PyObject *argument) {
    int id = (int)PyLong_AsLong(argument);
    if (id == -1 && PyErr_Occurred()) return NULL;
    Thread *thread;
    LOCKED(thread = watch(id));
    if (thread && id == syscall(SYS_gettid)) touched_by_thread = &thread->touched_bytes;
    Py_RETURN_NONE;
}

FUNCTION(py_begin_task) {
    task_count++;
    started_at_s = seconds_of(CLOCK_MONOTONIC);
    return PyBool_FromLong(!atomic_exchange(&is_sampling, true));
}

FUNCTION(py_end_task) {
    task_count--;
    Py_RETURN_NONE;
}

FUNCTION(py_sample) {
    bool works;
    LOCKED(works = sample());
    return PyBool_FromLong(works);
}

FUNCTION(py_keep_sampling) {
    WITHOUT_GIL(keep_sampling());
    Py_RETURN_NONE;
}

static PyObject *py_await_changes(PyObject *Py_UNUSED(module), PyObject *argument) {
    double until_s = seconds_of(CLOCK_REALTIME) + PyFloat_AsDouble(argument);
    if (PyErr_Occurred()) return NULL;
    struct timespec until = {(time_t)until_s, (long)(1e9 * (until_s - (double)(time_t)until_s))};
    LOCKED(if (is_sampling && !changes) pthread_cond_timedwait(&news, &mutex, &until));
    return PyBool_FromLong(is_sampling);
}

FUNCTION(py_has_changes) { return PyBool_FromLong(has_changes); }

static PyObject *as_tuple(const Change *change) {
    PyObject *list = PyList_New(change->count);
    for (int i = 0; list && i < change->count; i++) {
        Work work = change->work[i];
        PyObject *item = Py_BuildValue(
            "iLLdN", work.id, (long long)work.faults, (long long)work.touched_bytes, work.cpu_s,
            PyBool_FromLong(work.is_asleep));
        if (!item || PyList_SetItem(list, i, item)) Py_CLEAR(list);
    }
    if (!list) return NULL;
    return Py_BuildValue(
        "dLLLLN", change->at_s, (long long)change->bytes, (long long)change->spike_bytes,
        (long long)change->freed_bytes, (long long)change->other_faults, list);
}

FUNCTION(py_take_changes) {
    Change *change;
    LOCKED(change = changes; changes = NULL; last_link = &changes; change_count = 0; has_changes = false);
    PyObject *list = PyList_New(0);
    for (Change *next; change; change = next) {
        PyObject *item = list ? as_tuple(change) : NULL;
        if (!item || PyList_Append(list, item)) Py_CLEAR(list);
        Py_XDECREF(item);
        next = change->next;
        free(change);
    }
    return list;
}

FUNCTION(py_take_peak_anonymous_bytes) { return PyLong_FromLongLong(atomic_exchange(&peak_anonymous_bytes, 0)); }

FUNCTION(py_untouched_bytes) { return PyLong_FromLongLong(pages_untouched_bytes()); }

FUNCTION(py_trim_heap) {
#ifdef __GLIBC__
    WITHOUT_GIL(malloc_trim(0));
#endif
    Py_RETURN_NONE;
}

/* Left alone, glibc raises both thresholds as blocks are freed, until each thread keeps 64 MiB that no trim can reach.
 * Dask's nanny sets the variable for the same reason. */
FUNCTION(py_bound_heap) {
#ifdef __GLIBC__
    if (!getenv("MALLOC_TRIM_THRESHOLD_") && !getenv("MALLOC_MMAP_THRESHOLD_")) {
        mallopt(M_MMAP_THRESHOLD, (int)RETURNED_FROM_BYTES);
        mallopt(M_TRIM_THRESHOLD, 2 * (int)RETURNED_FROM_BYTES);
    }
#endif
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"watch_thread", py_watch_thread, METH_O, NULL},
    {"begin_task", py_begin_task, METH_NOARGS, NULL},
    {"end_task", py_end_task, METH_NOARGS, NULL},
    {"sample", py_sample, METH_NOARGS, NULL},
    {"keep_sampling", py_keep_sampling, METH_NOARGS, NULL},
    {"await_changes", py_await_changes, METH_O, NULL},
    {"has_changes", py_has_changes, METH_NOARGS, NULL},
    {"take_changes", py_take_changes, METH_NOARGS, NULL},
    {"take_peak_anonymous_bytes", py_take_peak_anonymous_bytes, METH_NOARGS, NULL},
    {"untouched_bytes", py_untouched_bytes, METH_NOARGS, NULL},
    {"trim_heap", py_trim_heap, METH_NOARGS, NULL},
    {"bound_heap", py_bound_heap, METH_NOARGS, NULL},
    {NULL},
};

static void before_fork(void) { pthread_mutex_lock(&mutex); }

static void in_parent(void) { pthread_mutex_unlock(&mutex); }

/* A child has none of the threads, the sampler's included. */
static void in_child(void) {
    for (Thread *thread = threads; thread < threads + thread_count; thread++)
        if (thread->id) forget(thread);
    changes = NULL;
    last_link = &changes;
    counted_other_faults = thread_count = change_count = task_count = 0;
    has_baseline = has_changes = is_sampling = false;
    news = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    pthread_mutex_unlock(&mutex);
}

/* After those of `pages.c`, so that a fork takes the two mutexes in the order in which a sample does. */
static void watch_forks(void) { pthread_atfork(before_fork, in_parent, in_child); }

int sampler_add_to(PyObject *module) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pages_start();
    pthread_once(&once, watch_forks);
    return PyModule_AddFunctions(module, functions);
}
