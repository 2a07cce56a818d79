"""Recognizes the exceptions by which Python and its libraries report that memory or disk space is exhausted."""

import errno

_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# These libraries raise a generic `RuntimeError`, `ImportError` or `OSError`, so only the text identifies the cause.
_MEMORY_TEXTS = (
    "can't allocate memory",  # PyTorch
    "CUDA out of memory",
    "std::bad_alloc",
    "can't start new thread",  # the thread's stack cannot be mapped
    "failed to map segment from shared object",  # the dynamic loader
)


def describe_exhaustion(error: BaseException) -> str | None:
    """Return a message for the user if `error` reports exhausted memory or disk space, and None otherwise."""
    error_number = error.errno if isinstance(error, OSError) else None
    if isinstance(error, OSError) and error_number in _DISK_ERRNOS:
        return f"{error.filename or 'the output'} cannot be written ({error.strerror}). Free some space."
    has_memory_text = isinstance(error, RuntimeError | ImportError | OSError) and any(
        text in str(error) for text in _MEMORY_TEXTS
    )
    if isinstance(error, MemoryError) or error_number == errno.ENOMEM or has_memory_text:
        return "the run needs more memory than it can get. Use a smaller input or model, or more memory."
    return None
