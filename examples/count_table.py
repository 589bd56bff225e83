"""Find the rows of a count table that change with a covariate, such as the genes of an RNA-seq run.

COUNTS has a header of sample names and a row for each gene, its name first. SAMPLES has a header
and a row for each sample, its name first and then its covariates. Either may be separated by
commas, semicolons, tabs or spaces, and may be gzipped. With no files, 20,000 genes are simulated.
"""

import argparse
import csv
import io
import re
import sys
import time
import warnings
import zlib
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pandas as pd
from pandas.io.common import get_handle

import jaxglm as jg

MISSING = ["", "NA", "N/A", "NaN", "nan"]
# The tallies of reads in no gene that HTSeq and STAR write among the genes.
NOT_A_GENE = r"__.*|N_(?:unmapped|multimapping|noFeature|ambiguous)"


def read_cells(path):
    """A file's fields as trimmed text, without its empty rows and columns."""

    def split(lines, separator):
        return csv.reader(lines, delimiter=separator, skipinitialspace=True)

    def regular(separator):
        """How many lines it cuts into the same number of fields, and that number."""
        widths = Counter(len(row) for row in split(lines[:200], separator) if len(row) > 1)
        return max(((count, width) for width, count in widths.items()), default=(0, 0))

    try:
        with get_handle(path, "r", encoding="utf-8-sig", compression="infer") as file:
            lines = list(file.handle)
        # The first line cannot tell the separator: it may be a comment, or a single name.
        separator = max("\t;,|", key=regular)
        rows = list(
            split(lines, separator if 2 * regular(separator)[0] >= regular(" ")[0] else " ")
        )
    except (OSError, EOFError, ValueError, csv.Error, zlib.error) as error:
        raise ValueError(f"{path} cannot be read as a table in UTF-8: {error}") from None
    width = max(map(len, rows), default=0)
    cells = pd.DataFrame([row + [""] * (width - len(row)) for row in rows], dtype=str)
    cells = cells.apply(lambda column: column.str.normalize("NFKC").str.strip())
    return cells.loc[(cells != "").any(axis=1), (cells != "").any(axis=0)]


def read_table(path):
    """A table of text, indexed by its first column."""
    cells = read_cells(path)
    filled = (cells != "").sum(axis=1)
    # Comments, such as featureCounts' first line. A header may start with # too, but fills its row.
    while len(cells) > 1 and cells.iat[0, 0].startswith("#"):
        if filled.iloc[0] == filled.mode().max() and not cells.iat[1, 0].startswith("#"):
            break
        cells, filled = cells.iloc[1:], filled.iloc[1:]
    if len(cells):
        cells = cells[~cells.iloc[:, 0].str.startswith("#") | (filled > 1)]
    cells = cells.loc[:, (cells != "").any(axis=0)]
    if min(cells.shape) < 2:
        raise ValueError(f"{path} needs a header, a row and two columns.")
    header, body = cells.iloc[0].tolist(), cells.iloc[1:]
    # R's write.table gives the column of row names no field in the header.
    if all(header[:-1]) and not header[-1] and (body.iloc[:, -1] != "").mean() > 0.5:
        header = ["", *header[:-1]]
        label = re.fullmatch(r"(?i)(gene|sample)([ ._]?(id|name))?|id|name", header[1])
        if label and is_number(body.iloc[:, 1]).any():
            raise ValueError(f"{path} has a column without a name. Name each in the first line.")
    # R and pandas write row numbers before a column of names.
    numbered = not header[0] and body.iloc[:, 0].tolist() in (
        [str(first + k) for k in range(len(body))] for first in (0, 1)
    )
    if numbered and body.iloc[:, 1].is_unique and not is_number(body.iloc[:, 1]).all():
        header, body = header[1:], body.iloc[:, 1:]
    table = pd.DataFrame(body.iloc[:, 1:].to_numpy(), body.iloc[:, 0].to_numpy(), header[1:])
    for kind, names in (("row", table.index), ("column", table.columns)):
        for name in names[names.duplicated() | (names == "")][:1]:
            raise ValueError(
                f"{path} has a {kind} name that is repeated or empty: {name!r}. The first line "
                "must name the columns, and the first column the rows."
            )
    return table


def is_number(column):
    return pd.to_numeric(column, errors="coerce").notna()


def read(counts_path, samples_path, fractional=False):
    """Counts and covariates, with the samples matched by name."""
    text, samples = read_table(counts_path), read_table(samples_path).sort_index()
    # featureCounts names each column by the path of its alignment file.
    stems = text.columns.str.replace(r"^(?:.*[/\\])?(.*)\.(?:bam|sam|cram)$", r"\1", regex=True)
    if stems.is_unique:
        text.columns = text.columns.where(text.columns.isin(samples.index), stems)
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
    tallies = counts[counts.index.str.fullmatch(NOT_A_GENE)]
    if len(tallies):
        print(f"Not genes, and left out: {', '.join(tallies.index)}")
        counts = counts.drop(tallies.index)
    others = counts.iloc[:-1].sum()
    if (
        len(counts) > 2
        and counts.iloc[-1].any()
        and any(np.allclose(counts.iloc[-1], total) for total in (others, others + tallies.sum()))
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


def write(results, path):
    """The results as CSV. An apostrophe keeps a spreadsheet from running a name as a formula."""
    names = results.index.str.replace(r"^([=+\-@])", r"'\1", regex=True)
    results.set_axis(names).sort_values("p").to_csv(path)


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
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a Windows pipe cannot take every name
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
        write(results, options.output)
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
