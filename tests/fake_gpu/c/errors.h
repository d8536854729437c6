/* The driver and the runtime give their errors the same numbers. Callers match these texts, so they are CUDA's. */
#pragma once

static inline const char *error_text(int code) {
    switch (code) {
        case 0: return "no error";
        case 1: return "invalid argument";
        case 2: return "out of memory";
        case 3: return "initialization error";
        case 46: return "CUDA-capable device(s) is/are busy or unavailable";
        case 100: return "no CUDA-capable device is detected";
        case 101: return "invalid device ordinal";
        case 201: return "invalid device context";
        case 600: return "device not ready";
        case 700: return "an illegal memory access was encountered";
        case 709: return "context is destroyed";
        case 801: return "operation not supported";
        default: return "an error of the fake GPU";
    }
}

/* Generated from CUDA's headers. NULL for an unknown code. */
const char *error_name(int code);
