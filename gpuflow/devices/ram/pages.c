/* See `ram.h`.
 *
 * A block takes RAM only as its pages are first written, so its size does not say how much resident memory it explains.
 * The page table does, and is read for each large block until all of it is there.
 */
#include "ram.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

/* A smaller block counts as wholly resident. */
#define FOLLOWED_FROM_BYTES ((int64_t)64 << 10)
/* In /proc/self/pagemap: present, and mapped only once, which the shared page of zeros is not. */
#define OWN_PAGE ((uint64_t)1 << 63 | (uint64_t)1 << 56)
#define ENTRIES_PER_READ 4096

struct Pages {
    Pages *next, **link; /* in `filling`, while `link` is not NULL */
    uintptr_t first, end; /* the pages from the first that has not been seen resident */
    int64_t bytes, resident_bytes;
    _Atomic int64_t *touched_by_owner;
};

_Thread_local _Atomic int64_t *touched_by_thread;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static Pages *filling;
static int64_t page_bytes, followed_bytes, leaving_bytes, returned_bytes;
static _Atomic int64_t unfollowed_bytes, small_bytes;
static int statm = -1, pagemap = -1;
static uint64_t entries[ENTRIES_PER_READ];

static void stop_following(Pages *pages) {
    if (!pages->link) return;
    if ((*pages->link = pages->next)) pages->next->link = pages->link;
    pages->link = NULL;
}

static void set_resident(Pages *pages, int64_t bytes) {
    if (pages->touched_by_owner && bytes > pages->resident_bytes)
        *pages->touched_by_owner += bytes - pages->resident_bytes;
    followed_bytes += bytes - pages->resident_bytes;
    pages->resident_bytes = bytes;
}

Pages *pages_add(void *start, int64_t bytes) {
    if (bytes < RETURNED_FROM_BYTES) small_bytes += bytes;
    Pages *pages = bytes < FOLLOWED_FROM_BYTES ? NULL : malloc(sizeof *pages);
    if (!pages) {
        unfollowed_bytes += bytes;
        if (touched_by_thread) *touched_by_thread += bytes;
        return NULL;
    }
    uintptr_t first = (uintptr_t)start / page_bytes + 1, end = ((uintptr_t)start + bytes) / page_bytes;
    pthread_mutex_lock(&mutex);
    *pages = (Pages){filling, &filling, first, end, bytes, 0, touched_by_thread};
    if (filling) filling->link = &pages->next;
    filling = pages;
    pthread_mutex_unlock(&mutex);
    return pages;
}

void pages_remove(Pages *pages, int64_t bytes) {
    if (bytes < RETURNED_FROM_BYTES) small_bytes -= bytes;
    if (!pages) {
        unfollowed_bytes -= bytes;
        return;
    }
    pthread_mutex_lock(&mutex);
    stop_following(pages);
    set_resident(pages, bytes); /* it may have been filled since it was last looked at */
    followed_bytes -= bytes;
    leaving_bytes += 2 * bytes; /* a resize may copy it */
    if (bytes >= RETURNED_FROM_BYTES) returned_bytes += bytes;
    pthread_mutex_unlock(&mutex);
}

void pages_removed(Pages *pages, int64_t bytes) {
    if (!pages) return;
    pthread_mutex_lock(&mutex);
    leaving_bytes -= 2 * bytes;
    pthread_mutex_unlock(&mutex);
    free(pages);
}

/* malloc maps such a block by itself unless its heap has a gap for it, where its pages would pass for another's. */
void pages_discard(void *start, int64_t bytes) {
    if (bytes < RETURNED_FROM_BYTES) return;
    uintptr_t first = (uintptr_t)start / page_bytes + 1, end = ((uintptr_t)start + bytes) / page_bytes;
    madvise((void *)(first * page_bytes), (end - first) * page_bytes, MADV_DONTNEED);
}

/* Where the page table cannot be read, nothing is missing. */
static void look_at(Pages *pages) {
    int64_t missing_count = 0;
    for (uintptr_t page = pages->first; page < pages->end;) {
        size_t wanted = pages->end - page < ENTRIES_PER_READ ? pages->end - page : ENTRIES_PER_READ;
        ssize_t got = pread(pagemap, entries, wanted * sizeof *entries, (off_t)(page * sizeof *entries));
        if (got < (ssize_t)sizeof *entries) break;
        for (size_t i = 0; i < (size_t)got / sizeof *entries; i++, page++) {
            missing_count += (entries[i] & OWN_PAGE) != OWN_PAGE;
            if (!missing_count) pages->first = page + 1;
        }
    }
    set_resident(pages, pages->bytes - missing_count * page_bytes);
    if (!missing_count) stop_following(pages);
}

/* Negative if it cannot be read. */
int64_t pages_untouched_bytes(void) {
    int64_t bytes = 0;
    pthread_mutex_lock(&mutex);
    for (Pages *pages = filling; pages; pages = pages->next) bytes += pages->bytes - pages->resident_bytes;
    pthread_mutex_unlock(&mutex);
    return bytes;
}

static int64_t read_anonymous_bytes(int64_t *total_bytes) {
    char text[128];
    long long resident, shared;
    ssize_t length = pread(statm, text, sizeof text - 1, 0);
    if (length <= 0) return -1;
    text[length] = 0;
    if (sscanf(text, "%*s %lld %lld", &resident, &shared) != 2) return -1;
    *total_bytes = resident * page_bytes;
    return (resident - shared) * page_bytes;
}

bool pages_read(int64_t expected_bytes, Residency *residency) {
    pthread_mutex_lock(&mutex);
    if (statm < 0) {
        statm = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
        if (statm >= 0) pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    }
    int64_t before = read_anonymous_bytes(&residency->total_bytes), after = before;
    if (filling && llabs(before - followed_bytes - unfollowed_bytes - expected_bytes) >= GRAIN_BYTES) {
        for (Pages *pages = filling, *next; pages; pages = next) {
            next = pages->next;
            look_at(pages);
        }
        after = read_anonymous_bytes(&residency->total_bytes);
    }
    int64_t explained = followed_bytes + unfollowed_bytes;
    residency->least_bytes = (before < after ? before : after) - explained - leaving_bytes;
    residency->most_bytes = (before < after ? after : before) - explained;
    residency->anonymous_bytes = after;
    residency->small_bytes = small_bytes;
    residency->returned_bytes = returned_bytes;
    pthread_mutex_unlock(&mutex);
    return before >= 0 && after >= 0;
}

static void before_fork(void) { pthread_mutex_lock(&mutex); }

static void in_parent(void) { pthread_mutex_unlock(&mutex); }

/* The descriptors are of the parent's memory. */
static void in_child(void) {
    if (statm >= 0) close(statm);
    if (pagemap >= 0) close(pagemap);
    statm = pagemap = -1;
    leaving_bytes = 0;
    pthread_mutex_unlock(&mutex);
}

static void set_up(void) {
    page_bytes = sysconf(_SC_PAGESIZE);
    pthread_atfork(before_fork, in_parent, in_child);
}

void pages_start(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up);
}
