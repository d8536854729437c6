"""PyTorch's tensors. Its own pickles lose gradients and shared storage, and name the sender's GPU."""

import os
import uuid
from functools import partial
from typing import Any

import torch

from gpuflow.devices.pickling.blocks import Blocks, Place, Reduction
from gpuflow.devices.pickling.views import HostBytes, View

#: With the process id, which other hosts and containers repeat, it tells this process from all others.
_IMPORT_ID = uuid.uuid4().hex


def view_of(tensor: Any) -> View | None:
    if isinstance(tensor, torch.nn.Parameter):
        tensor = tensor.data
    if not _has_bytes(tensor):
        return None
    storage, item_bytes = tensor.untyped_storage(), tensor.element_size()
    if not _is_plain(tensor):  # it pickles itself, with all of its storage
        return _view_of_whole(storage)
    strides_bytes = tuple(stride * item_bytes for stride in tensor.stride())
    return View(storage._cdata, tensor.storage_offset() * item_bytes, tuple(tensor.shape), strides_bytes, item_bytes)


def reduce(value: Any, blocks: Blocks) -> Reduction:
    if isinstance(value, torch.Tensor):
        return _reduce_tensor(value, blocks)
    if isinstance(value, torch.TypedStorage):
        return _typed_storage, (value._untyped_storage, value.dtype)
    if isinstance(value, torch.UntypedStorage) and value.device.type in ("cpu", "cuda"):
        return _itself, (_place(_view_of_whole(value), value, blocks).block,)
    return NotImplemented


def _reduce_tensor(tensor: Any, blocks: Blocks) -> Reduction:
    grad = tensor.grad if tensor.is_leaf or tensor.retains_grad else None
    if _is_plain(tensor) and (view := view_of(tensor)) is not None:
        flags = tensor.is_conj(), tensor.is_neg(), tensor.requires_grad
        arguments = (*_place(view, tensor.untyped_storage(), blocks), view.shape, tensor.dtype, *flags)
        state = {**vars(tensor), **({} if grad is None else {"grad": grad})}
        return _rebuild, arguments, state or None, None, None, _set_attributes
    # Parameters, sparse tensors and subclasses reduce themselves to plain tensors or to storages.
    reduction = tensor.__reduce_ex__(5)
    if grad is None or len(reduction) > 2:
        return reduction
    return *reduction, {"grad": grad}, None, None, _set_attributes


def _is_plain(tensor: Any) -> bool:
    return type(tensor) is torch.Tensor and not tensor.is_quantized


def _has_bytes(tensor: Any) -> bool:
    return tensor.device.type in ("cpu", "cuda") and tensor.layout == torch.strided and not tensor.is_nested


def _view_of_whole(storage: Any) -> View:
    return View(storage._cdata, 0, (storage.nbytes(),), (1,), 1)


def _this_process() -> tuple[str, int]:
    return _IMPORT_ID, os.getpid()


def _place(view: View, storage: Any, blocks: Blocks) -> Place:
    return blocks.place(view, partial(_read, storage), partial(_upload, storage.device, _this_process()))


def _read(storage: Any, start: int, stop: int) -> Any:
    as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, start, (stop - start,), (1,))
    return as_bytes.cpu().numpy()


def _upload(device: Any, process: tuple[str, int], content: HostBytes) -> Any:
    """A GPU's number means something only in the process that gave it."""
    block = torch.empty(content.size, dtype=torch.uint8, device=device if process == _this_process() else device.type)
    if content.size:
        block.copy_(torch.from_numpy(content))
    return block.untyped_storage()


def _rebuild(
    storage: Any,
    offset_bytes: int,
    strides_bytes: tuple[int, ...],
    shape: tuple[int, ...],
    dtype: Any,
    is_conjugated: bool,
    is_negated: bool,
    requires_grad: bool,
) -> Any:
    tensor = torch.empty(0, dtype=dtype, device=storage.device)
    tensor.set_(storage, offset_bytes // dtype.itemsize, shape, [stride // dtype.itemsize for stride in strides_bytes])
    torch._C._set_conj(tensor, is_conjugated)
    torch._C._set_neg(tensor, is_negated)
    return tensor.requires_grad_(requires_grad)


def _itself(storage: Any) -> Any:
    return storage


def _typed_storage(storage: Any, dtype: Any) -> Any:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _set_attributes(tensor: Any, attributes: dict[str, object]) -> None:
    for name, value in attributes.items():
        setattr(tensor, name, value)
