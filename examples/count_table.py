"""Find the rows of a count table that change with a covariate, such as the genes of an RNA-seq run.

COUNTS has a header of sample names and a row for each gene, its name first. SAMPLES has a header
and a row for each sample, its name first and then its covariates. Either may be separated by
commas, semicolons or tabs. With no files, 20,000 genes are simulated.
"""

import argparse
import csv
import time
import warnings
from types import SimpleNamespace

import numpy as np
import pandas as pd

import jaxglm as jg

MISSING = ["", "NA", "N/A", "NaN", "nan"]


def read_table(path):
    """A table of trimmed text, indexed by its first column. Empty rows and columns are dropped."""
    try:
        # The header is read as a row, or pandas would rename repeated names out of sight.
        cells = pd.read_csv(
            path,
            sep=None,
            engine="python",
            header=None,
            dtype=str,
            keep_default_na=False,
            encoding="utf-8-sig",
        )
    except (OSError, ValueError, csv.Error) as error:
        raise ValueError(
            f"{path} is not a UTF-8 table whose first line names every column: {error}"
        ) from None
    cells = cells.fillna("").apply(lambda column: column.str.normalize("NFKC").str.strip())
    cells = cells.loc[(cells != "").any(axis=1), (cells != "").any(axis=0)]
    if min(cells.shape) < 2:
        raise ValueError(f"{path} needs a header, a row and two columns.")
    table = pd.DataFrame(
        cells.iloc[1:, 1:].to_numpy(), cells.iloc[1:, 0].to_numpy(), cells.iloc[0, 1:].to_numpy()
    )
    for kind, names in (("row", table.index), ("column", table.columns)):
        for name in names[names.duplicated() | (names == "")][:1]:
            raise ValueError(
                f"{path} has a {kind} name that is repeated or empty: {name!r}. The first line "
                "must name the columns, and the first column the rows."
            )
    return table


def read(counts_path, samples_path, fractional=False):
    """Counts and covariates, with the samples matched by name."""
    text, samples = read_table(counts_path), read_table(samples_path).sort_index()
    if absent := samples.index.difference(text.columns).tolist():
        raise ValueError(
            f"{counts_path} has no column for the samples {absent}; "
            f"its columns are {text.columns.tolist()}."
        )
    if unused := text.columns.difference(samples.index).tolist():
        print(f"Not in {samples_path}, and left out: columns {unused}")
    text = text[samples.index]
    counts = text.apply(pd.to_numeric, errors="coerce").astype(float)
    for row, column in np.argwhere(counts.isna() & ~text.isin(MISSING))[:1]:
        raise ValueError(
            f"{counts_path}: {text.iat[row, column]!r} (gene {text.index[row]}, "
            f"sample {text.columns[column]}) "
            "is not a plain number such as 1234 or 12.5."
        )
    for row, column in np.argwhere((counts % 1 > 0) & (not fractional))[:1]:
        raise ValueError(
            f"{counts_path}: {text.iat[row, column]!r} (gene {text.index[row]}) is not whole. "
            "If the point marks decimals and not thousands, pass --fractional."
        )
    if (
        len(counts) > 2
        and counts.iloc[-1].any()
        and np.allclose(counts.iloc[-1], counts.iloc[:-1].sum())
    ):
        print(f"The sum of the other rows, and left out: {counts.index[-1]}")
        counts = counts.iloc[:-1]
    for row, column in np.argwhere(samples.isin(MISSING))[:1]:
        raise ValueError(
            f"{samples_path}: sample {samples.index[row]} has no {samples.columns[column]}."
        )
    return counts, samples


def design(samples, tested):
    """An intercept and every covariate, the tested one last. A column of numbers is one slope."""
    usual = [name for name in samples if name.lower() == "condition"]
    tested = tested or [*usual, samples.columns[-1]][0]
    if tested not in samples:
        raise ValueError(
            f"There is no covariate {tested!r} to test; "
            f"choose --test from {samples.columns.tolist()}."
        )
    terms = {"intercept": np.ones(len(samples))}
    for name in [*samples.columns.drop(tested), tested]:
        numbers, (first, *others) = (
            pd.to_numeric(samples[name], errors="coerce"),
            sorted(set(samples[name])),
        )
        if numbers.isna().any() and samples[name].str.lower().str.strip(".").nunique() <= len(
            others
        ):
            raise ValueError(
                f"The levels of {name} differ only in case or a full stop: {[first, *others]}."
            )
        if name == tested and not others:
            raise ValueError(f"Every sample has the same {name}, so it cannot be tested.")
        if numbers.notna().any() and numbers.isna().any():
            raise ValueError(
                f"{name} mixes numbers and text: {[first, *others]}. Use one or the other."
            )
        if numbers.notna().all():
            terms[name] = numbers
        else:
            terms |= {f"{name}: {level} vs {first}": samples[name] == level for level in others}
    X = pd.DataFrame(terms, samples.index, dtype=float)
    rank = np.linalg.matrix_rank(X)
    if rank == np.linalg.matrix_rank(X.iloc[:, :-1]) or rank == len(X):
        raise ValueError(
            f"{len(X)} samples cannot tell the last of {X.columns.tolist()} from the rest and "
            "leave any error."
        )
    return X


def simulate(genes=20_000, per_group=6):
    """Counts, covariates, and the true log fold changes: one gene in ten has one."""
    rng = np.random.default_rng(0)
    treated = np.arange(2 * per_group) >= per_group
    samples = pd.DataFrame({"condition": np.where(treated, "treated", "control")})
    change = rng.normal(size=genes) * (rng.random(genes) < 0.1)
    mean = np.exp(
        rng.normal(4.5, 1.5, (genes, 1))
        + np.outer(change, treated)
        + rng.normal(0, 0.2, len(treated))
    )
    alpha = rng.lognormal(np.log(0.05), 0.5, (genes, 1))
    counts = rng.poisson(mean * rng.gamma(1 / alpha, alpha, mean.shape))
    return pd.DataFrame(counts, [f"gene{i}" for i in range(genes)], dtype=float), samples, change


def log_size_factors(counts):
    """The median log ratio of each sample to the geometric mean, over genes seen in all."""
    logs = np.log(counts[np.all((counts > 0) & np.isfinite(counts), axis=1)])
    if not len(logs):
        raise ValueError(
            "No gene has a positive count in every sample, so there are no size factors."
        )
    return np.median(logs - logs.mean(axis=1, keepdims=True), axis=0)


def analyse(X, counts):
    """Each gene's fit, with its alpha moderated, and a table of the last column's tests."""
    Y, offset = counts.to_numpy(), log_size_factors(counts.to_numpy())
    full, reduced = (
        jg.fit_many(design, Y, jg.NegativeBinomial(), offset=offset) for design in (X, X[:, :-1])
    )
    full = jg.moderate(full)
    # Unlike Wald's, this test serves a gene that is zero in one whole group.
    p = jg.lr_test(full, reduced).pvalues
    # A gene with hardly a count can never be a discovery, and would only dilute the others.
    expressed = np.sum(Y / np.exp(offset) >= 10, axis=1) >= min(3, len(X) // 2)
    change = np.where(
        full.diverging[:, -1], np.copysign(np.inf, full.coef[:, -1]), full.coef[:, -1]
    )
    results = {
        "mean count": full.mean_response,
        "log2 change": change / np.log(2),
        "stderr": full.stderr[:, -1] / np.log(2),
        "alpha": full.family.alpha,
        "p": p,
        "q": jg.adjust_pvalues(np.where(expressed, p, np.nan)),
        "status": [jg.Status(status).name for status in full.status],
    }
    return full, pd.DataFrame(results, counts.index.rename("gene"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="?", metavar="COUNTS")
    parser.add_argument("samples", nargs="?", metavar="SAMPLES")
    parser.add_argument(
        "--test", help="the covariate to test; by default `condition`, or else the last"
    )
    parser.add_argument("--fractional", action="store_true", help="allow counts that are not whole")
    parser.add_argument("--output", metavar="CSV", help="where to write every gene's results")
    parser.add_argument("--plot", metavar="PNG", help="where to save a volcano plot")
    options = parser.parse_args()
    if options.counts and not options.samples:
        parser.error("give both COUNTS and SAMPLES, or neither")
    warnings.simplefilter("ignore", jg.FitWarning)  # the statuses are printed below
    try:
        counts, samples, truth = (
            (*read(options.counts, options.samples, options.fractional), None)
            if options.counts
            else simulate()
        )
        X = design(samples, options.test)
        start = time.perf_counter()
        fits, results = analyse(X.to_numpy(), counts)
        seconds = time.perf_counter() - start
    except ValueError as error:
        parser.exit(1, f"error: {error}\n")

    print(f"{len(counts):,} genes, {len(X)} samples. Terms: {', '.join(X.columns)}")
    print(f"\nTop genes for {X.columns[-1]}")
    print(results.nsmallest(10, "p").to_string(float_format="{:.4g}".format), end="\n\n")
    tested, hits = results["q"].notna(), results["q"] < 0.05
    print(
        f"{hits.sum():,} of {tested.sum():,} expressed genes change, "
        "at a 5% false discovery rate.\n"
    )
    if options.output:
        results.sort_values("p").to_csv(options.output)
    if options.plot:
        shown = results[tested]
        points = SimpleNamespace(coef=shown["log2 change"], log_pvalues=np.log(shown["p"]))
        figure = jg.plots.volcano(points)
        figure.axes[0].set_xlabel(f"log₂ change, {X.columns[-1]}", parse_math=False)
        figure.savefig(options.plot, dpi=120)
    for status in jg.Status:
        print(f"{np.sum(fits.status == status):7,} {status.name}")
    print(f"\nAnalysed in {seconds:.1f} s, compiling included.")
    if truth is not None:
        good = fits.converged
        low, high = fits.conf_int()[good, -1].T
        changed, null = good & (truth != 0), good & (truth == 0)
        print(
            "Correlation with the true changes: "
            f"{np.corrcoef(fits.coef[changed, -1], truth[changed])[0, 1]:.3f}"
        )
        print(
            "95% intervals that hold the truth: "
            f"{np.mean((low < truth[good]) & (truth[good] < high)):.1%}"
        )
        print(f"Unchanged genes with p < 0.05: {np.mean(results['p'][null] < 0.05):.1%}")
        print(f"Discoveries that are false: {np.mean(truth[hits] == 0):.1%}")


if __name__ == "__main__":
    main()
