/* See `overflow.h`.
 *
 * A folder has one file, and so one descriptor. The file is mapped in slabs, each of which holds blocks of one size.
 * The slabs of a size grow in proportion to those that it already has, so that their number, which the kernel bounds
 * by vm.max_map_count, is logarithmic in the number of blocks.
 */
#define _GNU_SOURCE
#include "overflow.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define ALIGNMENT_BYTES 16
#define SMALL_SLAB_BYTES ((size_t)256 << 10)
/* Rounding a block up, and growing a size's slabs, each waste at most one part in this many of the disk. */
#define WASTE_PARTS 8

typedef struct File {
    struct File *next;
    Slab *slabs; /* in order of offset */
    int descriptor;
    char folder[];
} File;

struct Slab {
    Slab *next;
    File *file; /* NULL once frozen by a fork */
    char *start;
    void *freed; /* a list that runs through the freed blocks */
    size_t offset, bytes, block_bytes;
    size_t untouched_from, used_count;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static File *files;

static size_t rounded_up(size_t bytes, size_t step) { return (bytes + step - 1) / step * step; }

static size_t size_class(size_t bytes) {
    size_t step = ALIGNMENT_BYTES;
    while (2 * step * WASTE_PARTS <= bytes) step *= 2;
    return rounded_up(bytes, step);
}

static File *file_in(const char *folder) {
    for (File *file = files; file; file = file->next)
        if (!strcmp(file->folder, folder)) return file;
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/gpuflow-overflow-XXXXXX", folder) >= (int)sizeof path) return NULL;
    File *file = malloc(sizeof *file + strlen(folder) + 1);
    if (!file || (file->descriptor = mkostemp(path, O_CLOEXEC)) < 0) {
        free(file);
        return NULL;
    }
    unlink(path);
    strcpy(file->folder, folder);
    file->slabs = NULL;
    file->next = files;
    return files = file;
}

static void close_if_empty(File *file) {
    if (file->slabs) return;
    File **link = &files;
    while (*link != file) link = &(*link)->next;
    *link = file->next;
    close(file->descriptor);
    free(file);
}

/* A file system that cannot do this keeps the space for the next slab, until the file is closed. */
static void give_back(const File *file, size_t offset, size_t bytes) {
    fallocate(file->descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)bytes);
}

static void *map(const File *file, void *at, size_t offset, size_t bytes, int flags) {
    return mmap(at, bytes, PROT_READ | PROT_WRITE, flags, file->descriptor, (off_t)offset);
}

static Slab *add_slab(File *file, size_t block_bytes, size_t least_bytes) {
    size_t bytes = rounded_up(least_bytes, (size_t)sysconf(_SC_PAGESIZE)), offset = 0;
    Slab **link = &file->slabs;
    for (; *link && (*link)->offset - offset < bytes; link = &(*link)->next) offset = (*link)->offset + (*link)->bytes;
    int error;
    do error = posix_fallocate(file->descriptor, (off_t)offset, (off_t)bytes);
    while (error == EINTR);
    Slab *slab = error ? NULL : malloc(sizeof *slab);
    char *start = slab ? map(file, NULL, offset, bytes, MAP_SHARED) : MAP_FAILED;
    if (start == MAP_FAILED) {
        give_back(file, offset, bytes);
        free(slab);
        return NULL;
    }
    *slab = (Slab){*link, file, start, .offset = offset, .bytes = bytes, .block_bytes = block_bytes};
    return *link = slab;
}

static void remove_slab(Slab *slab) {
    munmap(slab->start, slab->bytes);
    if (slab->file) {
        Slab **link = &slab->file->slabs;
        while (*link != slab) link = &(*link)->next;
        *link = slab->next;
        give_back(slab->file, slab->offset, slab->bytes);
    }
    free(slab);
}

static Slab *slab_with_room(File *file, size_t block_bytes) {
    size_t held_bytes = 0;
    for (Slab *slab = file->slabs; slab; slab = slab->next) {
        if (slab->block_bytes != block_bytes) continue;
        if (slab->used_count < slab->bytes / block_bytes) return slab;
        held_bytes += slab->bytes;
    }
    size_t wanted_bytes = held_bytes / WASTE_PARTS > SMALL_SLAB_BYTES ? held_bytes / WASTE_PARTS : SMALL_SLAB_BYTES;
    /* A disk that is nearly full is used to its end. */
    for (size_t count = wanted_bytes / block_bytes; count > 1; count /= 2) {
        Slab *slab = add_slab(file, block_bytes, count * block_bytes);
        if (slab) return slab;
    }
    return add_slab(file, block_bytes, block_bytes);
}

static void *take_block(Slab *slab) {
    void *block = slab->freed;
    if (block) {
        slab->freed = *(void **)block;
    } else {
        block = slab->start + slab->untouched_from;
        slab->untouched_from += slab->block_bytes;
    }
    slab->used_count++;
    return block;
}

void *overflow_allocate(const char *folder, size_t bytes, Slab **slab) {
    pthread_mutex_lock(&mutex);
    File *file = file_in(folder);
    *slab = file ? slab_with_room(file, size_class(bytes)) : NULL;
    void *block = *slab ? take_block(*slab) : NULL;
    if (file) close_if_empty(file);
    pthread_mutex_unlock(&mutex);
    return block;
}

size_t overflow_block_bytes(const Slab *slab) { return slab->block_bytes; }

void overflow_free(Slab *slab, void *block, bool expects_more) {
    pthread_mutex_lock(&mutex);
    File *file = slab->file;
    if (--slab->used_count == 0 && !(file && expects_more && slab->bytes <= SMALL_SLAB_BYTES)) {
        remove_slab(slab);
        if (file) close_if_empty(file);
    } else if (file) {
        *(void **)block = slab->freed;
        slab->freed = block;
    }
    pthread_mutex_unlock(&mutex);
}

static void remove_empty_slabs(File *file) {
    for (Slab *slab = file->slabs, *next; slab; slab = next) {
        next = slab->next;
        if (!slab->used_count) remove_slab(slab);
    }
}

void overflow_trim(void) {
    pthread_mutex_lock(&mutex);
    for (File *file = files, *next; file; file = next) {
        next = file->next;
        remove_empty_slabs(file);
        close_if_empty(file);
    }
    pthread_mutex_unlock(&mutex);
}

/* A shared mapping would let parent and child see each other's writes. So before a fork every slab is mapped again,
 * privately and in place, and its file is never written again: from then on a page is copied to RAM when either process
 * changes it, as any other page is. Later blocks go to a new file. */
static void freeze_for_fork(void) {
    pthread_mutex_lock(&mutex);
    while (files) {
        File *file = files;
        remove_empty_slabs(file);
        for (Slab *slab = file->slabs; slab; slab = slab->next) {
            /* Strict overcommit can refuse this after the old mapping has gone. */
            if (map(file, slab->start, slab->offset, slab->bytes, MAP_FIXED | MAP_PRIVATE | MAP_NORESERVE) == MAP_FAILED)
                map(file, slab->start, slab->offset, slab->bytes, MAP_FIXED | MAP_SHARED);
            slab->file = NULL;
        }
        file->slabs = NULL;
        close_if_empty(file);
    }
}

static void resume_after_fork(void) { pthread_mutex_unlock(&mutex); }

static void watch_forks(void) { pthread_atfork(freeze_for_fork, resume_after_fork, resume_after_fork); }

void overflow_start(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
}
