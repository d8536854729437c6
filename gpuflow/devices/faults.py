"""Telling from an error what went wrong on a device."""

import re
from collections.abc import Iterator

_OUT_OF_MEMORY = re.compile(
    r"""
      out[ _]?of[ _]?(device[ _]|host[ _])?memory   # CUDA, CuPy, RMM, PyTorch, JAX, Numba
    | \bMemoryError\b | _ArrayMemoryError | Unable\ to\ allocate\ \d
    | bad_alloc | bad\ allocation | can(not|'t)\ allocate\ memory
    | cudaErrorMemoryAllocation | _ALLOC(ATION)?_FAILED
    | \b(cu(BLAS|FFT|SOLVER|SPARSE):?|the\ resource)\ allocation\ fail   # JAX, cublasGetStatusString
    | Maximum\ pool\ size\ exceeded | Exceeded\ memory\ limit
    | RESOURCE_EXHAUSTED.*(alloc|memory) | OOM\ when\ allocating
    """,
    re.IGNORECASE | re.VERBOSE,
)

#: NVIDIA's libraries allocate when they make a handle or a plan and when they load a kernel, and report a failure there
#: as one of these. Each has other causes too.
_MAYBE_OUT_OF_MEMORY = re.compile(
    r"""
    # The statuses by name, as CuPy, PyTorch and most C programs print them.
      \bCU(BLAS|DNN|FFT|RAND|SOLVER|SPARSE|TENSOR|DSS)_(STATUS_)?
        (NOT_INITIALIZED | INTERNAL_ERROR | (INITIALIZATION|SETUP|EXEC|EXECUTION)_FAILED | INSUFFICIENT_RESOURCES)
    # JAX's words for them.
    | \bcu(BLAS|FFT|SOLVER|SPARSE):?\ (internal\ error | execution\ failed | (has\ )?not\ (been\ )?initialized)
    # Those of cublasGetStatusString, and of cusparseGetErrorString as PyTorch quotes it.
    | the\ library\ was\ not\ initialized | an\ internal\ operation\ failed | the\ function\ failed\ to\ launch
    | (initialization\ error | internal\ error | insufficient\ resources)\ when\ calling\ `?cusparse
    # XLA, when a library does not start or makes no plan.
    | (failed\ to | could\ not)\ (create|make|initialize)\ (batched\ )?(cuBLAS|cuDNN|cuFFT|cuSOLVER)\b
    | failed\ to\ initialize\ (BLAS|BLASLT|DNN)\ support | DNN\ library\ initialization\ failed
    | (no | unable\ to\ get)\ BLAS\ support
    # PyTorch, when no convolution finds room for its workspace.
    | unable\ to\ find\ (an\ engine\ to\ execute | a\ valid\ cuDNN\ algorithm)
    # NCCL, for any failed CUDA call.
    | unhandled\ ?cuda\ ?error
    # A program that names the call and gives the status as a number.
    | \bcu(blas(Lt)?|dnn|solver(Dn|Sp)|sparse)Create(_v2)?\b.{0,40}\b(failed|error)
    """,
    re.IGNORECASE | re.VERBOSE,
)


def looks_out_of_memory(text: str) -> bool:
    """Whether an error message, or the end of a program's output, reports a failed allocation."""
    return _OUT_OF_MEMORY.search(text) is not None


def is_out_of_memory(error: BaseException) -> bool:
    # PyTorch, JAX and Numba raise other types than `MemoryError`, so their text has to tell.
    return any(isinstance(link, MemoryError) or looks_out_of_memory(_describe(link)) for link in _chain(error))


def may_look_out_of_memory(text: str) -> bool:
    """Whether the text reports a failed allocation, or a library's error that a full card often shows as."""
    return looks_out_of_memory(text) or _MAYBE_OUT_OF_MEMORY.search(text) is not None


def may_be_out_of_memory(error: BaseException) -> bool:
    """Grounds to try a task again with more room, but not to replace its error."""
    return any(isinstance(link, MemoryError) or may_look_out_of_memory(_describe(link)) for link in _chain(error))


def first_line(error: BaseException) -> str:
    return next((line.strip() for line in str(error).splitlines() if line.strip(" =")), type(error).__name__)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """The error and those that it was raised from."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _describe(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__
