/* The host's overflow tier: memory that is a mapped, unlinked file. Any thread may call these, without the GIL. */
#include <stdbool.h>
#include <stddef.h>

typedef struct Slab Slab;

void overflow_start(void);

/* A block of unknown contents in a file in `folder`, with the slab that it must be freed to. NULL if the disk has no
 * room for it: the space is taken now, so that a later write cannot fail. */
void *overflow_allocate(const char *folder, size_t bytes, Slab **slab);

/* What each of its blocks can hold. */
size_t overflow_block_bytes(const Slab *slab);

/* With `expects_more`, a small slab that falls empty stays mapped until `overflow_trim`. */
void overflow_free(Slab *slab, void *block, bool expects_more);

void overflow_trim(void);
