"""A batch's results a block at a time, to bound memory and to survive an interruption."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxglm.families.base import Family
from jaxglm.fit import fit_batch, fit_many
from jaxglm.methods.scan.api import Scan, scan
from jaxglm.result import Fit
from jaxglm.runtime.arrays import as_lazy
from jaxglm.runtime.axes import resolve_batch
from jaxglm.runtime.sources import Source


def _spans(total: int, block: int, first: int) -> list[slice]:
    if not (isinstance(block, int | np.integer) and block > 0 and 0 <= first <= total):
        raise ValueError(f"block must be a positive integer, and first between 0 and {total}.")
    return [slice(k, min(k + block, total)) for k in range(first, total, block)]


def fit_blocks(
    X: ArrayLike,
    y: ArrayLike,
    family: Family,
    *,
    block: int = 16_384,
    first: int = 0,
    **options: Any,
) -> Iterator[tuple[slice, Fit]]:
    """`fit_many`, as a slice of the models and their fits for each block in turn.

        for models, fits in jg.fit_blocks(X, counts, jg.Poisson(), first=done):
            coef[models] = fits.coef

    `first` is the model to start from, after an interruption. The options are `fit_many`'s.
    """
    if unknown := options.keys() - (fit_many.__kwdefaults__ or {}).keys():
        raise TypeError(f"fit_blocks has no option {min(unknown)!r}.")
    settings = {k: options.pop(k, None) for k in ("dtype", "chunk_size", "progress", "devices")}
    batch = resolve_batch(X, y, family, **options)
    spans = _spans(batch.size, block, first)
    return ((span, fit_batch(batch.part(span), **settings)) for span in spans)


def scan_blocks(
    X: ArrayLike,
    G: ArrayLike,
    y: ArrayLike,
    family: Family,
    test: Literal["score", "wald", "lr"] = "score",
    *,
    block: int = 65_536,
    first: int = 0,
    **options: Any,
) -> Iterator[tuple[slice, Scan]]:
    """`scan`, as a slice of the candidates and their tests for each block in turn."""
    whole = as_lazy("G", G)

    def part(span: slice) -> PyTree:
        return whole.part(span) if isinstance(whole, Source) else whole[span]

    spans = _spans(len(whole), block, first)
    return ((span, scan(X, part(span), y, family, test, **options)) for span in spans)
