"""A SigLIP model's text tower: class names as vectors in the space of its image features."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import batched
from pathlib import Path
from typing import override

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn import functional

from potstill.errors import BadInput, suggest
from potstill.host import quiet_transformers
from potstill.models.backbones import load_transformers_model
from potstill.models.classifier import Heads
from potstill.models.sources import FolderSource, Source, fetch
from potstill.spec import Head, name_key
from potstill.store import Store

Words = Mapping[str, Sequence[str]]
"""Per class, what to say in place of its name."""

_TEMPLATES = ("a photo of a {}.", "this is a photo of {}.", "{}")
_TEXTS_AT_ONCE = 16


def has_text_tower(source: Source) -> bool:
    """Whether it is a whole SigLIP model with a tokenizer."""
    if not isinstance(source, FolderSource):
        return False
    # A model on the hub has its tokenizer there, and a folder must hold one.
    has_tokenizer = not Path(source.name).is_dir() or (source.folder / "tokenizer_config.json").exists()
    return has_tokenizer and json.loads((source.folder / "config.json").read_text()).get("model_type") == "siglip"


def class_vectors(source: Source, head: Head, words: Words, store: Store) -> np.ndarray:
    """Per class, the mean of its texts' unit vectors. The dot product of two is their mean cosine similarity."""
    if not (isinstance(source, FolderSource) and has_text_tower(source)):
        raise BadInput(f"{source.name} has no text tower with a tokenizer. Use a whole SigLIP model.")
    for name in words:
        if name_key(name) not in head.positions():
            raise BadInput(
                f"heads.{head.name}.words names {name!r}, which is not one of the classes. "
                f"{suggest(name, head.classes)}"
            )
    given = {name_key(name): phrases for name, phrases in words.items()}
    phrases = [given.get(name_key(name)) or [name.replace("_", " ")] for name in head.classes]
    texts = [
        [template.format(phrase).lower() for phrase in of_class for template in _TEMPLATES] for of_class in phrases
    ]
    vectors = _embed(source, [text for of_class in texts for text in of_class], store)
    by_class = np.split(vectors, np.cumsum([len(of_class) for of_class in texts])[:-1])
    return np.stack([of_class.mean(axis=0) for of_class in by_class])


class ZeroShotHeads(Heads):
    """SigLIP's own scores: the scaled and shifted cosine similarity of an image and a class's texts."""

    def __init__(self, source: Source, heads: Sequence[Head], words: Mapping[str, Words], store: Store) -> None:
        vectors = [torch.from_numpy(class_vectors(source, head, words.get(head.name, {}), store)) for head in heads]
        super().__init__(heads, vectors[0].shape[1])
        scale, bias = (_scalar(source, name) for name in ("logit_scale", "logit_bias"))
        for layer, of_head in zip(self.layers, vectors, strict=True):
            weight = scale.exp() * functional.normalize(of_head)
            layer.load_state_dict({"weight": weight, "bias": bias.expand(len(weight))})

    @override
    def forward(self, features: Tensor) -> dict[str, Tensor]:
        return super().forward(functional.normalize(features.float()))

    def weights(self) -> dict[str, np.ndarray]:
        """Per head, the weights for features of length 1."""
        layers = zip(self.specs, self.layers, strict=True)
        return {head.name: layer.get_parameter("weight").detach().numpy() for head, layer in layers}


def _scalar(source: Source, name: str) -> Tensor:
    for path in fetch(source.name).folder.glob("*.safetensors"):
        with safe_open(path, "pt") as weights:
            if name in weights.keys():  # noqa: SIM118
                return weights.get_tensor(name).float().flatten()
    raise BadInput(f"{source.name} has no weights for {name}. Save the model whole.")


def _embed(source: FolderSource, texts: list[str], store: Store) -> np.ndarray:
    source = fetch(source.name, tokenizer=True)

    def compute(missing: np.ndarray) -> Iterator[np.ndarray]:
        import transformers

        with quiet_transformers():
            tokenizer = transformers.AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False)
            tower = load_transformers_model(transformers.SiglipTextModel, source.folder)
        length = tower.config.max_position_embeddings
        for batch in batched((texts[at] for at in missing), _TEXTS_AT_ONCE):
            # The tower was trained on padded texts, and reads its answer from the last position.
            ids = tokenizer(list(batch), padding="max_length", max_length=length, truncation=True, return_tensors="pt")
            with torch.no_grad():
                vectors = functional.normalize(tower(input_ids=ids.input_ids).pooler_output)
            yield vectors.numpy()

    ids = [hashlib.sha256(text.encode()).hexdigest()[:32] for text in texts]
    return store.rows("texts", source.text_key, ids, compute, "Reading class names")[:]
