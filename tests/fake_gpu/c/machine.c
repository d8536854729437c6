#include "machine.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct machine *mapped;
/* A lock is invisible through the descriptor that holds it, so holders' locks have their own. */
static int lock_file = -1, life_file = -1;

static int open_file(void) {
    const char *folder = getenv("FAKE_GPU_MACHINE");
    char path[PATH_MAX];
    if (!folder) return -1;
    snprintf(path, sizeof path, "%s/state", folder);
    return open(path, O_RDWR | O_CLOEXEC);
}

static void map_machine(void) {
    /* A mapping keeps its descriptor's locks alive, also in a forked child, so it gets one that has none. */
    int file = open_file();
    if (file < 0) return;
    mapped = mmap(NULL, sizeof *mapped, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (mapped == MAP_FAILED) abort();
    close(file);
    lock_file = open_file();
    life_file = open_file();
}

static void leave_parents_locks(void) {
    pthread_mutex_init(&mutex, NULL);
    if (!mapped) return;
    close(lock_file);
    close(life_file);
    munmap(mapped, sizeof *mapped);
    mapped = NULL;
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, leave_parents_locks); }

struct machine *lock_machine(void) {
    pthread_mutex_lock(&mutex);
    if (!mapped) map_machine();
    if (mapped) TEMP_FAILURE_RETRY(flock(lock_file, LOCK_EX));
    return mapped;
}

void unlock_machine(struct machine **machine) {
    if (*machine) flock(lock_file, LOCK_UN);
    pthread_mutex_unlock(&mutex);
}

struct gpu *find_gpu(const char *uuid) {
    for (int at = 0; at < mapped->gpu_count; at++)
        if (!strcmp(mapped->gpus[at].uuid, uuid)) return &mapped->gpus[at];
    return NULL;
}

static struct flock life_of(int holder) { return (struct flock){.l_type = F_WRLCK, .l_start = holder, .l_len = 1}; }

void forget_dead_holders(void) {
    for (int at = 0; at < mapped->holder_count; at++) {
        struct flock life = life_of(at);
        if (mapped->holders[at].pid && !fcntl(lock_file, F_OFD_GETLK, &life) && life.l_type == F_UNLCK)
            mapped->holders[at] = (struct holder){0};
    }
}

struct holder *add_holder(const char *uuid) {
    forget_dead_holders();
    for (int at = 0; at < (int)LENGTH(mapped->holders); at++) {
        struct holder *holder = &mapped->holders[at];
        struct flock life = life_of(at);
        if (holder->pid || fcntl(life_file, F_OFD_SETLK, &life)) continue;
        if (at >= mapped->holder_count) mapped->holder_count = at + 1;
        holder->pid = getpid();
        strcpy(holder->uuid, uuid);
        return holder;
    }
    fputs("fake GPU: too many processes\n", stderr);
    abort();
}

unsigned processes_on(const struct gpu *gpu, const struct holder **found) {
    unsigned count = 0;
    for (struct holder *each = mapped->foreign; each < mapped->foreign + mapped->foreign_count; each++)
        if (!strcmp(each->uuid, gpu->uuid)) found[count++] = each;
    for (struct holder *each = mapped->holders; each < mapped->holders + mapped->holder_count; each++)
        if ((each->bytes || each->contexts) && !strcmp(each->uuid, gpu->uuid)) found[count++] = each;
    return count;
}

int64_t used_bytes(const struct gpu *gpu) {
    const struct holder *processes[MAX_PROCESSES];
    int64_t bytes = 0;
    for (unsigned left = processes_on(gpu, processes); left--;) bytes += processes[left]->bytes;
    return bytes;
}
