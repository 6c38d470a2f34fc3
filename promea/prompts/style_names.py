"""Style names by lexical substitution (Arefyev et al. 2020). They depend only on the source's style name.

BERT ranks substitutes for the source's word in six sentences. The two fifths that CLIP puts nearest to
"picture" or to that word are dropped as synonyms, and farthest-point sampling selects among the best of the
rest. A name may happen to be that of a target domain.
"""

import re
from collections.abc import Sequence

import torch
from torch.nn import functional

from promea.errors import PromeaError
from promea.prompts.clip import Clip
from promea.runtime.pretrained import load_with_cache
from promea.utils.progress import log
from promea.utils.storage import compute_cached

CACHE_VERSION = 1  # increment when the same source style would get different names
# Only decides whether a domain's name is a style, as "sketch" is and "amazon" is not.
STYLE_NAME_PATTERN = re.compile(
    r"(photo(graph)?|painting|art|artwork|sketch|drawing|cartoon|clip ?art|comic|anime|illustration"
    r"|render(ing)?|infograph(ic)?|diagram|engraving|watercolou?r|doodle|silhouette|sculpture|poster)(e?s)?"
)
SENTENCE_TEMPLATES = (
    "it was {blank} of a dog.",
    "she made {blank} of a horse.",
    "{blank} of a house hung on the wall.",
    "the book has a {word} or {blank} of each animal.",
    "it is not a {word} but {blank} of a man.",
    "the image looks like {blank} rather than a {word}.",
)
# With equal weights, the few words that follow "an" would dominate the ranking.
ARTICLE_WEIGHTS = {"a": 0.93, "an": 0.07}
SIMILARITY_TEMPERATURE = 0.15
STYLE_PREFIX = "an image styled as a"
# Candidates above this quantile of similarity to "picture" or to the source style count as synonyms.
SYNONYM_QUANTILE = 0.6


def infer_source_style_name(domain_name: str) -> str:
    name = re.sub(r"[\W_]+", " ", domain_name).strip().lower()
    # The full name first, for "clip art"; then its words from the last, for "art painting" or "sketches v2".
    matches = map(STYLE_NAME_PATTERN.fullmatch, (name, *reversed(name.split())))
    return next((match[1] for match in matches if match), "photo")


def generate_style_names(source_style: str, count: int, language_model: str, clip: Clip) -> list[str]:
    def compute_names() -> list[str]:
        log.info("Generating %d style names for %r with %s", count, source_style, language_model)
        candidates = rank_substitutes(source_style, language_model, 8 * count + 16)
        return select_diverse_names(source_style, candidates, count, clip)

    key = [CACHE_VERSION, source_style, count, language_model, clip.cache_key]
    return compute_cached("words", key, compute_names)


@torch.no_grad()
def rank_substitutes(word: str, language_model: str, count: int) -> list[str]:
    """Return words by descending log P(substitute | sentence) + cos(substitute, word) / temperature."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    loaders = transformers.AutoTokenizer, transformers.AutoModelForMaskedLM
    tokenizer, model = load_with_cache(
        lambda **options: [loader.from_pretrained(language_model, **options) for loader in loaders],
        f"the language model {language_model!r}",
        "--language-model",
    )
    blanks = [f"{article} {tokenizer.mask_token}" for article in ARTICLE_WEIGHTS]
    texts = [template.format(blank=blank, word=word) for blank in blanks for template in SENTENCE_TEMPLATES]
    inputs = tokenizer(texts, return_tensors="pt", padding=True)
    logits = model(**inputs).logits[inputs.input_ids == tokenizer.mask_token_id]
    per_article = logits.softmax(-1).unflatten(0, (len(blanks), -1))
    log_likelihood = torch.tensordot(torch.tensor([*ARTICLE_WEIGHTS.values()]), per_article, 1).log().mean(0)

    embeddings = functional.normalize(model.get_input_embeddings().weight, dim=1)
    word_ids = tokenizer(f" {word}", add_special_tokens=False).input_ids
    similarity = embeddings @ functional.normalize(embeddings[word_ids].mean(0), dim=0)
    top_ids = (log_likelihood + similarity / SIMILARITY_TEMPERATURE).argsort(descending=True)[: 4 * count]
    names = dict.fromkeys(tokenizer.decode([token]).strip().lower() for token in top_ids.tolist())
    singular = (name for name in names if name.isalpha() and len(name) > 2 and not re.search("[^s]s$", name))
    return [name for name in singular if name not in word.split()][:count]


def select_diverse_names(source_style: str, candidates: Sequence[str], count: int, clip: Clip) -> list[str]:
    """Drop synonyms, then apply farthest-point sampling in CLIP's space to the top-ranked candidates."""
    embeddings = clip.text_encoder.embed_phrases(STYLE_PREFIX, [source_style, "picture", *candidates]).cpu()
    similarity = (embeddings[2:] @ embeddings[:2].T).amax(1)
    # Farthest-point sampling favors outliers, so it is limited to the top of the ranking.
    pool = (similarity <= similarity.quantile(SYNONYM_QUANTILE)).nonzero()[: count + count // 2, 0]
    if len(pool) < count:
        raise PromeaError(f"found only {len(pool)} of {count} styles for {source_style!r}: pass --styles")
    points, selected = embeddings[2:][pool], []
    max_similarity = points @ embeddings[0]
    for _ in range(count):
        selected.append(int(max_similarity.argmin()))
        max_similarity = torch.maximum(max_similarity, points @ points[selected[-1]])
        max_similarity[selected[-1]] = torch.inf
    return [candidates[int(pool[index])] for index in sorted(selected)]
