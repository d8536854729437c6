"""Which errors a full card can be behind, in each library's own words."""

import pytest

from gpuflow.devices import looks_out_of_memory, may_be_out_of_memory, may_look_out_of_memory

CERTAIN = [
    "CUDA out of memory. Tried to allocate 2.00 GiB",
    "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "INTERNAL: operation gpusolverDnCreate(&handle) failed: cuSolver allocation failed",
    "cuBlas allocation failure",
    "cuBLAS: the resource allocation failed",
]
POSSIBLE = [
    "CUBLASError: CUBLAS_STATUS_NOT_INITIALIZED",
    "CUSOLVERError: CUSOLVER_STATUS_INTERNAL_ERROR",
    "CuFFTError: CUFFT_INTERNAL_ERROR",
    "CURANDError: CURAND_STATUS_INITIALIZATION_FAILED",
    "CuSparseError: CUSPARSE_STATUS_INSUFFICIENT_RESOURCES",
    "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm(handle)`",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR",
    "cuDNN error: CUDNN_STATUS_NOT_INITIALIZED",
    "CUDA error: initialization error when calling `cusparseCreate(handle)`",
    "GET was unable to find an engine to execute this computation",
    "Unable to find a valid cuDNN algorithm to run convolution",
    "ncclUnhandledCudaError: Call to CUDA function failed.",
    "INTERNAL: operation gpusolverDnCreate(&handle) failed: cuSolver internal error",
    "INTERNAL: cuBlas has not been initialized",
    "INTERNAL: Failed to initialize BLAS support",
    "INTERNAL: Failed to make cuFFT batched plan: 5",
    "FAILED_PRECONDITION: DNN library initialization failed. Look at the errors above for more details.",
    "solver.cu:41: the library was not initialized",
    "cublasCreate(&handle) failed with status 1",
]
UNRELATED = [
    "CUBLAS_STATUS_INVALID_VALUE",
    "CUDNN_STATUS_BAD_PARAM",
    "CUSOLVER_STATUS_IRS_PARAMS_NOT_INITIALIZED",
    "CUFFT_INVALID_SIZE",
    "CUDA_ERROR_NOT_INITIALIZED",
    "NVRTC_ERROR_INTERNAL_ERROR",
    "cudaErrorIllegalAddress: an illegal memory access was encountered",
    "cudaErrorLaunchOutOfResources: too many resources requested for launch",
    "HTTP 500: internal error",
]


@pytest.mark.parametrize("text", CERTAIN + POSSIBLE + UNRELATED)
def test_a_librarys_error_is_certain_possible_or_unrelated(text):
    assert looks_out_of_memory(text) is (text in CERTAIN)
    assert may_look_out_of_memory(text) is may_be_out_of_memory(RuntimeError(text)) is (text not in UNRELATED)


def test_the_cause_of_an_error_counts():
    error = ValueError("the fit failed")
    assert not may_be_out_of_memory(error)
    for cause in (RuntimeError("CUFFT_INTERNAL_ERROR"), MemoryError()):
        error.__cause__ = cause
        assert may_be_out_of_memory(error)
