"""Two make-believe GPUs, `gpu:0` and `gpu:1`, that compute on the CPU.

They refuse what CUDA refuses: operands from two devices, the CPU's generator, NumPy, and more memory than there is.
They count kernel launches and the moments at which the host would wait. They know nothing of streams, graphs or
speed, and code that asks for the name `cuda` does not run on them.

Importing this takes torch's one spare backend for the life of the process, through interfaces that torch calls private.
"""

import math
import weakref
from collections import Counter
from dataclasses import dataclass, field

import shapes
import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from patchlens.engine import budget

aten = torch.ops.aten
_setup_privateuseone_for_python_backend("gpu")
torch.autograd.set_multithreading_enabled(False)  # Autograd would start a thread for gpu:0 alone.
torch.accelerator.empty_cache = lambda: None  # accelerate calls it, and these devices have no allocator.

_INDEXED = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_READ_BY_THE_HOST = {aten._local_scalar_dense, aten.equal, aten.allclose, aten.nonzero, aten._unique2}
_LAUNCH_NOTHING = {aten._local_scalar_dense, aten._unsafe_view, aten.empty_like, aten.new_empty, aten.new_empty_strided}


@dataclass
class Cards:
    """What the devices offer, and what has been asked of them."""

    memory: float = 2**30  # Of each.
    has_float64: bool = True
    shapes_only: bool = False  # Floating-point tensors take no real memory, and read as zeros.
    used: Counter = field(default_factory=Counter)  # Bytes, by the device's index.
    peak: int = 0
    launches: int = 0
    waits: Counter = field(default_factory=Counter)  # By cause. An upload from ordinary memory waits too.
    unfused_attention: int = 0
    _ran_out: bool = False

    def start_counting(self):
        self.peak, self.launches, self.unfused_attention = max(self.used.values(), default=0), 0, 0
        self.waits.clear()

    def free_bytes(self, device):
        return int(self.memory - self.used[device.index]) if device.type == "gpu" else None

    def allocate(self, storage, device):
        size = storage.nbytes()
        self._ran_out |= size > self.free_bytes(device)
        # On this backend an error within a backward pass aborts the process, so it waits for the next operator.
        if self._ran_out and torch._C._current_graph_task_id() < 0:
            self._ran_out = False
            raise torch.OutOfMemoryError(f"{device} is out of memory.")
        self.used[device.index] += size
        self.peak = max(self.peak, self.used[device.index])
        weakref.finalize(storage, self.used.subtract, {device.index: size})


cards = Cards()
budget.free_bytes = cards.free_bytes
_counted = weakref.WeakSet()


class DeviceTensor(torch.Tensor):
    """Claims to be on a device. Its numbers are in `held`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, tensor, requires_grad):
        """As a parameter's class, which is how accelerate calls it."""
        return torch.nn.Parameter(tensor, requires_grad)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})

    def __repr__(self):
        return f"<{list(self.shape)} of {self.dtype} on {self.device}>"

    def data_ptr(self):
        return self.held.data_ptr() or id(self.held.untyped_storage())

    def new_tensor(self, data):
        return torch.tensor(data, dtype=self.dtype, device=self.device)  # The inherited one drops the index.

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if force:
            return self.detach().cpu().numpy()
        raise TypeError(f"NumPy cannot read a tensor on {self.device}.")


def _placed(held, device):
    """`held` as a tensor on a device, whose memory it takes up until its last view is gone."""
    if held.dtype == torch.float64 and not cards.has_float64:
        raise TypeError(f"{device} has no float64.")
    storage = held.untyped_storage()
    if storage not in _counted:
        cards.allocate(storage, device)
        _counted.add(storage)
    tensor = torch.Tensor._make_wrapper_subclass(
        DeviceTensor, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=device
    )
    tensor.held = held
    return tensor


def _unwrapped(value, tensors):
    """An argument with the numbers in place of each tensor on a device. All its tensors are added to `tensors`."""
    if isinstance(value, list | tuple):
        return [_unwrapped(item, tensors) for item in value]
    if isinstance(value, torch.Tensor):
        tensors.append(value)
    return value.held if type(value) is DeviceTensor else value


def _wrapped(value, device):
    if isinstance(value, list | tuple):
        return type(value)(_wrapped(item, device) for item in value)
    return _placed(value, device) if isinstance(value, torch.Tensor) else value


def _numbered(device):
    return torch.device("gpu", device.index or 0) if device.type == "gpu" else device


def _run(op, args, kwargs):
    """Check one operator's operands, and compute it."""
    tensors = []
    plain_args = _unwrapped(args, tensors)
    plain_kwargs = {name: _unwrapped(value, tensors) for name, value in kwargs.items()}
    source = next((x.device for x in tensors if type(x) is DeviceTensor), None)
    target = _numbered(kwargs.get("device") or source)
    if target.type == "meta":
        return op(*plain_args, **plain_kwargs)
    if op is aten.copy_.default:
        _count_copy(args[1].device, args[0].device)
    elif op is aten._to_copy.default:
        _count_copy(source, target)
        plain_kwargs["non_blocking"] = False
    else:
        _check(op, args, kwargs, tensors, source)
    if "device" in kwargs:
        plain_kwargs["device"] = torch.device("cpu")

    if cards.shapes_only:
        result = shapes.compute(op, plain_args, plain_kwargs, to_host=target.type == "cpu")
    else:
        result = op(*plain_args, **plain_kwargs)

    if torch.Tag.inplace_view in op.tags:  # The wrapper's own shape has to follow.
        return return_and_correct_aliasing(op, args, kwargs, _placed(result, target))
    if op._schema.is_mutable and isinstance(result, torch.Tensor):
        return next(x for x in tensors if x is result or getattr(x, "held", None) is result)
    return _wrapped(result, target) if target.type == "gpu" else result


def _count_copy(source, target):
    if source.type == target.type:
        cards.launches += 1
    else:
        cards.waits["upload" if source.type == "cpu" else "download"] += 1


def _check(op, args, kwargs, tensors, device):
    """Besides its own tensors, a device takes the CPU's single numbers as inputs, and the CPU's indices."""
    kind = op.overloadpacket
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{op} on {device} was given the CPU's generator.")
    indices = [x for x in args[1] if x is not None] if kind in _INDEXED and args[0].device == device else []
    for x in tensors:
        if x.device == device:
            continue
        if x.is_cpu and any(x is index for index in indices):
            cards.waits["upload"] += 1
        elif not x.is_cpu or x.ndim or (x is args[0] and op._schema.is_mutable):
            raise RuntimeError(f"{op} was given tensors on both {device} and {x.device}.")
    if kind in _READ_BY_THE_HOST or any(index.dtype == torch.bool for index in indices):
        cards.waits["value"] += 1
    cards.launches += not (op.is_view or kind in _LAUNCH_NOTHING)


def _factory(op):
    """A kernel for an operator that takes no tensor, and so never reaches `DeviceTensor`."""

    def make(*args, device, **options):
        is_shape = cards.shapes_only and (options.get("dtype") or torch.get_default_dtype()).is_floating_point
        is_shape &= op.overloadpacket is not aten.arange
        return _placed(op(*args, device="meta" if is_shape else "cpu", **options), _numbered(device))

    return make


def _attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """One kernel that holds no scores, unless grouped queries come with a mask, which CUDA does not fuse."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=q.dtype).masked_fill_(~attn_mask, -math.inf)
    if attn_mask is not None and q.shape[1] != k.shape[1]:
        cards.unfused_attention += 1
        unfused = aten._scaled_dot_product_attention_math
        return unfused(q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]
    fused = aten._scaled_dot_product_flash_attention_for_cpu
    return fused(q, k, v, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]


_kernels = torch.library.Library("aten", "IMPL")
for _op in (
    *(aten.empty.memory_format, aten.empty_strided.default, aten.eye.default, aten.eye.m),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step),
):
    _kernels.impl(_op, _factory(_op), "PrivateUse1")
# `torch.tensor` copies with subclasses switched off, which leads here.
_kernels.impl("_copy_from", lambda x, to, *_: _run(aten.copy_.default, (to, x), {}), "PrivateUse1")
# Forward-mode autograd makes zeros without storage.
_kernels.impl("_efficientzerotensor", lambda *args, **options: aten.zeros(*args, **options), "PrivateUse1")
for _key in ("PrivateUse1", "AutogradPrivateUse1"):
    _kernels.impl("scaled_dot_product_attention", _attention, _key)
