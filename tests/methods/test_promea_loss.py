import pytest
import torch
from torch.nn import functional

from promea.data.augmentation import Augmentation
from promea.methods.base import Batch
from promea.methods.promea import Phase
from tests.support import build_method, get_first_batch

MAIN_PHASE = Phase(is_warmup=False, trains_prompts=True)


def create_batch(method):
    pixels, labels = get_first_batch(method)
    return Batch(
        pixels, labels, *Augmentation().draw(pixels), method.draw(len(labels)), torch.zeros_like(labels)
    )


def is_nonzero(gradient):
    return gradient is not None and bool(gradient.any())


def find_parameters_with_gradient(method, term):
    context = method.styles.context
    method.zero_grad()
    term.backward(retain_graph=True)
    specific = context.specific.grad
    has_gradient = {
        "backbone": is_nonzero(next(method.network.backbone.parameters()).grad),
        "head": is_nonzero(method.network.head.weight.grad),
        "shared": is_nonzero(context.shared.grad),
        "styles": is_nonzero(specific) and all(map(is_nonzero, specific)),
    }
    return {name for name, flag in has_gradient.items() if flag}


@pytest.mark.parametrize("recipe", ["quick", "paper"])
@pytest.mark.parametrize("reading", ["image", "feature"])
def test_each_term_has_gradients_for_the_expected_parameters(shapes, clip_settings, reading, recipe):
    method = build_method(
        shapes, clip_settings | {"recipe": recipe, "precision": "fp32", "options": {"reading": reading}}
    )
    # Batch statistics would let every view's gradient reach every other view.
    terms = method.eval().compute_loss_terms(create_batch(method), MAIN_PHASE)
    assert {name: find_parameters_with_gradient(method, term) for name, term in terms.items()} == {
        "clean": {"backbone", "head"},
        "expanded": {"backbone", "head", "shared", "styles"},
        "mixed": {"backbone", "head", "shared", "styles"},
        "diversity": {"shared", "styles"},
    }
    assert all(weight.grad is None for weight in method.styles.context.text_encoder.transformer.parameters())


def test_paper_loss_equals_a_polar_form_reference(shapes, clip_settings):
    method = build_method(shapes, clip_settings | {"recipe": "paper", "precision": "fp32"}).eval()
    batch = create_batch(method)
    rgb = batch.render(torch.eye(3, 4)).double()
    basis = torch.tensor([[1, 1, 1], [1, -1, 0], [1, 1, -2]]).double()
    basis = basis / basis.norm(dim=1, keepdim=True)
    spectrum = torch.fft.rfft2(torch.einsum("oc,nchw->nohw", basis, rgb), norm="ortho")

    def restyle_images(amplitude):
        # A gray image has no chroma phase: the operator's eps gives those channels zero energy.
        magnitude = amplitude * spectrum.abs() / (spectrum.abs().square() + 1e-8).sqrt()
        image = torch.fft.irfft2(torch.polar(magnitude, spectrum.angle()), norm="ortho")
        return torch.einsum("oc,nohw->nchw", basis, image).clamp(0, 1)

    def compute_cross_entropy(images):
        mean, std = torch.tensor([[0.5] * 3, [0.5] * 3])[..., None, None]
        return functional.cross_entropy(method.network(((images - mean) / std).float()), batch.labels)

    styles = method.styles
    coordinates = (
        styles.class_codes[batch.labels, batch.random["styles"][:, 0]] + 0.8 * batch.random["noise"][:, 0]
    )
    bank = method.amplitude(styles.style_codes).double()
    radius = torch.hypot(torch.fft.fftfreq(32)[:, None], torch.fft.rfftfreq(32))
    cosines = functional.cosine_similarity(
        (spectrum.abs() * radius).flatten(1)[:, None], (bank * radius).flatten(1), dim=2
    )
    expected = {
        "clean": compute_cross_entropy(rgb),
        "expanded": 0.3 * compute_cross_entropy(restyle_images(method.amplitude(coordinates).double())),
        "mixed": 0.5
        * compute_cross_entropy(restyle_images(torch.tensordot((cosines / 0.07).softmax(1), bank, 1))),
    }
    torch.testing.assert_close(
        method.compute_loss_terms(batch, Phase(False, False)), expected, atol=1e-5, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("settings", "is_warmup", "expected_terms", "view_count"),
    [
        ({"recipe": "quick"}, True, {"clean", "expanded"}, 12),
        ({"recipe": "quick"}, False, {"clean", "expanded", "mixed"}, 12),
        ({"recipe": "quick", "options": {"alpha": 0}}, False, {"clean", "mixed"}, 12),
        ({"recipe": "quick", "options": {"alpha": 0}}, True, {"clean"}, 12),
        ({"recipe": "quick", "options": {"beta": 0}}, False, {"clean", "expanded"}, 12),
        ({"recipe": "paper"}, True, {"clean", "expanded"}, 24),
        ({"recipe": "paper"}, False, {"clean", "expanded", "mixed"}, 36),
        ({"recipe": "paper", "options": {"styles_per_image": 3}}, False, {"clean", "expanded", "mixed"}, 60),
    ],
)
def test_each_phase_has_the_expected_terms_and_view_count(
    shapes, prepared_settings, settings, is_warmup, expected_terms, view_count
):
    options = settings.get("options", {}) | {"warm_up": float(is_warmup)}
    method = build_method(shapes, prepared_settings | settings | {"options": options})
    batch_sizes = []
    method.network.backbone.register_forward_pre_hook(
        lambda module, inputs: batch_sizes.append(len(inputs[0]))
    )
    with method.task.hardware.autocast():
        assert set(method.compute_loss_terms(create_batch(method), method.phase(0, 10))) == expected_terms
    assert sum(batch_sizes) == view_count == round(12 * method.views_per_image())


def test_encode_prompts_updates_only_the_classes_in_the_batch(shapes, clip_settings):
    styles = build_method(shapes, clip_settings | {"precision": "fp32"}).styles
    labels = torch.tensor([4, 1, 4])
    before = styles.get_vectors(labels).per_image
    torch.testing.assert_close(styles.encode_prompts(labels)[0].per_image, before, atol=1e-4, rtol=1e-4)

    absent_class_vectors = styles.class_codes[0].clone()
    with torch.no_grad():
        styles.context.specific[0] += 0.05 * torch.randn_like(styles.context.specific[0])
    after = styles.encode_prompts(labels)[0].per_image
    assert not torch.allclose(after, before, atol=1e-2)
    torch.testing.assert_close(styles.get_vectors(labels).per_image, after)
    assert torch.equal(styles.class_codes[0], absent_class_vectors)


@pytest.mark.parametrize("value", [0, 128, 255])
def test_blank_images_give_finite_losses_and_gradients(shapes, clip_settings, value):
    method = build_method(shapes, clip_settings)
    batch = create_batch(method)
    batch.pixels.fill_(value)
    with method.task.hardware.autocast():
        sum(method.compute_loss_terms(batch, MAIN_PHASE).values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in method.parameters())
