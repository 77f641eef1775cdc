"""The logit lens, with answer writers and context abidance."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from patchlens import Listed, Model, PatchlensError, Prompt, Results, Row, Run, View, example_ids, option, required
from patchlens_plugins.common.decoding import decode_answers
from patchlens_plugins.interventions.knockout import UnderKnockout

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SITES = ("embed", "resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out", "result")


class Reading(Row):
    """An activation as the unembedding reads it."""

    table = "logit_lens"
    example_id: str
    site: str
    layer: int
    head: int | None
    position: str
    token_index: int
    top_token: str = required("The token with the largest logit.")
    top_prob: float = required("Its probability.")
    top_tokens: list[str] | None = required("The `top_k` tokens, best first, if more than one was asked for.")
    answer_prob: float | None = required("The probability of the answer's first token.")
    answer_rank: int | None = required("How many other tokens beat or tie the answer: 0 if it is the top token.")


class Abidance(Row):
    """How often a head's top token follows the current token somewhere in the prompt."""

    table = "context_abidance"
    example_id: str
    layer: int
    head: int
    tokens: int = required("Tokens looked at.")
    abiding: int = required("Those for which (token, the head's top token) is a bigram of the prompt.")


class LogitLens(UnderKnockout):
    """Read the residual stream, sublayers or single heads (`site=result`) through the final norm and unembedding."""

    site: Listed[str] = option(("resid_post",), f"One or more of {', '.join(_SITES)}.", min_length=1)
    positions: Listed[str] = option(("last",), "Where to read. Each token gets its own rows.", min_length=1)
    norm: bool = option(True, "Apply the final norm, with each vector's own statistics.")
    top_k: int = option(1, "How many top tokens to keep.", ge=1, le=100)
    abidance: bool = option(False, "Also score each head's context abidance.")
    abidance_spans: Listed[str] = option(
        (), "Over which tokens. Default: `question` and `generated` if the task has them, else all."
    )

    joins_chunks = True
    tables = (Reading, Abidance)
    views = (
        View(
            "logit_lens_summary",
            "The answer's mean probability and rank, per subset. Positions of several tokens stay apart by token.",
            """SELECT run_id, subset, site, layer, head, position,
                CASE WHEN several THEN l.token_index END AS token_index, count(*) AS n,
                avg(answer_prob) AS answer_prob, median(answer_rank) AS median_rank,
                avg((answer_rank = 0)::INT) AS top_share
            FROM logit_lens l JOIN examples USING (run_id, example_id)
            JOIN (SELECT run_id, position, count(DISTINCT (example_id, token_index)) > count(DISTINCT example_id) AS
            several
                  FROM logit_lens GROUP BY ALL) USING (run_id, position)
            GROUP BY ALL""",
            top_share="Share of examples in which the answer is the top token.",
        ),
        View(
            "answer_writers",
            "Heads whose result at the last token has the answer as its top token.",
            """SELECT run_id, example_id, subset, layer, head, answer_prob FROM logit_lens
            JOIN examples USING (run_id, example_id)
            WHERE site = 'result' AND position = 'last' AND answer_rank = 0""",
        ),
        View(
            "context_abidance_summary",
            "Each head's context abidance, per subset.",
            """SELECT run_id, subset, layer, head, count(*) AS n, sum(abiding) / nullif(sum(a.tokens), 0) AS abidance
            FROM context_abidance a JOIN examples USING (run_id, example_id) GROUP BY ALL""",
            abidance="The share of tokens that abide.",
        ),
    )
    headline = """SELECT * EXCLUDE (run_id) FROM logit_lens_summary WHERE run_id = $run
        ORDER BY answer_prob DESC, layer DESC LIMIT 10"""

    def unused_options(self) -> Mapping[str, str]:
        return {**super().unused_options(), **({} if self.abidance else {"abidance_spans": "abidance=true"})}

    def run(self, model: Model, prompts: list[Prompt]) -> Results:
        if wrong := [site for site in self.site if site not in _SITES]:
            raise PatchlensError(f"The lens cannot read {wrong[0]}. Use one of {', '.join(_SITES)}.")
        sites = list(dict.fromkeys(self.site))
        for position in dict.fromkeys(self.positions):
            wanted = [prompt.positions("all" if position == "each" else position) for prompt in prompts]
            for examples, at, found in model.stream(prompts, sites, wanted):
                for site, x in zip(sites, found, strict=True):
                    yield from self._decode(model, [prompts[e] for e in examples], site, position, at, x)
        if self.abidance:
            yield from self._abidance(model, prompts)

    def _decode(
        self, model: Model, prompts: list[Prompt], site: str, position: str, at: Any, x: torch.Tensor
    ) -> Results:
        x = x if site == "result" else x[:, :, :, None]  # [example, layer, position, head, d_model]
        found = decode_answers(model, x, prompts, k=self.top_k, norm=self.norm)
        unknown = x.new_tensor([0.0 if prompt.right_answers else torch.nan for prompt in prompts]).view(-1, 1, 1, 1)
        texts = np.array(model.token_texts(found.top.flatten().tolist()), dtype=object).reshape(-1, found.top.shape[-1])
        e, layer, p, head = np.indices(x.shape[:-1]).reshape(4, -1)
        yield Reading.columns(
            example_id=example_ids(prompts)[e],
            site=site,
            layer=layer,
            head=head if site == "result" else None,
            position=position,
            token_index=np.array(at)[e, p],
            top_token=texts[:, 0],
            top_prob=found.top_logprob.exp().flatten(),
            top_tokens=texts if self.top_k > 1 else None,
            answer_prob=(found.logprob.exp() + unknown).flatten(),
            answer_rank=(found.rank + unknown).flatten(),
        )

    def _abidance(self, model: Model, prompts: list[Prompt]) -> Results:
        """A token that several examples share is decoded once, against the bigrams of all of them."""
        keys = model.token_keys(prompts)
        users: dict[object, list[tuple[int, set[int]]]] = defaultdict(list)
        wanted: list[list[int]] = [[] for _ in prompts]
        totals = [0] * len(prompts)
        for e, prompt in sorted(enumerate(prompts), key=lambda pair: -len(pair[1].tokens)):
            follows = defaultdict(set)
            for token, following in pairwise(prompt.tokens):
                if following < model.adapter.head.out_features:
                    follows[token].add(following)
            spans = (
                self.abidance_spans or [name for name in ("question", "generated") if name in prompt.spans] or ["all"]
            )
            for position in sorted({position for span in spans for position in prompt.positions(span)}):
                totals[e] += 1
                if successors := follows[prompt.tokens[position]]:
                    wanted[e] += [] if users[keys[e][position]] else [position]
                    users[keys[e][position]].append((e, successors))
        counts = np.zeros((len(prompts), model.n_layers, model.n_heads), int)
        for examples, at, (results,) in model.stream(prompts, "result", wanted):
            sharing = [
                users[keys[e][position]] for e, positions in zip(examples, at, strict=True) for position in positions
            ]
            options = [sorted(set().union(*(successors for _, successors in group))) for group in sharing]
            width = max(map(len, options))
            candidates = torch.tensor([tokens + tokens[:1] * (width - len(tokens)) for tokens in options])
            tops = model.top_among(results.transpose(1, 2).flatten(0, 1), candidates[:, None, None], norm=self.norm)
            for top, group in zip(tops.cpu().numpy(), sharing, strict=True):
                for e, successors in group:
                    counts[e] += np.isin(top, list(successors))
        layer, head = np.indices(counts.shape[1:])
        totals_by_example = np.array(totals)[:, None, None]
        yield Abidance.columns(
            example_id=example_ids(prompts, 3), layer=layer, head=head, tokens=totals_by_example, abiding=counts
        )

    @staticmethod
    def plot(run: Run, figure: Figure) -> None:
        from patchlens.figures import facets, heatmaps, lines

        summary, value = run.frame("logit_lens_summary"), "answer_prob"
        if summary[value].null_count() == summary.height:
            summary, value = run.sql("SELECT *, NULL AS subset FROM logit_lens WHERE run_id = $run"), "top_prob"
        if "result" in run.params["site"]:
            heatmaps(summary.drop_nulls("head"), figure, "head", "layer", value, "subset", "position")
        elif summary["token_index"].n_unique() > 1 and run.params["positions"] != ["last"]:
            heatmaps(summary.drop_nulls("token_index"), figure, "token_index", "layer", value, "subset", "site")
        else:
            for panel, part in facets(summary, figure, "subset", "position", size=(2.6, 2.2), sharey=True):
                lines(panel, part, "layer", value, "site")
