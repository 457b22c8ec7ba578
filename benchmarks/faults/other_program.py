"""Takes an NVIDIA card's memory as it comes free. It reads how many bytes, and says when it has them."""

import ctypes
import select
import sys

SMALLEST_PIECE = 16 << 20


def main() -> None:
    driver = ctypes.CDLL("libcuda.so.1")
    context = ctypes.c_void_p()
    pointer = ctypes.c_uint64()
    if driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) or driver.cuCtxSetCurrent(context):
        sys.exit("The card cannot be opened.")
    print("ready", flush=True)
    wanted = piece = int(sys.stdin.readline() or 0)
    while wanted >= SMALLEST_PIECE:
        piece = min(piece, wanted)
        if driver.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(piece)) == 0:
            wanted -= piece
        elif piece >= 2 * SMALLEST_PIECE:
            piece //= 2
        elif select.select([sys.stdin], [], [], 0.002)[0]:
            return
    print("taken", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
