import pytest

from promea.ops.backbone.validation import BACKBONE_KERNELS
from promea.ops.kernel_validation import CPU, KernelUnavailableError


@pytest.fixture(params=BACKBONE_KERNELS, ids=str, scope="session")
def dtype(request):
    """Selects the kernels. Skips those that the processor lacks, but a failed self-test is an error."""
    try:
        BACKBONE_KERNELS[request.param].load_kernel(CPU)
    except KernelUnavailableError as error:
        pytest.skip(str(error))
    assert BACKBONE_KERNELS[request.param].get_unavailable_reason(CPU) is None
    return request.param
