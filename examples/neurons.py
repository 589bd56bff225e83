"""Poisson encoding models for a simulated population, each neuron with its own group lasso.

Each neuron filters a stimulus over the last 25 time bins, and the recent spikes of 6 recorded
inputs. Few of those inputs reach it, so each coupling filter is a group that is kept or dropped
whole. Some neurons are strongly driven and some not at all, so no one strength suits them all.
"""

import argparse
import time

import matplotlib.pyplot as plt
import numpy as np

import jaxglm as jg

BINS, LAGS, INPUTS, DELAYS, FOLDS = 3000, 25, 6, 4, 5
# The intercept, the stimulus filter, and a coupling filter for each input.
GROUPS = np.r_[-1, np.zeros(LAGS, int), 1 + np.arange(INPUTS).repeat(DELAYS)]


def history(signal, lags):
    """A column for each lag, the latest first."""
    return np.lib.stride_tricks.sliding_window_view(signal, lags)[-BINS:, ::-1]


def simulate(neurons):
    """A design and spike counts to train on, the same to test on, and the true coefficients."""
    rng = np.random.default_rng(0)
    lags = np.arange(LAGS)
    delay, gain = rng.uniform(3, 12, (neurons, 1)), rng.exponential(0.12, (neurons, 1))
    gain *= rng.random((neurons, 1)) < 0.5
    filters = gain * np.cos((lags - delay) / 1.5) * np.exp(-((lags - delay) ** 2) / 8)
    synapses = rng.normal(0, 0.25, (neurons, INPUTS)) * (rng.random((neurons, INPUTS)) < 0.25)
    coupling = np.kron(synapses, 0.6 ** np.arange(DELAYS))
    coef = np.column_stack([rng.normal(-1, 0.5, neurons), filters, coupling])

    def recording():
        stimulus = history(rng.normal(size=BINS + LAGS), LAGS)
        inputs = [history(spikes, DELAYS) for spikes in rng.poisson(1, (INPUTS, BINS + DELAYS))]
        X = np.column_stack([np.ones(BINS), stimulus, *inputs])
        return X, rng.poisson(np.exp(coef @ X.T))

    return recording(), recording(), coef


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--neurons", type=int, default=50)
    parser.add_argument("--plot", metavar="PNG", help="where to save the plots of one neuron")
    options = parser.parse_args()
    (X, spikes), (X_test, spikes_test), truth = simulate(options.neurons)

    # Neighbouring bins are alike, so a fold is a block of time.
    start, blocks = time.perf_counter(), np.arange(BINS) * FOLDS // BINS
    grid = {"penalty": jg.GroupLasso(None, GROUPS), "strengths": 30}
    cv = jg.cross_validate(X, spikes, jg.Poisson(), folds=blocks, progress=False, **grid)
    low, middle, high = np.quantile(cv.best_strength, [0.05, 0.5, 0.95])
    print(
        f"{len(spikes) * FOLDS * 30:,} fits in {time.perf_counter() - start:.1f} s, "
        "compiling included."
    )
    print(f"The middle 90% of the chosen strengths run from {low:.2g} to {high:.2g}.\n")

    for name, fits in {
        "its own strength": cv.fit,
        "the median strength": jg.fit_many(
            X, spikes, jg.Poisson(), penalty=jg.GroupLasso(middle, GROUPS)
        ),
        "no penalty": jg.fit_many(X, spikes, jg.Poisson()),
    }.items():
        deviance = fits.unit_deviance(X_test, spikes_test).mean()
        error = np.sqrt(np.mean((fits.coef - truth)[:, 1:] ** 2))
        print(f"{name:>20}: test deviance {deviance:.4f}, error in the coefficients {error:.4f}")

    found, real = (coef[:, 1 + LAGS :: DELAYS] != 0 for coef in (cv.fit.coef, truth))
    hits, others = found[real].mean(), found[~real].mean()
    print(f"\nIt keeps {hits:.0%} of the real couplings, and {others:.0%} of the others.")

    if options.plot:
        figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
        neuron = int(np.argmax(np.abs(truth[:, 1:]).sum(axis=1)))
        jg.plots.path(jg.path(X, spikes[neuron], jg.Poisson(), **grid), ax=left)
        jg.plots.cross_validation(cv, neuron, ax=right)
        figure.savefig(options.plot, dpi=100)


if __name__ == "__main__":
    main()
