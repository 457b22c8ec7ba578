"""Tells running out of memory from every other error. Most libraries say so only in a RuntimeError's words."""

import re
from typing import Literal

import torch

from backends.errors import is_out_of_ram

Memory = Literal["card", "ram"]
WORDS: dict[Memory, re.Pattern[str]] = {
    "ram": re.compile(
        r"DefaultCPUAllocator: (can't allocate|not enough) memory|^std::bad_alloc|^bad allocation"
        r"|_ERROR_OUT_OF_HOST_MEMORY|CUDNN_STATUS_\w*HOST_ALLOCATION_FAILED|\(-4:Insufficient memory\)"
    ),
    "card": re.compile(
        r"(CUDA|XPU)( driver)?( error:|\]:)? out of memory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
        r"|CU(BLAS|DNN)_STATUS_(ALLOC_FAILED|\w*DEVICE_ALLOCATION_FAILED)"
        r"|_ERROR_OUT_OF_DEVICE_MEMORY|UR_RESULT_ERROR_OUT_OF_RESOURCES|can not allocate memory block with size larger"
    ),
}


def short_of(error: BaseException | None) -> Memory | None:
    """The memory that ran out, if that is what this error or its stated cause means."""
    if error is None:
        return None
    if isinstance(error, OSError | MemoryError):
        return "ram" if is_out_of_ram(error) else None
    if isinstance(error, RuntimeError) or type(error).__module__ == "cv2":
        for memory, words in WORDS.items():
            if words.search(str(error)):
                return memory
    return "card" if isinstance(error, torch.OutOfMemoryError) else short_of(error.__cause__)
