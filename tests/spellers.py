"""Small tokenizers of the kinds that real models have, trained on the spot."""

import json
from functools import cache

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import LlamaTokenizer, PreTrainedTokenizerFast

import patchlens
from patchlens.testing import tiny_model

WORDS = ["the", "is", "Paris", "New", "York", "Delhi", "return", "def", "dish", "unhappy", "four", "of", "Capital"]
MARKS = ["f():", "):\n", ":", ".", "'t", "%", "-", "(", '"', "16", "40", "1640", "7"]
SCRIPTS = ["é", "東京", "กรุงเทพ", "서울", "Москва", "🙂", "𝔘"]
SPACES = [" ", "  ", "\n", "\n\n", "\n    ", "\t", "\r\n", "\u00a0", "\u3000"]
_CORPUS = [f"{a}{space}{b}" for a in WORDS + MARKS for b in WORDS + MARKS[:5] for space in (" ", "\n", "\n    ")]
_CORPUS += ["東京 é 1640"] * 20
KINDS = ["gpt2", "neox", "llama3", "llama2"]


@cache
def tokenizer(kind):
    if kind == "llama2":
        return _sentencepiece()
    made = Tokenizer(models.BPE())
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if kind == "llama3":  # Digits stand alone, and punctuation takes the line breaks after it.
        pieces = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+(?!\S)|\s+"), "isolated")
        made.pre_tokenizer = pre_tokenizers.Sequence([pieces, pre_tokenizers.ByteLevel(False, use_regex=False)])
    made.post_processor = processors.ByteLevel(trim_offsets=kind == "neox")
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    made.train_from_iterator(_CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    return PreTrainedTokenizerFast(tokenizer_object=made)


def _sentencepiece():
    """Llama-2's: a space before the text, bytes for unknown characters, and digits that stand alone."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), pre_tokenizers.Digits(True)])
    specials = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    lines = [line for text in _CORPUS for line in text.split("\n")] + ["(is"]
    trained.train_from_iterator(lines, trainers.BpeTrainer(special_tokens=specials, show_progress=False))
    found = json.loads(trained.to_str())["model"]
    return LlamaTokenizer(vocab=found["vocab"], merges=[tuple(pair) for pair in found["merges"]], add_bos_token=True)


@cache
def model(kind):
    return patchlens.load(tiny_model(vocab_size=len(tokenizer(kind))), tokenizer=tokenizer(kind))
