"""The matrix product behind `prepack`. See ``detail/linear.h``."""

from libc.stdint cimport int64_t, uintptr_t


cdef extern from "treespec/detail/linear.h" nogil:
    ctypedef struct ts_linear_job:
        const float* inputs
        const float* panels
        float* outputs
        int64_t rows, depth, count, columns, shares

    ctypedef void (*ts_parallel)(void (*)(void*), void*, unsigned, unsigned)
    int ts_panel_columns()
    void ts_linear(ts_linear_job* job, ts_parallel parallel)


PANEL_COLUMNS = ts_panel_columns()


def multiply(
    uintptr_t inputs, int64_t rows, uintptr_t panels, tuple shape not None, uintptr_t outputs,
    uintptr_t parallel, int64_t threads
):
    """The arrays are the addresses of contiguous float32, which the caller answers for.

    `shape` is that of the panels, and `parallel` is the address of ``GOMP_parallel``, or 0.
    """
    cdef ts_linear_job job
    job.count, job.depth, job.columns = shape
    if job.columns not in (16, 32) or job.columns > ts_panel_columns() or min(rows, threads) < 1:
        raise ValueError(f"cannot multiply {rows} rows by panels {shape} on {threads} threads")
    job.inputs, job.panels = <const float*>inputs, <const float*>panels
    job.outputs, job.rows, job.shares = <float*>outputs, rows, threads
    with nogil:
        ts_linear(&job, <ts_parallel>parallel)
