"""Checks that an adapter's sites mean what their names say."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from patchlens.contracts.adapter import Adapter
from patchlens.engine.audit import tolerance
from patchlens.engine.edits import Edit, Read
from patchlens.engine.model import Model
from patchlens.engine.tap import Tap
from patchlens.errors import PatchlensError


@dataclass(frozen=True)
class Check:
    """`problem` says what went wrong, and `sites` cannot be trusted if it did. With no sites, nothing can."""

    name: str
    problem: str | None
    sites: tuple[str, ...] = ()


_REPLAY = "replay equals plain passes"


def verify(adapter: Adapter, *, lens_only: bool = False) -> Adapter:
    """For a model of unknown make: withdraw the sites, or the replay, that fail a check. Refuse it if nothing holds."""
    for check in islice(check_adapter(adapter), 1 if lens_only else None):
        if check.problem and check.name == _REPLAY:
            adapter.replay_limit = 0
        elif check.problem and (not check.sites or "resid_post" in check.sites):
            kind = type(adapter.module).__name__
            raise PatchlensError(f"{kind} cannot be run, since the check that {check.name} failed: {check.problem}.")
        elif check.problem:
            for site in check.sites:
                adapter.sites.pop(site, None)
    return adapter


def check_adapter(adapter: Adapter) -> Iterator[Check]:
    """Run each check on a few random tokens."""
    model, sites, last = Model(adapter), adapter.sites, adapter.n_layers - 1
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(adapter.vocabulary, (2, min(adapter.context, 7)), generator=generator)
    prompts, limit = model.tokenize(tokens.tolist()), adapter.replay_limit

    def same(ours: Tensor, theirs: Tensor) -> str | None:
        error = float((ours - theirs).abs().max())
        return None if error <= tolerance(adapter.dtype) * float(theirs.abs().max()) else f"differs by {error:.3g}"

    def read(*names: str) -> list[Tensor]:
        return [part.values for part in model.read_many(prompts, [Read(name, "all") for name in names])]

    def lens() -> str | None:
        with adapter.active(), torch.no_grad():
            logits = adapter.forward(tokens.to(adapter.device), Tap(adapter))
        return same(model.unembed(read("resid_post")[0][:, last]), logits.float().to(adapter.device))

    def stream() -> str | None:
        pre, post = read("resid_pre", "resid_post")
        return same(pre[:, 1:], post[:, :-1]) if last else None

    def residual() -> str | None:
        pre, attention, post, *mlp = read("resid_pre", "attn_out", "resid_post", *{"mlp_out"} & sites.keys())
        return same(sum(mlp, pre + attention) - pre, post - pre)

    def middle() -> str | None:
        pre, attention, mid = read("resid_pre", "attn_out", "resid_mid")
        return same(pre + attention, mid)

    def heads() -> str | None:
        result, attention = read("result", "attn_out")
        bias = (attention - result.sum(3))[:1, :, :1]
        return same(result.sum(3) + bias, attention)

    def mixing() -> str | None:
        pattern, v, z = read("pattern", "v", "z")
        return same(torch.einsum("elqhk,elkhd->elqhd", pattern, v.repeat_interleave(z.shape[3] // v.shape[3], 3)), z)

    def edits(site: str) -> str | None:
        own = model.read(prompts, site, "all")
        final = Read("resid_post", "last", [last])
        variants = [Edit(site, at="all", value=own), Edit(site, at="all")]
        base, kept, zeroed = (x.values for (x,) in model.read_variants(prompts, variants, [final]))
        return "zeroing it changes nothing" if torch.allclose(zeroed, kept, 1e-6, 0) else same(kept, base)

    def replay() -> str | None:
        variants = [Edit(site, model.layers(site)[-1] // 2, at=at) for site in sites for at in (2, "last")]
        found = []
        for adapter.replay_limit in (limit, 0):
            reads = model.read_variants(prompts, variants, [Read("resid_post", "last", [last])])
            found.append(model.unembed(torch.stack([x.values for (x,) in reads])))
        return same(*found)

    checks: list[tuple[str, Callable[[], str | None], tuple[str, ...], set[str]]] = [
        ("the last layer's lens equals the output", lens, (), set()),
        ("each layer reads what the one below wrote", stream, (), set()),
        ("resid_pre + attn_out + mlp_out = resid_post", residual, ("attn_out", "mlp_out", "result"), {"attn_out"}),
        ("resid_pre + attn_out = resid_mid", middle, ("resid_mid",), {"resid_mid", "attn_out"}),
        ("the heads' results and a bias give attn_out", heads, ("result",), {"result", "attn_out"}),
        ("pattern times v gives z", mixing, ("pattern", "v"), {"pattern", "v", "z"}),
    ]
    for site in sites:
        checks.append((f"edits of {site} take effect", lambda site=site: edits(site), (site,), {site}))  # type: ignore[misc]
    if limit:
        checks.append((_REPLAY, replay, (), set()))
    for name, check, at_stake, needs in checks:
        if needs <= sites.keys():
            adapter.replay_limit = 0
            try:
                problem = check()
            except Exception as error:
                problem = f"{type(error).__name__}: {error}"
            finally:
                adapter.replay_limit = limit
            yield Check(name, problem, at_stake)
