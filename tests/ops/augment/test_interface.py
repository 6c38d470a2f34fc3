"""Integration with torch, argument validation and backend selection of the pixel operators.

tests/kernels/test_augment.py tests their values on each backend.
"""

import subprocess
import sys

import pytest
import torch

from promea.ops.augment import augment, backends, encode, recolour
from tests.kernels.test_augment import IDENTITY, check_augment, make_random_images

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_fused_backend_is_selected(device):
    assert backends.get_backend_status(device)[1] == "in use"
    assert backends.select_backend(torch.empty(1, 3, 2, 2, device=device)) is not backends.REFERENCE_BACKEND


@pytest.mark.parametrize("name", ["augment", "encode", "recolour", "recolour_backward"])
def test_backend_that_fails_its_self_test_is_not_used(monkeypatch, name):
    monkeypatch.setattr(backends.CpuAugmentBackend, name, lambda *arguments: arguments[-1].zero_())
    monkeypatch.setattr(backends, "_get_fused_backend", backends._get_fused_backend.__wrapped__)
    assert "differs from the reference" in backends.get_backend_status("cpu")[1]
    check_augment("cpu", (7, 13))


@pytest.mark.parametrize("device", DEVICES)
def test_operators_pass_opcheck(device):
    images, x = (
        make_random_images(2, 4, 6).to(device),
        torch.rand(2, 3, 4, 6, device=device, requires_grad=True),
    )
    warp, color = torch.rand(2, 2, 3, device=device), torch.rand(2, 3, 4, device=device)
    output = color[1].clone(), torch.bfloat16, True
    torch.library.opcheck(torch.ops.promea.augment, (images, warp, color, *output))
    torch.library.opcheck(torch.ops.promea.encode, (images, *output))
    torch.library.opcheck(torch.ops.promea.recolour, (x, color[0], *output))


def test_empty_batch_gives_empty_output_and_gradient():
    assert augment(
        make_random_images(0, 4, 5), torch.empty(0, 2, 3), torch.empty(0, 3, 4), IDENTITY
    ).shape == (0, 3, 4, 5)
    x = torch.empty(0, 3, 4, 5, requires_grad=True)
    recolour(x, IDENTITY, IDENTITY).sum().backward()
    assert x.grad.shape == x.shape


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: encode(torch.rand(1, 4, 4, 3), IDENTITY), TypeError, "uint8"),
        (lambda: encode(make_random_images(1, 4, 4).permute(0, 3, 1, 2), IDENTITY), ValueError, "N, H, W, 3"),
        (lambda: encode(make_random_images(1, 4, 4), IDENTITY.double()), TypeError, "float32"),
        (lambda: encode(make_random_images(1, 4, 4), IDENTITY.to("meta")), ValueError, "is on meta"),
        (lambda: encode(make_random_images(1, 4, 4), IDENTITY, dtype=torch.uint8), TypeError, "floating"),
        (
            lambda: augment(make_random_images(2, 4, 4), torch.rand(1, 2, 3), IDENTITY, IDENTITY),
            ValueError,
            "warp",
        ),
        (lambda: recolour(torch.rand(1, 4, 4, 4), IDENTITY, IDENTITY), ValueError, "N, 3, H, W"),
        (
            lambda: recolour(torch.rand(1, 3, 4, 4), IDENTITY.clone().requires_grad_(), IDENTITY),
            ValueError,
            "detach",
        ),
    ],
)
def test_invalid_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_first_call_imports_no_compiler(request):
    script = (
        "import sys, torch; from promea.ops.augment import recolour;"
        "x, matrix = torch.rand(1, 3, 2, 2, requires_grad=True), torch.eye(3, 4);"
        "recolour(x, matrix, matrix).sum().backward();"
        "assert not {'torch._dynamo', 'triton'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=request.config.rootpath, check=True)
