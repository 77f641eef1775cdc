"""Direct logit attribution."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from patchlens import Method, Model, Prompt, Results, Row, Run, View, example_ids, option, required
from patchlens_plugins.decoding import answers_of
from patchlens_plugins.reading import read_in_parts

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Share(Row):
    """One part's direct share of the answer's logit. An example's shares add up to that logit."""

    table = "logit_attribution"
    example_id: str
    site: str = required(
        "embed, result (a head), attn_bias, mlp_out, bias (of the final norm and unembedding) or softcap."
    )
    layer: int | None
    head: int | None
    share: float = required("In logits.")


class LogitAttribution(Method):
    """Split the answer's logit among all that writes to the last token, with the final norm held at its scale."""

    difference: bool = option(False, "Split the answer's logit less the wrong answer's.")

    tables = (Share,)
    views = (
        View(
            "logit_attribution_summary",
            "Each part's mean share, per subset.",
            """SELECT run_id, subset, site, layer, head, count(*) AS n, avg(share) AS mean,
                stddev_samp(share) / sqrt(count(*)) AS stderr
            FROM logit_attribution JOIN examples USING (run_id, example_id) GROUP BY ALL""",
        ),
    )
    headline = (
        "SELECT * EXCLUDE (run_id) FROM logit_attribution_summary WHERE run_id = $run ORDER BY abs(mean) DESC LIMIT 10"
    )

    def run(self, model: Model, prompts: list[Prompt]) -> Results:
        sites = ["resid_pre", "resid_post", "result", "attn_out", *({"mlp_out"} & model.sites.keys())]
        last = [prompt.positions("last") for prompt in prompts]
        for examples, _, found in read_in_parts(model, prompts, last, sites, lambda *_: []):
            yield from self._split(model, [prompts[e] for e in examples], *(x[:, :, 0] for x in found))

    def _split(self, model: Model, prompts: list[Prompt], *found: torch.Tensor) -> Results:
        pre, post, heads, attention, *mlp = found
        wrong = [answers_of(prompts, "wrong_answer")] if self.difference else []
        adapter, tokens, final = model.adapter, torch.stack([answers_of(prompts), *wrong], 1), post[:, -1]
        columns = model.weight("W_U")[tokens].float() * adapter.logit_scale  # [example, token, d_model]
        signs = columns.new_tensor([1.0, -1.0][: tokens.shape[1]])

        parts = {"embed": pre[:, :1, None], "result": heads, "attn_bias": (attention - heads.sum(2))[:, :, None]}
        if mlp:
            parts["mlp_out"] = mlp[0][:, :, None]
        scaled = model.normalize(torch.cat([x.flatten(1, 2) for x in parts.values()], 1), final[:, None])
        pieces = (scaled @ columns.mT).split([x.shape[1] * x.shape[2] for x in parts.values()], 1)
        shares = {site: piece.unflatten(1, parts[site].shape[1:3]) for site, piece in zip(parts, pieces, strict=True)}
        bias = columns @ model.normalize(torch.zeros_like(final[0]))
        if adapter.head.bias is not None:
            bias += adapter.head.bias.detach()[tokens] * adapter.logit_scale
        shares["bias"] = bias[:, None, None]
        if cap := adapter.logit_cap:
            total = torch.stack([share.sum((1, 2), keepdim=True) for share in shares.values()]).sum(0)
            shares["softcap"] = torch.tanh(total / cap) * cap - total
        for site, share in shares.items():
            yield Share.columns(
                example_id=example_ids(prompts, 3),
                site=site,
                layer=torch.arange(model.n_layers)[:, None] if site in ("result", "attn_bias", "mlp_out") else None,
                head=torch.arange(model.n_heads) if site == "result" else None,
                share=share @ signs,
            )

    @staticmethod
    def plot(run: Run, figure: Figure) -> None:
        from patchlens.figures import heatmaps

        query = """SELECT subset, layer, coalesce(head::VARCHAR, 'MLP') AS part, mean AS share
            FROM logit_attribution_summary WHERE run_id = $run AND site IN ('result', 'mlp_out')"""
        heatmaps(run.sql(query), figure, "part", "layer", "share", "subset")
