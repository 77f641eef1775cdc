"""Direct logit attribution."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from patchlens import (
    Example,
    Method,
    Model,
    PatchlensError,
    Prompt,
    Results,
    Row,
    Run,
    View,
    example_ids,
    option,
    required,
)
from patchlens_plugins.common.decoding import answers_of
from patchlens_plugins.common.intervals import Count, Mean, summary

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

    joins_chunks = True
    tables = (Share,)
    views = (
        View(
            "logit_attribution_summary",
            "Each part's mean share, per subset.",
            summary("logit_attribution", "site, layer, head", Count("n"), Mean("mean", "share", stderr="stderr")),
        ),
    )
    headline = (
        "SELECT * EXCLUDE (run_id) FROM logit_attribution_summary WHERE run_id = $run ORDER BY abs(mean) DESC LIMIT 10"
    )

    def prompts_for(self, model: Model, examples: Iterable[Example | Prompt]) -> list[Prompt]:
        """A difference is taken where the two answers part."""
        prompts = model.tokenize(examples)
        return [prompt.contrasted for prompt in prompts] if self.difference else prompts

    def run(self, model: Model, prompts: list[Prompt]) -> Results:
        optional = [site for site in ("z", "mlp_out") if site in model.sites]
        sites = ["resid_pre", "resid_post", "result", *optional]
        for examples, _, found in model.stream(prompts, sites):
            reads = {site: x[:, :, 0] for site, x in zip(sites, found, strict=True)}
            yield from self._split(model, [prompts[e] for e in examples], reads)

    def _split(self, model: Model, prompts: list[Prompt], reads: dict[str, Tensor]) -> Results:
        wrong = [answers_of(prompts, "wrong_answer")] if self.difference else []
        tokens = torch.stack([answers_of(prompts), *wrong], 1)
        adapter, head, stream = model.adapter, model.adapter.head, reads["resid_post"]
        final = stream[:, -1]
        columns = head.weight.detach()[tokens].to(final) * adapter.logit_scale  # [example, token, d_model]
        signs = columns.new_tensor([1.0, -1.0][: tokens.shape[1]])

        parts = _writers(model, reads)
        vectors = torch.cat([*(x.flatten(1, 2) for x in parts.values()), stream], 1)
        scaled = model.normalize(vectors, final[:, None])
        sizes = [x.shape[1] * x.shape[2] for x in parts.values()]
        pieces = (scaled[:, : sum(sizes)] @ columns.mT).split(sizes, 1)
        # Each is [example, layer, head, token].
        shares = {site: piece.unflatten(1, parts[site].shape[1:3]) for site, piece in zip(parts, pieces, strict=True)}
        bias = columns @ model.normalize(torch.zeros_like(final[0]))
        if head.bias is not None:
            bias += head.bias.detach()[tokens].to(final) * adapter.logit_scale
        shares["bias"] = bias[:, None, None]
        total = torch.stack([share.sum((1, 2)) for share in shares.values()]).sum(0)
        if cap := adapter.logit_cap:
            capped = torch.tanh(total / cap) * cap
            shares["softcap"], total = (capped - total)[:, None, None], capped
        # The model rounds every entry of every part, and of the residual after every layer. Such errors add in squares.
        size = (scaled.square().sum(1, keepdim=True) * columns.square()).sum(-1).sqrt() + bias.abs()
        _check_total(prompts, total, model.unembed(final, tokens), size * _rounding(adapter.dtype))

        for site, share in shares.items():
            yield Share.columns(
                example_id=example_ids(prompts, 3),
                site=site,
                layer=torch.arange(model.n_layers)[:, None] if site in ("result", "attn_bias", "mlp_out") else None,
                head=torch.arange(share.shape[2]) if site == "result" else None,
                share=share @ signs,
            )

    @staticmethod
    def plot(run: Run, figure: Figure) -> None:
        from patchlens.figures import heatmaps

        query = """SELECT subset, layer, coalesce(head::VARCHAR, 'MLP') AS part, mean AS share
            FROM logit_attribution_summary WHERE run_id = $run AND site IN ('result', 'mlp_out')"""
        heatmaps(run.sql(query), figure, "part", "layer", "share", "subset")


def _writers(model: Model, reads: dict[str, Tensor]) -> dict[str, Tensor]:
    """All that is added to the residual, each as [example, layer, head, d_model]."""
    parts = {"embed": reads["resid_pre"][:, :1, None], "result": reads["result"]}
    if "z" in reads:
        biases = [model.adapter.attention_bias(layer, z).to(z) for layer, z in enumerate(reads["z"].unbind(1))]
        parts["attn_bias"] = torch.stack(biases, 1)[:, :, None]
    if "mlp_out" in reads:
        parts["mlp_out"] = reads["mlp_out"][:, :, None]
    return parts


def _rounding(dtype: torch.dtype) -> float:
    """How far the total may be off, as a share of the size of its terms."""
    allowed = max(4 * torch.finfo(dtype).eps, 1e-4)
    if any(
        backend.matmul.fp32_precision in ("tf32", "bf16") for backend in (torch.backends.cuda, torch.backends.mkldnn)
    ):
        return max(allowed, 4 * torch.finfo(torch.bfloat16).eps)  # Products in float32 may then keep as few digits.
    return allowed


def _check_total(prompts: list[Prompt], total: Tensor, logits: Tensor, allowed: Tensor) -> None:
    """All are [example, token]."""
    for example, token in ((total - logits).abs() > allowed).nonzero().tolist():
        raise PatchlensError(
            f"The shares of example {prompts[example].id!r} add up to {float(total[example, token]):.4g}, and its "
            f"logit is {float(logits[example, token]):.4g}. Something besides the heads and MLPs that this model "
            "offers writes to its residual, such as a hook or a standing edit. "
            "`patchlens check` shows which sites hold."
        )
