/* The table behind `cuGetProcAddress`, generated from CUDA's headers. A name's newest version comes first. */
#pragma once

struct entry_point {
    const char *name;
    int since_version, is_per_thread;
    void *function;
};

/* Ends with a null name. */
extern const struct entry_point entry_points[];
