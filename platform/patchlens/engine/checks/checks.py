"""Checks that an adapter's sites mean what their names say.

Each compares a site with a value that was found another way, so that none holds by construction.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from patchlens.contracts.adapter import Adapter
from patchlens.engine.budget import is_out_of_memory
from patchlens.engine.checks.sample import Sample
from patchlens.engine.edits import Edit, Read
from patchlens.engine.model import Model
from patchlens.errors import PatchlensError


@dataclass(frozen=True)
class Check:
    """`problem` says what went wrong. If it did, `sites` cannot be trusted, nor can replay if `replay` is set."""

    name: str
    problem: str | None
    sites: tuple[str, ...] = ()
    replay: bool = False

    @property
    def is_fatal(self) -> bool:
        return bool(self.problem) and ("resid_post" in self.sites or not (self.sites or self.replay))


def verify(adapter: Adapter, *, quick: bool = False) -> Adapter:
    """Withdraw the sites, or the replay, that fail a check. Refuse the model if its residual stream does.

    `quick` takes a single pass, which is enough for an architecture that is known.
    """
    for check in check_adapter(adapter, quick=quick):
        if not check.problem:
            continue
        reason = f"the check that {check.name} failed: {check.problem}"
        if check.is_fatal:
            raise PatchlensError(f"{type(adapter.module).__name__} cannot be run, since {reason}.")
        if check.replay:
            adapter.replay_limit = 0
        for site in check.sites:
            if adapter.sites.pop(site, None):
                adapter.withdrawn = {**adapter.withdrawn, site: reason}
    return adapter


def check_adapter(adapter: Adapter, *, quick: bool = False) -> Iterator[Check]:
    """Run each check on a few random tokens. A check is left out once a site that it needs has been withdrawn."""
    sample = Sample(adapter)
    if problem := _problem_of(sample.take):
        yield Check("the model runs", problem)
        return
    checks = _Checks(sample)
    yield from checks.of_one_pass()
    if not quick:
        yield from checks.of_the_architecture()


def _problem_of(check: Callable[[], str | None]) -> str | None:
    try:
        return check()
    except Exception as error:
        if is_out_of_memory(error):  # That is no fault of a site.
            raise PatchlensError("Out of memory while checking the model. Use -M dtype=bfloat16.") from error
        return f"{type(error).__name__}: {error}"


class _Checks:
    def __init__(self, sample: Sample) -> None:
        self.sample, self.adapter, self.model = sample, sample.adapter, Model(sample.adapter)
        self.sites = self.adapter.sites.keys()
        self.prompts = self.model.tokenize(sample.tokens.tolist())
        self.final = Read("resid_post", "last", [self.adapter.n_layers - 1])

    def of_one_pass(self) -> Iterator[Check]:
        sites, observed = self.sites, self.sample.observed
        for site in list(sites):
            yield self._run(f"{site} has its shape in every layer", partial(self._shape, site), site)
        yield self._run("the last layer's lens equals the output", self._lens)
        if self.adapter.replay_limit:
            yield self._run("no token sees a later one", self._causal, "pattern", replay=True)
        if "z" in observed:
            yield self._run("each layer attends once", self._attends, "pattern", replay=True)
        for site in ("q", "k", "v"):
            if site in sites and site in observed:
                yield self._run(f"{site} is what attention receives", partial(self._received, site), site)
        suspects: tuple[str, ...]
        has_middle = False
        if "resid_mid" in sites and "resid_mid" in observed:
            middle = self._run("resid_mid is what the MLP reads", partial(self._received, "resid_mid"), "resid_mid")
            has_middle = not middle.problem
            yield middle
        if {"resid_pre", "attn_out", "resid_mid"} <= sites:
            suspects = ("attn_out", "result") if has_middle else ("resid_mid",)
            yield self._run("resid_pre + attn_out = resid_mid", self._middle, *suspects)
        if {"resid_pre", "attn_out"} <= sites:
            # The sum does not say which of its terms is wrong, unless the MLP's input has vouched for attention.
            suspects = ("mlp_out",) if has_middle else ("mlp_out", "attn_out", "result", "resid_mid")
            yield self._run("resid_pre + attn_out + mlp_out = resid_post", self._residual, *suspects)
        elif "attn_out" in self.adapter.withdrawn and "mlp_out" in sites:
            yield Check("resid_pre + attn_out + mlp_out = resid_post", "attn_out is wrong", ("mlp_out", "result"))
        if {"result", "attn_out"} <= sites:
            yield self._run("the heads' results and attention_bias give attn_out", self._heads, "result")

    def of_the_architecture(self) -> Iterator[Check]:
        sites = self.sites
        yield self._run("the output is the model's own", self._own_output)
        if "resid_pre" in sites:
            yield self._run("each layer reads what the one below wrote", self._stream)
        if "z" in sites and "z" in self.sample.observed:
            yield self._run("z is what attention gives", partial(self._received, "z"), "z", "result")
        if {"pattern", "v", "z"} <= sites:
            yield self._run("pattern times v gives z", self._mixing, "pattern", "v")
        for site in list(sites):
            yield self._run(f"edits of {site} take effect", partial(self._edits, site), site)
        if limit := self.adapter.replay_limit:
            yield self._run("replay equals plain passes", partial(self._replay, limit), replay=True)

    def _run(self, name: str, check: Callable[[], str | None], *sites: str, replay: bool = False) -> Check:
        """Passes are plain ones, unless the check says otherwise."""
        limit, self.adapter.replay_limit = self.adapter.replay_limit, 0
        try:
            with self.sample.precision(), torch.no_grad():
                return Check(name, _problem_of(check), sites, replay)
        finally:
            self.adapter.replay_limit = limit

    def _shape(self, site: str) -> str | None:
        if site in self.sample.errors:
            return self.sample.errors[site]
        tokens, shape = self.sample.tokens.shape, self.adapter.sites[site].shape
        wanted = [*tokens, shape[0], tokens[1]] if site == "pattern" else [*tokens, *shape]
        for layer, x in enumerate(self.sample.layers(site)):
            if x is None:
                return f"layer {layer} does not have it"
            if list(x.shape) != wanted:
                return f"layer {layer} gives {list(x.shape)}, and not {wanted}"
        return None

    def _lens(self) -> str | None:
        # Each vector goes by itself, since the lens must not depend on where in a prompt it stood.
        vectors = self.sample["resid_post"][-1].flatten(0, 1)[:, None]
        return self.sample.differs(self.model.unembed(vectors), self.sample.logits.flatten(0, 1)[:, None])

    def _causal(self) -> str | None:
        # While a pattern is tapped, adapters drop its later keys. So they show there, and not in the residual.
        if "pattern" in self.sites and (self.sample["pattern"].transpose(2, 3).triu(1) > 0).any():
            return "the attention pattern has later keys"
        first = self.sample["resid_post"][:, :, 0]
        return self.sample.differs(first[:, 0], first[:, 1])

    def _attends(self) -> str | None:
        calls = len(self.sample.observed["z"])
        return None if calls == self.adapter.n_layers else f"{self.adapter.n_layers} layers attend {calls} times"

    def _received(self, site: str) -> str | None:
        if not self.sample.observed[site]:
            return "it was never seen there"
        theirs = self.sample.stacked(self.sample.observed[site])
        return self.sample.differs(self.sample[site][:, :, : theirs.shape[2]], theirs)

    def _middle(self) -> str | None:
        return self.sample.differs(self.sample["resid_pre"] + self.sample["attn_out"], self.sample["resid_mid"])

    def _residual(self) -> str | None:
        terms = [self.sample[site] for site in ("resid_pre", "attn_out", "mlp_out") if site in self.sites]
        return self.sample.differs(torch.stack(terms).sum(0), self.sample["resid_post"])

    def _heads(self) -> str | None:
        total = self.sample["result"].sum(3)
        if "z" in self.sites:
            total += self.sample.stacked(self.adapter.attention_bias(*pair) for pair in enumerate(self.sample["z"]))
        return self.sample.differs(total, self.sample["attn_out"])

    def _own_output(self) -> str | None:
        if not self.sample.logits.isfinite().all():
            return "it is not finite"
        own = self.adapter.own_logits(self.sample.tokens.to(self.adapter.device))
        if own is None:
            return None
        return self.sample.differs(self.model.logits(self.prompts), own[:, -1])

    def _stream(self) -> str | None:
        return self.sample.differs(self.sample["resid_pre"][1:], self.sample["resid_post"][:-1])

    def _mixing(self) -> str | None:
        pattern, v, z = self.sample["pattern"], self.sample["v"], self.sample["z"]
        v = v.repeat_interleave(z.shape[3] // v.shape[3], 3)
        return self.sample.differs(torch.einsum("leqhk,lekhd->leqhd", pattern, v).flatten(3), z.flatten(3))

    def _logits_under(self, variants: list[Edit]) -> torch.Tensor:
        """[1 + variant, example, vocabulary], at the last token."""
        reads = self.model.read_variants(self.prompts, variants, [self.final])
        return self.model.unembed(torch.stack([final.values[:, 0, 0] for (final,) in reads]))

    def _edits(self, site: str) -> str | None:
        own = self.model.read(self.prompts, site, "all")
        base, kept, zeroed = self._logits_under([Edit(site, at="all", value=own), Edit(site, at="all")])
        return (
            "zeroing it changes nothing" if torch.allclose(zeroed, kept, 1e-6, 0) else self.sample.differs(kept, base)
        )

    def _replay(self, limit: int) -> str | None:
        variants = [Edit(site, self.model.layers(site)[-1] // 2, at=at) for site in self.sites for at in (2, "last")]
        plain = self._logits_under(variants)
        self.adapter.replay_limit = limit
        return self.sample.differs(self._logits_under(variants), plain)
