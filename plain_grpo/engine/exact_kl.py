"""--kl_estimator exact: KL(policy || reference) over the whole vocabulary, at each place where a token was drawn.

    KL = sum_v p(v) (log p(v) - log q(v)),   and   d KL / d logits = p (log p - log q - KL)

Of the reference, only the last hidden states are kept. Its logits are made from those a chunk at a time, beside the
policy's in model.ChunkedHead, and again in the backward pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from model import GPT, Sample, Targets, normalised
from plain_grpo.engine import lora

Logits = Callable[[slice], Tensor]  # some of the scored places -> the logits there, (places, V)


@dataclass
class WithKL(Targets):
    """Its scores have a third column, the KL."""

    reference: Logits

    def scores(self, logits: Tensor, rows: slice) -> Tensor:
        logp = normalised(logits)
        kl = torch.linalg.vecdot(*self._terms(logp, rows))
        return torch.cat([super().scores(logp, rows), kl[:, None]], dim=1)

    def gradient(self, logits: Tensor, rows: slice, d_scores: Tensor, dtype: torch.dtype) -> Tensor:
        logp = normalised(logits)
        p, log_ratio = self._terms(logp, rows)
        by_kl = log_ratio.sub_(torch.linalg.vecdot(p, log_ratio)[:, None]).mul_(p).mul_(d_scores[:, 2:])
        grad = super().gradient(logp, rows, d_scores[:, :2], torch.float32)
        grad[:, : self.vocabulary.n_ids] += by_kl
        return grad.to(dtype)

    def _terms(self, logp: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        """p and log(p / q), for the tokenizer's ids alone. Two heads may have different numbers of spare rows."""
        n_ids = self.vocabulary.n_ids
        with torch.no_grad():
            logq = normalised(self.vocabulary.tempered(self.reference(rows), self.temperature))
        return logp.softmax(-1)[:, :n_ids], logq[:, :n_ids].neg_().add_(logp[:, :n_ids])


def logprobs_and_kl(
    policy: GPT, reference: Any, samples: Sequence[Sample], temperature: float, with_entropy: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """What policy.logprobs returns, and the KL at each token, which is (B, T) too."""
    theirs, found = _reference_logits(reference, samples), []

    def head(hidden: Tensor, targets: Targets) -> Tensor:
        columns = policy.scores(hidden, WithKL(**vars(targets), reference=theirs))
        found.append(columns[:, 2])
        return columns[:, :2]

    logp, entropy, mask = policy.logprobs(samples, temperature, with_entropy, head)
    return logp, entropy, mask, torch.zeros_like(logp).masked_scatter(mask, found[0])


@torch.no_grad()
def _reference_logits(reference: Any, samples: Sequence[Sample]) -> Logits:
    model, found = reference.policy if isinstance(reference, lora.Base) else reference, []

    def head(hidden: Tensor, targets: Targets) -> Tensor:
        weight = model.head_weight.to(model.dtype, copy=hasattr(model, "unshard"))  # FSDP frees it when this pass ends
        found.append(lambda rows: model.head_product(hidden[rows], weight))
        return hidden.new_zeros(len(hidden), 2, dtype=torch.float32)

    reference.logprobs(samples, head=head)
    return found[0]
