"""Class names that exceed a prompt's token limit."""

import pytest

from promea.config.settings import RuntimeConfig
from promea.errors import PromeaError
from promea.prompts.clip import Clip
from promea.prompts.context import PromptContext
from promea.prompts.text_embeddings import embed_names
from promea.runtime.device import create_device_context


@pytest.fixture(scope="module")
def clip(tiny_clip):
    return Clip(tiny_clip, "openai", create_device_context(RuntimeConfig(device="cpu", precision="fp32")))


def create_context(clip, names):
    return PromptContext(
        clip.text_encoder, "photo", ["sketch", "cartoon"], names, "an image", "in the style of"
    )


def test_names_with_a_long_common_prefix_get_different_prompts(clip):
    context = create_context(clip, ["very " * 20 + "cat", "very " * 20 + "dog"])
    assert context.class_lengths.tolist() == [22, 22]
    assert not context.class_tokens[0].equal(context.class_tokens[1])


@pytest.mark.parametrize("encode", [create_context, embed_names])
def test_truncated_names_are_reported_and_merged_names_are_rejected(clip, encode, caplog):
    encode(clip, ["cat" + " very" * 80, "dog"])
    (message,) = caplog.messages
    assert "'cat very" in message and "dog" not in message
    with pytest.raises(PromeaError, match=r"very cat.*very dog.*--class-map"):
        encode(clip, ["very " * 80 + "cat", "very " * 80 + "dog"])
