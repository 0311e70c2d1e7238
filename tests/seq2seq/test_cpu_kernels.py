"""Each kernel against the torch operation that it replaces."""

import pytest
import torch
from torch.nn import functional as F

from seq2seq.cpu_kernels import HalfInputLinear, SingleChannelDeconvolution


def assert_same_outputs_and_gradients(outputs, leaves):
    results = ((output, *torch.autograd.grad(output.square().sum(), leaves)) for output in outputs)
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_half_input_linear_matches_float64_across_blocks(dtype):
    torch.manual_seed(0)
    layer, rows = HalfInputLinear(512, 64), torch.randn(2500, 512, dtype=dtype)
    expected = F.linear(rows.double(), layer.weight.double(), layer.bias.double()).float()
    assert_same_outputs_and_gradients((layer(rows), expected), list(layer.parameters()))


def test_single_channel_deconvolution_matches_conv_transpose2d():
    torch.manual_seed(0)
    layer, maps = SingleChannelDeconvolution(4), torch.randn(3, 4, 9, 9, requires_grad=True)
    expected = F.conv_transpose2d(maps, layer.weight, layer.bias, stride=2, padding=1)
    assert_same_outputs_and_gradients((layer(maps), expected), [maps, *layer.parameters()])
