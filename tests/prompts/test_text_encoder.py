import open_clip
import pytest
import torch

from promea.errors import PromeaError
from promea.prompts import context as context_module
from promea.prompts.clip import Clip
from promea.prompts.context import PromptContext, PromptEmbeddings, compute_diversity_loss
from promea.runtime.device import DeviceContext
from promea.runtime.pretrained import download_hub_file

FP32 = DeviceContext(torch.device("cpu"), torch.float32)
STYLES = ["sketch", "oil painting", "ukiyo-e woodblock print"]
CLASSES = ["dog", "alarm clock", "guitar", "staffordshire bullterrier"]
tokenize = open_clip.get_tokenizer("ViT-B-32")


def create_context(clip, classes=CLASSES, styles=STYLES):
    return PromptContext(clip.text_encoder, "photo", styles, classes, "an image styled", "as a")


def assert_equals_encode_text(clip, reference, classes):
    actual = create_context(clip)(torch.tensor(classes))
    texts = [f"an image styled as a {style}" for style in ["photo", *STYLES]]
    texts += [f"an image styled as a {style} {CLASSES[index]}" for index in classes for style in STYLES]
    packed = torch.cat([actual.source[None], actual.styles, actual.classes.flatten(0, 1)])
    torch.testing.assert_close(packed, reference.encode_text(tokenize(texts)), atol=2e-5, rtol=1e-5)


@pytest.mark.models
@torch.no_grad()
def test_packed_prompts_equal_encode_text_of_the_pretrained_clip():
    weights = download_hub_file(
        "timm/vit_base_patch32_clip_224.openai", "open_clip_model.safetensors", "--weights"
    )
    reference = open_clip.create_model("ViT-B-32-quickgelu", pretrained=weights).eval()
    assert_equals_encode_text(Clip("ViT-B-32-quickgelu", "openai", FP32), reference, [3, 0, 1])


@pytest.mark.parametrize("tokens_per_pass", [768, 30, 1])
def test_packed_prompts_equal_encode_text_for_any_pass_size(tiny_clip, monkeypatch, tokens_per_pass):
    monkeypatch.setattr(context_module, "MAX_CLASS_TOKENS_PER_PASS", tokens_per_pass)
    clip = Clip(tiny_clip, "", FP32)
    assert_equals_encode_text(clip, clip.model, [2, 0, 3, 3, 1])


def test_phrases_equal_encode_text(tiny_clip):
    clip = Clip(tiny_clip, "", FP32)
    suffixes = ["dog", "very " * 100 + "long", "alarm clock"]
    expected = clip.model.encode_text(
        tokenize([f"a photo of {suffix}" for suffix in suffixes]), normalize=True
    )
    torch.testing.assert_close(clip.text_encoder.embed_phrases("a photo of", suffixes), expected)


def test_prompt_has_gradients_only_for_its_domain_context_and_the_shared_one(tiny_clip):
    context = create_context(Clip(tiny_clip, "", FP32))
    context(torch.tensor([0, 1])).classes[1, 2].sum().backward()
    assert context.specific.grad.flatten(1).any(1).tolist() == [False, False, True]
    assert context.shared.grad.any()


def test_truncated_class_name_keeps_its_end_token(tiny_clip):
    clip = Clip(tiny_clip, "", FP32)
    actual = create_context(clip, ["dog", "cat " * 200])(torch.tensor([1])).classes[0, 0]
    expected = clip.model.encode_text(tokenize("an image styled as a sketch " + "cat " * 16))[0]
    torch.testing.assert_close(actual, expected)


def test_style_longer_than_the_context_is_rejected(tiny_clip):
    with pytest.raises(PromeaError, match="77 tokens"):
        create_context(Clip(tiny_clip, "", FP32), styles=["very " * 80])


def test_diversity_loss_is_the_negative_mean_kl_divergence():
    source = torch.tensor([0.5, 0.5]).log() * 2
    styles = torch.tensor([[0.9, 0.1], [0.5, 0.5]]).log() * 2
    # KL((0.9, 0.1) || (0.5, 0.5)) = 0.9 ln 1.8 + 0.1 ln 0.2 = 0.368064
    assert compute_diversity_loss(PromptEmbeddings(source, styles, styles), 2).item() == pytest.approx(
        -0.368064 / 2, abs=1e-6
    )
