"""Block FP8, as in Qwen's releases: e4m3 values, and an fp32 scale for each block of 128 × 128."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from milepost.errors import MilepostError
from milepost.models import Architecture
from milepost.weights.blocks import BLOCK, scale_shape
from milepost.weights.shards import SCALE

_LARGEST, _NAN, _FP16_RATIO = 448.0, 0x7F, 256
# A CPU works on bands that stay in its cache. On a GPU the bands only bound the fp32 copies.
_CPU_BAND, _GPU_BAND = 1 << 19, 1 << 26


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Turn [N, K] into e4m3 [N, K] and fp32 [ceil(N/128), ceil(K/128)], such that weight ≈ q × scale.

    A block's scale is its largest magnitude / 448, or 1 if the block is zero. It is not finite if a value
    in the block is not.
    """
    q = torch.empty(weight.shape, dtype=torch.float8_e4m3fn, device=weight.device)
    scale = torch.empty(scale_shape(weight.shape), dtype=torch.float32, device=weight.device)
    quantize_into(q, scale, weight)
    return q, scale


@torch.no_grad()
def quantize_into(
    q: Tensor, scale: Tensor, weight: Tensor, squares: list[tuple[float, float]] | None = None
) -> None:
    """Fill `q` and `scale`, and add to `squares` each band's sums of squared errors and of squared weights."""
    # CUDA divides by a Python number by multiplying with its inverse, which rounds unlike a CPU.
    largest = scale.new_tensor(_LARGEST)
    for rows, block_rows in _bands(weight):
        blocks = _blocks(weight[rows].float())
        scratch = blocks.abs()
        peak = scratch.amax(1).amax(2)
        normal = (peak / largest).clamp_(min=torch.finfo(torch.float32).tiny)
        scale[block_rows] = normal.masked_fill_(peak == 0, 1)
        spread = _spread(scale[block_rows])
        q[rows] = _matrix(torch.div(blocks, spread, out=scratch), q[rows].shape)
        if squares is not None:
            restored = scratch.copy_(_blocks(_as_fp16(q[rows])))
            error = torch.addcmul(blocks, restored, spread, value=-_FP16_RATIO, out=scratch)
            squares.append((_sum_of_squares(error), _sum_of_squares(blocks)))


@torch.no_grad()
def dequantize(q: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Return q × scale, computed in fp32 and rounded once to `dtype`."""
    if scale.shape != scale_shape(q.shape):
        raise ValueError(
            f"A weight of shape {list(q.shape)} cannot have scales of shape {list(scale.shape)}."
        )
    weight = torch.empty(q.shape, dtype=dtype, device=q.device)
    for rows, block_rows in _bands(q):
        blocks = _blocks(_widen(q[rows])).mul_(_spread(scale[block_rows].float()))
        weight[rows] = _matrix(blocks, q[rows].shape)
    return weight


def quantize_stream(
    tensors: Iterable[tuple[str, Tensor]], architecture: Architecture
) -> Iterator[tuple[str, Tensor]]:
    """Yield what an FP8 folder of these tensors would hold: each scale comes right after its weight."""
    specs = architecture.tensors()
    for name, tensor in tensors:
        if name not in specs or not specs[name].quantized:
            yield name, tensor
            continue
        if tensor.shape != specs[name].shape or tensor.element_size() == 1:
            raise MilepostError(
                f"{name} is {tensor.dtype} {list(tensor.shape)}, "
                f"but only the whole unquantised {list(specs[name].shape)} can be quantised."
            )
        q, scale = quantize(tensor)
        if not scale.isfinite().all():
            raise MilepostError(f"{name} holds a NaN or an infinity, so it cannot be quantised.")
        yield name, q
        yield name + SCALE, scale


def _bands(matrix: Tensor) -> Iterator[tuple[slice, slice]]:
    """Whole rows of blocks: as rows of the matrix, and as rows of its scales."""
    block_rows, block_columns = scale_shape(matrix.shape)
    step = max(1, (_CPU_BAND if matrix.is_cpu else _GPU_BAND) // (block_columns * BLOCK * BLOCK))
    for start in range(0, block_rows, step):
        yield slice(start * BLOCK, (start + step) * BLOCK), slice(start, start + step)


def _blocks(matrix: Tensor) -> Tensor:
    """Return it as [block row, row, block column, column], with zeros past a ragged edge."""
    rows, columns = matrix.shape
    if rows % BLOCK or columns % BLOCK:
        matrix = pad(matrix, (0, -columns % BLOCK, 0, -rows % BLOCK))
    return matrix.reshape(len(matrix) // BLOCK, BLOCK, -1, BLOCK)


def _matrix(blocks: Tensor, shape: torch.Size) -> Tensor:
    return blocks.reshape(len(blocks) * BLOCK, -1)[: shape[0], : shape[1]]


def _spread(scale: Tensor) -> Tensor:
    """Scales that broadcast over `_blocks`, written out along a row so that the inner loop is long."""
    return scale[:, None, :, None].expand(-1, 1, -1, BLOCK).contiguous()


def _widen(q: Tensor) -> Tensor:
    """Return `q.float()`, several times as fast as a CPU does that value by value."""
    if not q.is_cpu or (q.view(torch.int8) & _NAN).max() == _NAN:
        return q.float()
    return _as_fp16(q).float().mul_(_FP16_RATIO)


def _as_fp16(q: Tensor) -> Tensor:
    """Sign, exponent and mantissa, moved to their places in an fp16: exactly q / 256, unless q is NaN."""
    return q.view(torch.int8).short().mul_(1 << 7).bitwise_and_(~(1 << 14)).view(torch.float16)


def _sum_of_squares(values: Tensor) -> float:
    """Add up the squares, in fp64 only where fp32 may have overflowed or underflowed."""
    total = float(torch.dot(values.flatten(), values.flatten()))
    return total if 1e-30 < total < 1e30 else float(values.double().square_().sum())
