"""Statistics for evaluation. Each estimator scores one problem from its n samples; intervals are over problems."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

Z = 1.959964  # 95%
Interval = tuple[float, float, float]  # the estimate, its lower end and its upper end


def pass_at_k(n: int, correct: int, k: int) -> float:
    """1 - C(n - correct, k) / C(n, k) (Chen et al. 2021): unbiased, where 1 - (1 - correct / n)^k is not."""
    if not 0 < k <= n:
        raise ValueError(f"pass@{k} needs at least {k} samples, and has {n}")
    return 1 - math.comb(n - correct, k) / math.comb(n, k)


def majority_at_k(answers: Sequence[str | None], right: Sequence[bool], k: int) -> float:
    """How often the commonest answer of k is right, over disjoint sets of k. None has no vote, and a tie is shared."""
    scores = []
    for start in range(0, len(answers) - k + 1, k):
        voters = [i for i in range(start, start + k) if answers[i] is not None]
        votes = Counter(answers[i] for i in voters)
        winners = [right[i] for i in voters if votes[answers[i]] == max(votes.values())]
        scores.append(sum(winners) / max(len(winners), 1))
    return sum(scores) / len(scores)


def best_of_k(ranks: Sequence[float], right: Sequence[bool], k: int) -> float:
    """How often the highest-ranked of k is right, exactly, over all sets of k. A tie is shared."""
    total = 0.0
    for level in set(ranks):
        tied = [r for rank, r in zip(ranks, right) if rank == level]
        below = sum(rank < level for rank in ranks)
        total += (
            (math.comb(below + len(tied), k) - math.comb(below, k)) / math.comb(len(ranks), k) * sum(tied) / len(tied)
        )
    return total


def rate_interval(values: Sequence[float]) -> Interval:
    """Wilson's interval, which holds up near 0 and 1. Values between 0 and 1 vary less, and count as more trials."""
    n: float = len(values)
    p, variance = float(np.mean(values)), float(np.var(values))
    if variance > 1e-12:
        # The variance is itself an estimate here, so the count shrinks as it would with Student's t in place of Z.
        n = max(n, (n - 1) * p * (1 - p) / variance * (Z / _student(n - 1)) ** 2)
    half = Z * math.sqrt(max(p * (1 - p), 0) / n + Z**2 / (4 * n**2))
    centre, scale = p + Z**2 / (2 * n), 1 + Z**2 / n
    return p, max((centre - half) / scale, 0.0), min((centre + half) / scale, 1.0)


def _student(degrees: float) -> float:
    """The 97.5% quantile of Student's t, by the first terms of its Cornish-Fisher series."""
    return Z + (Z**3 + Z) / (4 * degrees) + (5 * Z**5 + 16 * Z**3 + 3 * Z) / (96 * degrees**2)


def mean_interval(values: Sequence[float]) -> Interval:
    mean, half = float(np.mean(values)), Z * float(np.std(values)) / math.sqrt(max(len(values) - 1, 1))
    return mean, mean - half, mean + half


def rate_difference(a: Sequence[float], b: Sequence[float]) -> Interval:
    """b - a on the same problems. Where few problems differ, their spread alone would give too narrow an interval."""
    differences = np.subtract(b, a, dtype=float)
    mean, squares = float(differences.mean()), float(np.square(differences).sum())
    if {*a, *b} <= {0, 1}:  # add half a pair to each of the four outcomes (Agresti and Min 2005)
        n = len(differences) + 2
        centre = float(differences.sum()) / n
        half = Z * math.sqrt(((squares + 1) / n - centre**2) / n)
    else:  # averages: add one difference as large as those that were seen, which may be far smaller than 1
        n, centre = len(differences), mean
        extra = float((differences**4).sum()) / squares if squares > 1e-12 and n > 1 else 1.0
        half = Z * math.sqrt((float(np.square(differences - mean).sum()) + extra) / max(n - 1, 1) / n)
    return mean, max(centre - half, -1.0), min(centre + half, 1.0)
