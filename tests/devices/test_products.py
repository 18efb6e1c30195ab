import pytest
import torch

from milepost.devices.products import product


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float32, 1e-6), (torch.bfloat16, 2**-8)])
@pytest.mark.parametrize("rows", [0, 3, 300])
def test_a_product_is_exact_but_for_rounding_in_any_memory_order(onednn, dtype, rounding, rows):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(shape, generator=generator).to(dtype) for shape in ((rows, 256), (256, 260)))
    expected = a.double() @ b.double()
    for left in (a, a.T.contiguous().T):
        for right in (b, b.T.contiguous().T):
            found = product(left, right, onednn=onednn)
            assert found.dtype == dtype
            torch.testing.assert_close(found.double(), expected, rtol=rounding, atol=1e-4)
