"""Tiny random models of any Hugging Face architecture, and a task for them. Nothing is downloaded."""

import os
import string
from itertools import product
from typing import Any

import torch

_PLACES = {"France": "Paris", "Italy": "Rome", "Spain": "Madrid", "Japan": "Tokyo"}
_OPENINGS = ("The capital of {} is", "We know that the capital of {} is", "We know {} and its capital")
# Twelve pairs in three lengths, with a span `subject` and a tag `region`.
ROWS = [
    {
        "prompt": opening.format(country),
        "answer": _PLACES[country],
        "corrupt_prompt": opening.format(other),
        "wrong_answer": _PLACES[other],
        "span_subject": country,
        "region": "west" if country in ("France", "Spain") else "east",
    }
    for opening, (country, other) in product(_OPENINGS, zip(_PLACES, [*list(_PLACES)[1:], "France"], strict=True))
]


def tiny_tokenizer(text: str = "", *, start_token: bool = True) -> Any:
    """A byte-level tokenizer in which each word of `text`, and of `ROWS`, is one token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False)
    corpus = [text, " " + " ".join(string.ascii_letters), *(f"{row['prompt']} {row['answer']}" for row in ROWS)]
    tokenizer.train_from_iterator(corpus, trainer)
    if start_token:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def tiny_model(family: str = "llama", *, seed: int = 0, **settings: Any) -> Any:
    """Three layers of four heads, with grouped queries and a window of five tokens where the family has them."""
    from transformers import AutoConfig, AutoModelForCausalLM

    wanted = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "vocab_size": 512}
    wanted |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 2048}
    wanted |= {"sliding_window": 5, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}  # type: ignore[dict-item]
    defaults = AutoConfig.for_model(family)
    known = {name: value for name, value in wanted.items() if hasattr(defaults, name)}
    if hasattr(defaults, "head_dim") and isinstance(getattr(type(defaults), "head_dim", None), property):
        del known["head_dim"]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **(known | settings))).eval()
        with torch.no_grad():  # Large weights, gains and biases, so that every part matters.
            for parameter in model.parameters():
                parameter.add_(torch.randn_like(parameter) * 0.2)
    return model


def save_tiny_model(folder: str | os.PathLike[str], family: str = "llama", *, text: str = "", **settings: Any) -> str:
    """Write a tiny model with its tokenizer, and return the folder, which works as a model's name."""
    from transformers.utils import logging

    logging.disable_progress_bar()
    tokenizer = tiny_tokenizer(text)
    tiny_model(family, **{"vocab_size": len(tokenizer), **settings}).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return os.fspath(folder)
