"""cuFFT's real inverse transform is undefined unless its input is Hermitian."""

import pytest
import torch

from promea.ops import amplitude
from promea.ops.spectral import reference
from promea.ops.spectral.interface import AlignContext, AlignOptions, NeedsInputGrad
from promea.ops.spectral.torch_fft_backend import FrequencyKernels, TorchFftBackend


def run_reference(x, bank):
    reference.align(x, bank)


def run_torch_backend(x, bank):
    backend, options = TorchFftBackend(FrequencyKernels()), AlignOptions(1e-2, 0.07, None, True)
    _, spectrum, alignment = backend.align(x, bank, options, True)
    grads = reference.Aligned(torch.randn_like(x), alignment.weights, alignment.similarity)
    backend.align_backward(
        grads, AlignContext(spectrum, bank, alignment, options), NeedsInputGrad(True, True)
    )


def run_scale_phase(x, bank):
    amplitude.scale_phase(x, torch.rand(len(x)))


@pytest.mark.parametrize("size", [(8, 8), (7, 6), (6, 9)])
@pytest.mark.parametrize("run_operator", [run_reference, run_torch_backend, run_scale_phase])
def test_inverse_transforms_receive_hermitian_spectra(run_operator, size, monkeypatch):
    spectra, irfftn = [], torch.fft.irfftn

    def record_spectrum(spectrum, s, **options):
        spectra.append(spectrum.clone())
        return irfftn(spectrum, s, **options)

    monkeypatch.setattr(torch.fft, "irfftn", record_spectrum)
    monkeypatch.setattr(torch.fft, "irfft2", record_spectrum)
    torch.manual_seed(0)
    run_operator(torch.randn(4, 3, *size), torch.rand(5, 3, size[0], size[1] // 2 + 1))
    assert spectra
    for spectrum in spectra:
        torch.testing.assert_close(torch.fft.rfft2(irfftn(spectrum, size)), spectrum, atol=1e-4, rtol=1e-4)
