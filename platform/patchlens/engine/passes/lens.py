"""From any residual vector to logits, as the model would do it, in float32."""

import torch
from torch import Tensor

from patchlens.contracts.adapter import Adapter
from patchlens.engine.budget import Budget
from patchlens.engine.passes.kernels import linear


class Lens:
    def __init__(self, adapter: Adapter, budget: Budget) -> None:
        self.adapter, self.budget = adapter, budget
        self.keeps_weight = False  # Whether to keep the unembedding in float32 from call to call.
        self._weight: Tensor | None = None

    def forget(self) -> None:
        self._weight = None

    def unembed(self, x: Tensor) -> Tensor:
        return self.project(self.normalize(x))

    def normalize(self, x: Tensor, like: Tensor | None = None) -> Tensor:
        """Like all that the lens gives, the result is on the model's first device, wherever the norm and head are."""
        norm, device = self.adapter.final_norm, self.adapter.device
        state = {name: tensor.detach().float() for name, tensor in norm.named_parameters()}
        norm_device = next((tensor.device for tensor in state.values()), device)

        def apply(x: Tensor) -> Tensor:
            normed: Tensor = torch.func.functional_call(norm, state, (x,))
            return normed.to(device)

        x = x.float().to(norm_device)
        if like is None:
            return apply(x)
        # A norm is an affine map times a scale, and its derivative at zero is that map.
        like = like.to(x)
        offset, direction = torch.func.jvp(apply, (torch.zeros_like(like),), (like,))[:2]
        scale: Tensor = (apply(like) - offset).norm(dim=-1, keepdim=True) / direction.norm(dim=-1, keepdim=True)
        width = x.shape[-1]
        is_many = x.numel() > 4 * width**2  # Then it is quicker to find the map's matrix, and multiply by that.
        given = torch.eye(width, device=x.device) if is_many else x.contiguous()
        mapped: Tensor = torch.func.jvp(apply, (torch.zeros_like(given),), (given,))[1]
        if is_many:
            mapped = linear(x.to(device), mapped.T.contiguous())
        return mapped * scale

    def project(self, x: Tensor, tokens: Tensor | slice = slice(None)) -> Tensor:
        """Normalised vectors to the logits of a slice of the vocabulary, or of [..., k] tokens each."""
        head, cap = self.adapter.head, self.adapter.logit_cap
        x = x.float().to(head.weight.device)
        tokens = tokens.to(x.device) if isinstance(tokens, Tensor) else tokens
        bias = None if head.bias is None else head.bias.detach()[tokens].float()
        if isinstance(tokens, Tensor):
            logits = torch.einsum("...d,...kd->...k", x, head.weight.detach()[tokens].float())
            logits = logits if bias is None else logits + bias
        else:
            weight = head.weight.detach().float() if self._weight is None else self._weight
            self._weight = weight if self.keeps_weight else None
            logits = linear(x, weight[tokens], bias)
        if self.adapter.logit_scale != 1:
            logits = logits * self.adapter.logit_scale
        return (logits if cap is None else torch.tanh(logits / cap) * cap).to(self.adapter.device)

    def top_among(self, x: Tensor, candidates: Tensor) -> Tensor:
        """For normalised vectors. Most are ruled out by a few rival tokens, and only the rest are decoded in full."""
        best = self.project(x, candidates).amax(-1).to(x.device).flatten()
        best += 1e-3 * best.abs() + 1e-3  # Rounding must not rule out a winner.
        flat, alive, start = x.reshape(len(best), -1), torch.arange(len(best), device=x.device), 0
        for end in (stop for stop in (256, 1024, 4096, 16384) if 2 * stop < self.adapter.head.out_features):
            if len(alive):
                parts = alive.split(max(1, 2**22 // (end - start)))
                rivals = torch.cat([self.project(flat[part], slice(start, end)).amax(-1) for part in parts])
                alive, start = alive[rivals.to(x.device) <= best[alive]], end
        top = torch.full_like(best, -1, dtype=torch.long)
        for part in alive.split(self.budget.logit_rows) if len(alive) else ():
            top[part] = self.project(flat[part]).argmax(-1).to(x.device)
        top = top.view(x.shape[:-1]).to(self.adapter.device)
        return top.where((top[..., None] == candidates.to(top.device)).any(-1), -1)
