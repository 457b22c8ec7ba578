"""A stand-in for an Arc card, with the A series' limits, on any build of torch.

Its tensors are the CPU's, but they say "xpu:0", are counted against its memory and refuse to mix with the host's.
Work is done when it is asked for, so this shows nothing about the order of streams, or about Intel's kernels.
"""

import inspect
import threading
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from backends.units import GIB

XPU, CPU = torch.device("xpu", 0), torch.device("cpu")
LARGEST_ALLOCATION = 4 * GIB - 1
MAY_MIX = {"copy_", "__getitem__", "__setitem__", "__set__", "_has_compatible_shallow_copy_type", "view_as"}


def _tensors(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


class _Stream:
    def __init__(self, device=None): ...

    def record_event(self):
        return SimpleNamespace(synchronize=lambda: None)

    def wait_event(self, event):
        assert event is not None


class Arc(TorchFunctionMode):
    def __init__(self, total_bytes=10 * GIB):
        super().__init__()
        self.total_bytes = self.limit_bytes = total_bytes
        self.reserved_bytes = self.peak_bytes = self.others_bytes = 0
        self.free_bytes = lambda: self.total_bytes - self.others_bytes - self.reserved_bytes - 1
        self.may_pin, self.weight_sources = True, set()
        self._sizes, self._pinned, self._lock = {}, set(), threading.RLock()
        self._home_thread = threading.current_thread()

    @contextmanager
    def installed(self):
        """Each function of `torch.xpu` that is stood in for keeps torch's own signature."""
        properties = SimpleNamespace(total_memory=self.total_bytes, has_fp64=False)
        functions = {
            "device_count": lambda: 1,
            "get_device_name": lambda device: "Intel(R) Arc(TM) stand-in",
            "get_device_properties": lambda device: properties,
            "mem_get_info": lambda device: (self.free_bytes(), self.total_bytes),
            "set_per_process_memory_fraction": self._limit,
            "memory_reserved": lambda device: self.reserved_bytes,
            "max_memory_reserved": lambda device: self.peak_bytes,
            "reset_peak_memory_stats": lambda device: setattr(self, "peak_bytes", self.reserved_bytes),
            "current_stream": _Stream,
            # A mode holds for one thread, and the other threads that use the card do so on a stream.
            "stream": lambda stream: nullcontext() if threading.current_thread() is self._home_thread else self,
        } | dict.fromkeys(("set_device", "synchronize", "empty_cache"), lambda *_: None)
        refusal = mock.Mock(side_effect=AssertionError("torch.cuda was called on an Arc"))
        cuda = [name for name in torch.cuda.__all__ if inspect.isfunction(getattr(torch.cuda, name, None))]
        with ExitStack() as stack:
            checked = {name: _with_signature(getattr(torch.xpu, name), work) for name, work in functions.items()}
            stack.enter_context(mock.patch.multiple(torch.xpu, Stream=_Stream, **checked))
            stack.enter_context(
                mock.patch.multiple(torch.cuda, **dict.fromkeys([*cuda, "Stream", "CUDAGraph"], refusal))
            )
            stack.enter_context(mock.patch.multiple(torch.version, xpu="stand-in", cuda=None))
            stack.enter_context(mock.patch.object(torch.accelerator, "empty_host_cache", create=True))
            yield stack.enter_context(self)

    def _limit(self, fraction, device):
        assert isinstance(fraction, float)
        assert 0 < fraction <= 1
        self.limit_bytes = fraction * self.total_bytes

    def _holds(self, tensor):
        return tensor.untyped_storage()._cdata in self._sizes

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            field = getattr(function.__self__, "__name__", "")
            if field in ("device", "is_cpu") and self._holds(args[0]):
                return XPU if field == "device" else False
            return function(*args)
        if name == "_parse_to":
            return function(*args, **kwargs)
        if name == "is_pinned":
            return args[0].untyped_storage()._cdata in self._pinned
        if kwargs.pop("pin_memory", False):
            return self._pin(function(*args, **kwargs))
        inputs = list(_tensors((*args, *kwargs.values())))
        places = [self._holds(tensor) for tensor in inputs]
        target = kwargs.get("device")
        if name in ("to", "cpu"):
            other = args[1] if len(args) > 1 else None
            target = CPU if name == "cpu" else other if isinstance(other, torch.device | str) else target
            target = (XPU if places[1] else CPU) if isinstance(other, torch.Tensor) else target
        elif any(places):
            self._check(name, inputs, places)
        is_on_card = any(places) if target is None else torch.device(target).type == "xpu"
        if target is not None and torch.device(target).type == "xpu":
            args = [CPU if isinstance(each, torch.device | str) else each for each in args]
            kwargs |= {"device": CPU} if "device" in kwargs else {}
        result = function(*args, **kwargs)
        if name in ("to", "cpu") and result is args[0] and is_on_card != places[0]:
            result = result.clone()
        if is_on_card and name not in ("copy_", "view_as"):
            for tensor in _tensors([result]):
                self._take(tensor)
        return result

    def _check(self, name, inputs, places):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert xpu:0 device type tensor to numpy")
        if name == F.scaled_dot_product_attention.__name__ and not torch.backends.cuda.math_sdp_enabled():
            assert not torch.backends.cuda.mem_efficient_sdp_enabled(), "an Arc would build the whole score matrix"
            raise RuntimeError("No available kernel. Aborting execution.")  # As on Windows.
        on_host = [tensor for tensor, is_on_card in zip(inputs, places, strict=True) if not is_on_card]
        if name not in MAY_MIX and any(tensor.ndim for tensor in on_host):
            raise RuntimeError(f"{name}: expected all tensors to be on the same device")
        if name == "copy_" and on_host and places[0] and inputs[0].dtype == torch.uint8:
            self.weight_sources.add((on_host[0].untyped_storage().data_ptr(), on_host[0].untyped_storage().nbytes()))

    def _pin(self, tensor):
        if not self.may_pin:
            raise RuntimeError("UR_RESULT_ERROR_OUT_OF_HOST_MEMORY")
        storage = tensor.untyped_storage()
        self._pinned.add(storage._cdata)
        weakref.finalize(storage, self._pinned.discard, storage._cdata)
        return tensor

    def _take(self, tensor):
        if tensor.dtype in (torch.float64, torch.complex128):
            raise RuntimeError("Required aspect fp64 is not supported on the device")
        storage = tensor.untyped_storage()
        with self._lock:
            if storage._cdata not in self._sizes:
                room = min(self.limit_bytes, self.total_bytes - self.others_bytes) - self.reserved_bytes
                if storage.nbytes() > min(room, LARGEST_ALLOCATION):
                    raise torch.OutOfMemoryError(f"XPU out of memory. Tried to allocate {storage.nbytes()} bytes.")
                self._sizes[storage._cdata] = storage.nbytes()
                self.reserved_bytes += storage.nbytes()
                self.peak_bytes = max(self.peak_bytes, self.reserved_bytes)
                weakref.finalize(storage, self._free, storage._cdata)

    def _free(self, key):
        with self._lock:
            self.reserved_bytes -= self._sizes.pop(key)


def _with_signature(real, work):
    signature = inspect.signature(real)
    return lambda *args, **kwargs: work(*signature.bind(*args, **kwargs).arguments.values())
