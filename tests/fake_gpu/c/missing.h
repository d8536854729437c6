/* Every function of CUDA's exists, since libraries link to many that they never call. Those not written fail. */
#pragma once
#include <stdio.h>
#include <stdlib.h>

static inline int not_supported(const char *name) {
    if (getenv("FAKE_GPU_LOG")) fprintf(stderr, "fake GPU: %s is not supported\n", name);
    return 801;
}

#define UNLESS_WRITTEN(name) \
    __attribute__((weak, visibility("default"))) int name(void) { return not_supported(#name); }
