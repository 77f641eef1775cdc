"""The model sees the user's text."""

import random
from dataclasses import replace

import pytest
import torch

import patchlens
import spellers
from patchlens import Example, PatchlensError
from patchlens.testing import ROWS, save_tiny_model, tiny_model, tiny_tokenizer
from support import close, family_model

each_tokenizer = pytest.mark.parametrize("kind", spellers.KINDS)


def random_text(rng, most):
    pools = [spellers.WORDS, spellers.MARKS, spellers.SCRIPTS, spellers.SPACES, [" "]]
    return "".join(rng.choice(rng.choice(pools)) for _ in range(rng.randint(1, most)))


def spelled(kind, tokens):
    return spellers.tokenizer(kind).decode(tokens, skip_special_tokens=True)


@each_tokenizer
def test_the_scored_tokens_spell_the_prompt_and_the_answer(kind):
    rng, model = random.Random(kind), spellers.model(kind)
    for _ in range(400):
        text = rng.choice(spellers.WORDS) + random_text(rng, 5)
        answer, wrong, separator = random_text(rng, 3), random_text(rng, 3), rng.choice(["", " ", "\n", " -> "])
        bare, prompt, contrast = model.tokenize(
            [text, *(Example("a", text, answer, other, separator=separator) for other in (None, wrong))]
        )
        assert list(bare.tokens) == spellers.tokenizer(kind)(text)["input_ids"]

        def joined(ending, text=text, separator=separator):
            has_space = text[-1].isspace() or ending[0].isspace()
            return text + ("" if separator == " " and has_space else separator) + ending

        assert prompt.answer_tokens and spelled(kind, prompt.tokens + prompt.answer_tokens) == joined(answer)
        assert spelled(kind, prompt.tokens).rstrip() == (text + separator).rstrip()
        assert (contrast.tokens, contrast.answer_tokens) == (prompt.tokens, prompt.answer_tokens)
        fork = contrast.contrasted
        assert spelled(kind, fork.tokens + fork.answer_tokens) == joined(answer)
        assert spelled(kind, fork.tokens + fork.wrong_answers[0]) == joined(wrong)


@each_tokenizer
@pytest.mark.parametrize("answer", ["Paris", "4"])
def test_the_side_on_which_a_space_was_typed_does_not_matter(kind, answer):
    model, pairs = spellers.model(kind), [("Capital:", answer), ("Capital: ", answer), ("Capital:", f" {answer}")]
    prompts = model.tokenize(Example("a", *pair) for pair in pairs)
    assert len({(prompt.tokens, prompt.answer_tokens) for prompt in prompts}) == 1
    assert model.token_texts([prompts[0].answer])[0].strip() == answer


@each_tokenizer
@pytest.mark.parametrize(
    "text, answer, whole",
    [
        ("def double(n):\n    ", "return", "def double(n):\n    return"),
        ("def f():", "\n    return", "def f():\n    return"),
        ("The COVID-", "19", "The COVID-19"),
        ("I don", "'t", "I don't"),
        ("import os\nos.", "path", "import os\nos.path"),
        ("It rained.", "The", "It rained. The"),
        ("100", "%", "100%"),
        ("เมืองหลวงคือ", "กรุงเทพ", "เมืองหลวงคือกรุงเทพ"),
        ("首都は", "東京", "首都は東京"),
        ("수도는", "서울", "수도는 서울"),
        ('He said "', "Paris", 'He said "Paris'),
        ("in Paris", ".", "in Paris."),
        ("7 -", "4", "7 - 4"),
    ],
)
def test_joins(kind, text, answer, whole):
    (prompt,) = spellers.model(kind).tokenize(Example("a", text, answer))
    assert spelled(kind, prompt.tokens + prompt.answer_tokens) == whole


def test_a_trailing_space_is_seen(model):
    with_space, without = model.logits(["1 + 1 = ", "1 + 1 ="])
    assert not torch.allclose(with_space, without, atol=0.1)
    ids = model.adapter.tokenizer("1 + 1 = ", return_tensors="pt")["input_ids"]
    close(with_space, model.adapter.module(ids).logits[0, -1].detach())


@pytest.mark.hub
def test_a_join_that_the_model_finds_absurd_is_not_scored():
    gpt2, mill = patchlens.load("openai-community/gpt2"), "The old mill stood from the year 1624 to the year 16"
    for text, answer, how in ((mill, "40", "without"), ("a,b,", "c", "without"), ("It is a fruit, i.e.", "an", "with")):
        with pytest.raises(PatchlensError, match=f"Example 'a'.*as likely {how} one.*separator"):
            gpt2.score(Example("a", text, answer), "prob")
    assert gpt2.tokenize([Example("a", "The capital of France is", "Paris"), Example("b", "1 2 3", "4")])
    assert gpt2.score(Example("a", mill, "40", separator=""), "prob").item() == pytest.approx(0.033, abs=1e-3)
    assert gpt2.score(Example("a", mill, "40", separator=" "), "prob").item() == pytest.approx(1.6e-7, rel=0.05)
    with pytest.raises(PatchlensError, match="separator"):
        patchlens.run("logit-lens", gpt2, [{"prompt": mill, "answer": "40"}])
    assert patchlens.run("generate", gpt2, [{"prompt": mill, "answer": "40"}], params={"max_tokens": 1})


@pytest.mark.parametrize("kind", ["gpt2", "llama2"])
def test_each_token_has_a_text_of_its_own(kind):
    model = spellers.model(kind)
    texts = model.token_texts(model.tokenize("is is 7(isกข")[0].tokens)
    assert "".join(texts).endswith(r" is 7(is\xe0\xb8\x81\xe0\xb8\x82")
    assert {" is", "is"} <= set(texts) and "" not in texts
    if kind == "llama2":
        ids = spellers.tokenizer(kind).convert_tokens_to_ids(["▁is", "is", "▁"])
        assert model.token_texts(ids) == [" is", "is", " "]
        assert model.decode(ids[:1], continuing=True) == " is"


def chat_model(template):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    return patchlens.load(family_model("llama2"), tokenizer=tokenizer, chat=True)


TURNS = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content TRIM }}</s>{% endfor %}<s>assistant\n\n"


@pytest.mark.parametrize("trim", ["", "| trim"])
def test_a_span_lies_in_the_users_turn(trim):
    model = chat_model(TURNS.replace("TRIM", trim))
    for text, span in (("ant", (0, 3)), ("  user ", (2, 6))):
        (prompt,) = model.tokenize(Example("a", text, spans={"word": span}))
        first, *_, last = prompt.spans["word"]
        assert model.decode(prompt.tokens[:first]).rstrip() == "<s>user"
        assert model.decode(prompt.tokens[first : last + 1]).strip() == text.strip()


def test_a_system_column_is_the_system_turn_and_no_text_is_wrapped_twice():
    model = chat_model(TURNS.replace("TRIM", ""))
    (example,) = patchlens.Lab().task([{"prompt": "Hi", "system": "Be brief"}]).examples()
    wrapped = model.decode(model.tokenize(example)[0].tokens)
    assert wrapped == "<s>system\nBe brief</s><s>user\nHi</s><s>assistant\n"
    with pytest.raises(PatchlensError, match="seems to have the chat template already"):
        model.tokenize(wrapped)
    with pytest.raises(PatchlensError, match="drops its system prompt"):
        chat_model("Q: {{ messages[-1].content }} A:").tokenize(example)


def test_generation_stops_where_transformers_does():
    raw, tokens = tiny_model(), [5, 9, 33]
    free = raw.generate(torch.tensor([tokens]), max_new_tokens=8, do_sample=False)[0, 3:].tolist()
    raw.generation_config.eos_token_id = [1, free[3]]
    wanted = raw.generate(torch.tensor([tokens]), max_new_tokens=8, do_sample=False)[0, 3:].tolist()
    assert len(wanted) < 8 and list(patchlens.load(raw).generate([tokens], 8)[0].tokens) == wanted


def test_the_smallest_temperature_is_greedy(model):
    assert model.generate("We know", 4, temperature=1e-45)[0].tokens == model.generate("We know", 4)[0].tokens


def test_generated_ids_are_refused_by_a_model_with_another_tokenizer(lab):
    written = lab.run("generate", task=ROWS[:2], params={"max_tokens": 2})
    assert lab.run("evaluate", task="generated", task_options={"run": written.run_id}).frame()["correct"].all()
    other = save_tiny_model("other", text=" ".join(spellers.WORDS), vocab_size=2048)
    with pytest.raises(PatchlensError, match="its ids come from another tokenizer"):
        lab.run("evaluate", other, "generated", task_options={"run": written.run_id})


def test_a_dict_is_an_example(model):
    (prompt,), (wanted,) = (
        model.tokenize([{"prompt": "Hi", "answer": "Rome"}]),
        model.tokenize(Example("0", "Hi", "Rome")),
    )
    assert (prompt.example, prompt.tokens, prompt.answer) == (wanted.example, wanted.tokens, wanted.answer)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"prompt": {"text": "hi"}}, "a prompt is text or a list of token ids"),
        ({"prompt": "half \ud83d"}, "half of a character"),
        ({"answer": "\ud83d"}, "half of a character"),
        ({"answer": ""}, "an answer is some text"),
        ({"answer": 1.5}, "an answer is some text"),
        ({"wrong_answer": [10**6]}, "outside the model's vocabulary"),
        ({"spans": {"last": (0, 1)}}, "already names a position"),
    ],
)
def test_what_cannot_be_tokenised_is_named(model, change, message):
    with pytest.raises(PatchlensError, match=f"Example 'odd'.*{message}"):
        model.tokenize(replace(Example("odd", "Hi", "Rome"), **change))
