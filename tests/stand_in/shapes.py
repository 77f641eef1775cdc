"""Operators on shapes alone, for a model that is too large to compute.

A floating-point tensor is a meta tensor, and reads as zeros. Integers and booleans are real, since they decide what
is computed.
"""

import torch

aten = torch.ops.aten
_COMPARISONS = {aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge}
_layouts = {}  # Many meta kernels are slow Python, and each layer asks them the same questions.


def compute(op, args, kwargs, to_host):
    operands = [x for x in _flat([args, list(kwargs.values())]) if isinstance(x, torch.Tensor)]
    if op.is_view or op is aten._unsafe_view.default or torch.Tag.inplace_view in op.tags:
        return op(*args, **kwargs)
    if not any(x.is_meta for x in operands):
        result = op(*args, **kwargs)
        is_new_float = isinstance(result, torch.Tensor) and result.is_floating_point() and not op._schema.is_mutable
        return result.to("meta") if is_new_float and not to_host else result
    if op._schema.is_mutable:
        written = kwargs.get("out", args[0]) if op._schema.returns else None
        return written.zero_() if op is aten.copy_.default and not written.is_meta else written
    if op is aten._local_scalar_dense.default:
        return 0.0
    if op is aten.equal.default:
        return True
    if op is aten.index.Tensor:
        args = [args[0], [part for index in args[1] for part in _without_mask(index)]]

    question = op, _described(args), _described(list(kwargs.items()))
    if question not in _layouts:
        _layouts[question] = _layout_of(op(*_on_meta(args), **{k: _on_meta(v) for k, v in kwargs.items()}))
    answer = _made(_layouts[question], to_host)
    if op.overloadpacket in _COMPARISONS and op(*(torch.zeros(()) if torch.is_tensor(x) else x for x in args)):
        answer.fill_(True)
    return answer


def _without_mask(index):
    """What a mask selects cannot be told from its shape."""
    return index.nonzero(as_tuple=True) if index is not None and index.dtype == torch.bool else [index]


def _flat(value):
    return [leaf for item in value for leaf in _flat(item)] if isinstance(value, list) else [value]


def _described(value):
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return (value.shape, value.stride(), value.dtype) if isinstance(value, torch.Tensor) else (type(value), value)


def _on_meta(value):
    if isinstance(value, list):
        return [_on_meta(item) for item in value]
    if isinstance(value, torch.device):
        return torch.device("meta")
    return value.to("meta") if isinstance(value, torch.Tensor) else value


def _layout_of(result):
    if isinstance(result, list | tuple):
        return [_layout_of(item) for item in result]
    return _described(result) if isinstance(result, torch.Tensor) else result


def _made(layout, to_host):
    if isinstance(layout, list):
        return tuple(_made(item, to_host) for item in layout)
    if not isinstance(layout, tuple):
        return layout
    shape, stride, dtype = layout
    if dtype.is_floating_point and not to_host:
        return torch.empty_strided(shape, stride, dtype=dtype, device="meta")
    return torch.empty_strided(shape, stride, dtype=dtype).zero_()
