/* The order of work. A test's kernel runs as late as CUDA allows, and all else as early, which is the schedule that
   brings out a missing wait. Work runs in the thread that waits for it or unblocks it. */
#include "driver.h"

/* All unfinished work, oldest first. */
static struct work *queue;
static uint64_t last_ticket;
static pthread_cond_t progress = PTHREAD_COND_INITIALIZER;
/* Calls from inside a kernel act at once, since they could otherwise wait for that kernel. */
static __thread bool is_inside_work;

/* Whether `stream` is the legacy stream and `other` a blocking stream of its context. */
static bool is_barrier_for(CUstream stream, CUstream other) {
    return stream == other->context->default_streams && !(other->flags & CU_STREAM_NON_BLOCKING);
}

static struct work *blocker_of(const struct work *work) {
    for (struct work *each = queue; each != work; each = each->next)
        if (each->stream == work->stream || each->ticket == work->after || is_barrier_for(each->stream, work->stream) ||
            is_barrier_for(work->stream, each->stream))
            return each;
    return NULL;
}

static void perform(const struct work *work) {
    if (!work->run || (work->is_lazy && is_poisoned)) return;
    bool was_inside = is_inside_work;
    is_inside_work = true;
    pthread_mutex_unlock(&driver_mutex);
    work->run(work);
    pthread_mutex_lock(&driver_mutex);
    is_inside_work = was_inside;
}

static void complete(struct work *work) {
    work->is_running = true;
    perform(work);
    struct work **link = &queue;
    while (*link != work) link = &(*link)->next;
    *link = work->next;
    free(work);
    pthread_cond_broadcast(&progress);
}

static void complete_what_is_ready(void) {
    for (struct work *each = queue; each;) {
        bool is_ready = !each->is_lazy && !each->is_running && !blocker_of(each);
        if (is_ready) complete(each);
        each = is_ready ? queue : each->next;
    }
}

uint64_t enqueue(struct work work) {
    work.ticket = ++last_ticket;
    if (is_inside_work) {
        perform(&work);
        return work.ticket;
    }
    struct work **end = &queue;
    while (*end) end = &(*end)->next;
    *(*end = malloc(sizeof work)) = work;
    if (!work.is_lazy) complete_what_is_ready();
    return work.ticket;
}

typedef bool Filter(const struct work *work, const void *wanted);

static bool has_ticket(const struct work *work, const void *ticket) {
    return work->ticket == *(const uint64_t *)ticket;
}
static bool is_in_context(const struct work *work, const void *context) { return work->stream->context == context; }
static bool holds_up_stream(const struct work *work, const void *stream) {
    return work->stream == stream || is_barrier_for((CUstream)stream, work->stream);
}

static struct work *oldest(Filter *matches, const void *wanted) {
    struct work *each = queue;
    while (each && !matches(each, wanted)) each = each->next;
    return each;
}

static void wait_for(Filter *matches, const void *wanted) {
    uint64_t newest = last_ticket;
    for (struct work *work; !is_inside_work && (work = oldest(matches, wanted)) && work->ticket <= newest;) {
        for (struct work *blocker; (blocker = blocker_of(work));) work = blocker;
        if (work->is_running) {
            pthread_cond_wait(&progress, &driver_mutex);
        } else {
            complete(work);
            complete_what_is_ready();
        }
    }
}

void wait_for_ticket(uint64_t ticket) { wait_for(has_ticket, &ticket); }
void wait_for_stream(CUstream stream) { wait_for(holds_up_stream, stream); }
void wait_for_context(CUcontext context) { wait_for(is_in_context, context); }
bool is_pending(uint64_t ticket) { return oldest(has_ticket, &ticket); }
bool is_busy(CUstream stream) { return oldest(holds_up_stream, stream); }
bool is_anything_pending(void) { return queue; }

CUresult synchronised(void) {
    TRY(check_health());
    trim_pools_to_thresholds();
    return CUDA_SUCCESS;
}
