/* Whose allocation it is, and waiting at that account's limit. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "meter.h"

#define SECOND_NS 1000000000LL
/* Most answers come within a millisecond, and a long wait should cost no processor time. */
#define SHORTEST_PAUSE_NS 50000
#define LONGEST_PAUSE_NS 5000000
/* A thread that only waits for the GIL wakes often, but uses far less than this part of a processor. */
#define WORKING_ONE_IN 50

struct account gpuflow_unattributed = {.limit_bytes = UNLIMITED_BYTES, .share_count = 1};
/* A library may hold a lock around the allocation that the worker's event loop then needs. No answer can come then, so
 * the block overflows when the loop has neither beaten nor worked for this long. It beats every second. */
EXPORTED _Atomic int64_t gpuflow_silence_ns = 5 * SECOND_NS;
/* In a worker, the account of the threads that have none of their own. NULL in any other process. */
EXPORTED struct account *_Atomic gpuflow_slot;

static __thread struct account *thread_account;

/* When the event loop of this process's worker last ran, or 0 where there is none, and the clock of its thread. */
static _Atomic int64_t heartbeat_ns;
static _Atomic clockid_t loop_clock;
/* The beat after which it was found stuck. A library may make many allocations under its lock, and only one waits. */
static _Atomic int64_t last_beat_ns;

static pthread_mutex_t join_lock = PTHREAD_MUTEX_INITIALIZER, context_lock = PTHREAD_MUTEX_INITIALIZER;
static struct payer joined;
static int joined_file = -1;

/* Returns the account that the calling thread had. */
EXPORTED struct account *gpuflow_bind_thread(struct account *account) {
    struct account *previous = thread_account;
    thread_account = account;
    return previous;
}

static int64_t read_ns(clockid_t clock) {
    struct timespec now = {0};
    clock_gettime(clock, &now);
    return now.tv_sec * SECOND_NS + now.tv_nsec;
}

static int64_t now_ns(void) { return read_ns(CLOCK_MONOTONIC); }

EXPORTED void gpuflow_beat(bool is_last) {
    clockid_t clock;
    if (pthread_getcpuclockid(pthread_self(), &clock) == 0) loop_clock = clock;
    heartbeat_ns = is_last ? 0 : now_ns();
}

static void raise_to(_Atomic int64_t *value, int64_t least) {
    int64_t seen = *value;
    while (seen < least && !atomic_compare_exchange_weak(value, &seen, least)) {}
}

/* ---- Programs, and the processes that a task starts ---- */

static void clear(struct share *share) {
    share->reserved_bytes = share->held_bytes = share->overflow_bytes = share->context_bytes = 0;
}

/* The kernel drops the lock when this process ends or executes another program, however that comes about. */
static struct share *take_share(struct account *account, int file) {
    for (int index = 1; index < MAX_SHARES; index++) {
        struct flock lock = {.l_type = F_WRLCK, .l_start = index, .l_len = 1};
        if (fcntl(file, F_SETLK, &lock) == 0) {
            clear(&account->shares[index]);
            raise_to(&account->share_count, index + 1);
            return &account->shares[index];
        }
    }
    return NULL;
}

/* A process that ended beside this one may not have been written off yet, and would count in the peak. */
static void write_off_the_dead(struct account *account, int file, struct share *own) {
    for (int index = 1; index < account->share_count; index++) {
        struct flock lock = {.l_type = F_WRLCK, .l_start = index, .l_len = 1};
        if (&account->shares[index] != own && fcntl(file, F_SETLK, &lock) == 0) {
            clear(&account->shares[index]);
            lock.l_type = F_UNLCK;
            fcntl(file, F_SETLK, &lock);
        }
    }
}

/* A call under way may still use a page that this process has left, so none is unmapped. The worker uses its few pages
 * again and again, so each is mapped only once. */
static struct account *map_page(int file) {
    static struct page {
        dev_t device;
        ino_t inode;
        struct account *account;
        struct page *next;
    } *pages;
    struct stat status;
    if (fstat(file, &status) != 0) return NULL;
    for (struct page *page = pages; page; page = page->next)
        if (page->device == status.st_dev && page->inode == status.st_ino) return page->account;
    struct page *page = malloc(sizeof *page);
    void *account = page ? mmap(NULL, sizeof(struct account), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) : MAP_FAILED;
    if (account == MAP_FAILED) {
        free(page);
        return NULL;
    }
    *page = (struct page){status.st_dev, status.st_ino, account, pages};
    pages = page;
    return account;
}

static void join(const char *path) {
    struct stat status;
    if (stat(path, &status) != 0 || !S_ISREG(status.st_mode) || status.st_size != sizeof(struct account)) return;
    int file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0) return;
    struct account *account = map_page(file);
    struct share *share = NULL;
    if (account && account->format == ACCOUNT_FORMAT && !account->is_closed) share = take_share(account, file);
    if (share) {
        write_off_the_dead(account, file, share);
        joined = (struct payer){account, share};
        joined_file = file;
        return;
    }
    close(file);
}

static struct payer joined_payer(void) {
    pthread_mutex_lock(&join_lock);
    if (joined.account && joined.account->is_closed) {
        /* A process of a pool serves one task after another. */
        gpuflow_disown(joined.account);
        close(joined_file);
        joined = (struct payer){0};
    }
    const char *path = joined.account ? NULL : getenv("GPUFLOW_ACCOUNT");
    if (path) join(path);
    struct payer payer = joined;
    pthread_mutex_unlock(&join_lock);
    return payer;
}

static void start_afresh(void) {
    join_lock = context_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    joined = (struct payer){0};
    gpuflow_slot = thread_account = NULL;
    heartbeat_ns = 0;
    forget_blocks();
}

__attribute__((constructor)) static void prepare_for_forks(void) { pthread_atfork(NULL, NULL, start_afresh); }

struct payer current_payer(void) {
    struct account *account = thread_account ? thread_account : gpuflow_slot;
    if (account) return (struct payer){account, account->shares};
    struct payer payer = joined_payer();
    return payer.account ? payer : (struct payer){&gpuflow_unattributed, gpuflow_unattributed.shares};
}

/* ---- Waiting ---- */

void *release_gil(void) {
    int (*is_initialized)(void) = dlsym(RTLD_DEFAULT, "Py_IsInitialized");
    int (*holds_gil)(void) = dlsym(RTLD_DEFAULT, "PyGILState_Check");
    void *(*save_thread)(void) = dlsym(RTLD_DEFAULT, "PyEval_SaveThread");
    return gpuflow_slot && is_initialized && is_initialized() && holds_gil() ? save_thread() : NULL;
}

void restore_gil(void *thread_state) {
    if (thread_state) ((void (*)(void *))dlsym(RTLD_DEFAULT, "PyEval_RestoreThread"))(thread_state);
}

/* False once the worker is gone. */
static bool ring(const struct account *account) {
    struct stat status;
    if (stat(account->bell, &status) != 0 || !S_ISFIFO(status.st_mode)) return false;
    int pipe = open(account->bell, O_RDWR | O_NONBLOCK | O_CLOEXEC); /* as a reader too, it cannot get SIGPIPE */
    if (pipe < 0) return false;
    (void)!write(pipe, "", 1);
    close(pipe);
    return true;
}

/* When a waiting thread last knew the worker's loop to be alive, and how long the loop had worked by then. */
struct sign_of_life {
    int64_t at_ns, worked_ns;
};

/* A loop that spills a large result misses its beats, but works. */
static bool is_worker_stuck(struct sign_of_life *last) {
    int64_t beat_ns = heartbeat_ns;
    if (!beat_ns) return false;
    if (beat_ns == last_beat_ns) return true;
    struct sign_of_life now = {now_ns(), read_ns(loop_clock)};
    bool has_worked = (now.worked_ns - last->worked_ns) * WORKING_ONE_IN > now.at_ns - last->at_ns;
    if (has_worked || beat_ns > last->at_ns) *last = now;
    if (now.at_ns - last->at_ns > gpuflow_silence_ns) last_beat_ns = beat_ns;
    return beat_ns == last_beat_ns;
}

enum wait_end { ANSWERED, WORKER_IS_STUCK, WORKER_IS_GONE };

/* The thread does nothing until the answer, so that the worker judges a request that still stands. */
static enum wait_end ask(struct account *account, int64_t size_bytes) {
    int64_t answers = account->answers, rung_at_ns = 0;
    struct sign_of_life sign = {0};
    long pause_ns = SHORTEST_PAUSE_NS;
    enum wait_end end = ANSWERED;
    void *thread_state = release_gil();
    while (end == ANSWERED && account->answers == answers && !account->is_closed) {
        /* Those who wait share one request, which another takes back as it leaves. */
        if (account->request_bytes < size_bytes || now_ns() - rung_at_ns > gpuflow_silence_ns / 5) {
            raise_to(&account->request_bytes, size_bytes);
            if (account->answers != answers) break;
            rung_at_ns = now_ns();
            end = !ring(account) ? WORKER_IS_GONE : is_worker_stuck(&sign) ? WORKER_IS_STUCK : ANSWERED;
        }
        nanosleep(&(struct timespec){.tv_nsec = pause_ns}, NULL);
        if (pause_ns < LONGEST_PAUSE_NS) pause_ns += pause_ns / 4;
    }
    atomic_compare_exchange_strong(&account->request_bytes, &size_bytes, 0);
    restore_gil(thread_state);
    return end;
}

#define SUM(account, field) \
    ({ \
        int64_t sum = 0; \
        for (int index = 0; index < (account)->share_count; index++) sum += (account)->shares[index].field; \
        sum; \
    })

static int64_t room_bytes(const struct account *account) {
    return account->limit_bytes - account->other_bytes - SUM(account, reserved_bytes) - SUM(account, context_bytes);
}

static bool try_to_add(struct account *account, _Atomic int64_t *count_bytes, int64_t size_bytes) {
    if (room_bytes(account) < size_bytes) return false;
    /* Of two that pass the first test at once, at least one fails the second. */
    *count_bytes += size_bytes;
    if (room_bytes(account) >= 0) return true;
    *count_bytes -= size_bytes;
    return false;
}

/* Adds to one of a share's counts once there is room, unless the answer is another tier. */
static enum tier wait_to_add(struct account *account, _Atomic int64_t *count_bytes, int64_t size_bytes) {
    while (!try_to_add(account, count_bytes, size_bytes)) {
        gpuflow_trim_pools();
        enum wait_end end = ask(account, size_bytes);
        if (end == WORKER_IS_STUCK) return PINNED_RAM;
        if (end == WORKER_IS_GONE || (account->refused_bytes && size_bytes >= account->refused_bytes)) {
            account->was_refused = true;
            return NOWHERE;
        }
        if (atomic_compare_exchange_strong(&account->may_overflow_bytes, &(int64_t){size_bytes}, 0)) return PINNED_RAM;
    }
    return DEVICE;
}

bool reserve_context(struct payer payer) {
    struct account *account = payer.account;
    int64_t size_bytes = account->context_bytes;
    if (!size_bytes || payer.share == account->shares) return true;
    pthread_mutex_lock(&context_lock);
    _Atomic int64_t *paid_bytes = &payer.share->context_bytes;
    enum tier tier = *paid_bytes ? DEVICE : wait_to_add(account, paid_bytes, size_bytes);
    if (tier == PINNED_RAM) *paid_bytes = size_bytes; /* a context has no other tier, so it passes the limit */
    raise_to(&account->most_context_bytes, SUM(account, context_bytes));
    pthread_mutex_unlock(&context_lock);
    return tier != NOWHERE;
}

enum tier reserve(struct payer payer, int64_t size_bytes) {
    if (size_bytes < 0 || size_bytes > UNLIMITED_BYTES / 2) return NOWHERE; /* no device is that large */
    if (payer.account->always_overflows) return PINNED_RAM;
    /* Its context may have been made in a way that is not metered. */
    if (!reserve_context(payer)) return NOWHERE;
    return wait_to_add(payer.account, &payer.share->reserved_bytes, size_bytes);
}

void note_allocation(struct payer payer) {
    struct account *account = payer.account;
    int64_t device_bytes = account->other_bytes + SUM(account, reserved_bytes);
    int64_t overflow_bytes = account->other_overflow_bytes + SUM(account, overflow_bytes);
    raise_to(&account->most_overflow_bytes, overflow_bytes);
    raise_to(&account->peak_bytes, device_bytes + overflow_bytes);
    raise_to(&account->device_peak_bytes, device_bytes);
    account->allocated_at_ns = now_ns();
    if (account != thread_account) account->has_helpers = true;
}

void ask_for_caches(struct payer payer) {
    gpuflow_trim_pools();
    /* The worker empties them before it looks at any request. */
    if (payer.account->bell[0]) ask(payer.account, 1);
}

/* For blocks that the worker's Python code takes on behalf of a thread that has no account. */
EXPORTED enum tier gpuflow_charge(uint64_t key, int64_t size_bytes) {
    struct payer payer = current_payer();
    enum tier tier = reserve(payer, size_bytes);
    if (tier != NOWHERE) record_block((struct block){SUBALLOCATED, key, size_bytes, payer, tier, .references = 1});
    return tier;
}

EXPORTED void gpuflow_credit(uint64_t key) { end_free(begin_free(SUBALLOCATED, key), true); }
