"""Poisson encoding models for a simulated population, each neuron with its own lasso strength.

Each neuron filters a stimulus over the last 25 time bins, and may follow running speed. Some are
strongly driven and some hardly at all, so no one strength suits them all.
"""

import argparse
import time

import matplotlib.pyplot as plt
import numpy as np

import jaxglm as jg

BINS, LAGS, FOLDS = 3000, 25, 5


def simulate(neurons):
    """A design and spike counts to train on, the same to test on, and the true coefficients."""
    rng = np.random.default_rng(0)
    lags = np.arange(LAGS)
    delay, gain = rng.uniform(3, 12, (neurons, 1)), rng.exponential(0.12, (neurons, 1))
    filters = gain * np.cos((lags - delay) / 1.5) * np.exp(-((lags - delay) ** 2) / 8)
    speed = rng.normal(0, 0.3, neurons) * (rng.random(neurons) < 0.3)
    coef = np.column_stack([rng.normal(-1, 0.5, neurons), filters, speed])

    def session():
        stimulus = np.lib.stride_tricks.sliding_window_view(rng.normal(size=BINS + LAGS - 1), LAGS)
        running = np.convolve(rng.normal(size=BINS), np.ones(50) / 50**0.5, "same")
        X = np.column_stack([np.ones(BINS), stimulus[:, ::-1], running])
        return X, rng.poisson(np.exp(coef @ X.T))

    return session(), session(), coef


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--neurons", type=int, default=200)
    parser.add_argument("--plot", metavar="PNG", help="where to save the plots of one neuron")
    options = parser.parse_args()
    (X, spikes), (X_test, spikes_test), truth = simulate(options.neurons)

    # Neighbouring bins are alike, so a fold is a block of time.
    start, blocks = time.perf_counter(), np.arange(BINS) * FOLDS // BINS
    cv = jg.cross_validate(X, spikes, jg.Poisson(), folds=blocks, strengths=30)
    low, middle, high = np.quantile(cv.best_strength, [0.05, 0.5, 0.95])
    print(
        f"{len(spikes) * FOLDS * 30:,} fits in {time.perf_counter() - start:.1f} s, "
        "compiling included."
    )
    print(f"The middle 90% of the chosen strengths run from {low:.2g} to {high:.2g}.\n")

    for name, fits in {
        "its own strength": cv.fit,
        "the median strength": jg.fit_many(X, spikes, jg.Poisson(), penalty=jg.ElasticNet(middle)),
        "no penalty": jg.fit_many(X, spikes, jg.Poisson()),
    }.items():
        deviance = fits.unit_deviance(X_test, spikes_test).mean()
        error = np.sqrt(np.mean((fits.coef - truth)[:, 1:] ** 2))
        print(f"{name:>20}: test deviance {deviance:.4f}, error in the coefficients {error:.4f}")

    if options.plot:
        figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
        neuron = int(np.argmax(np.abs(truth[:, 1:-1]).sum(axis=1)))
        jg.plots.path(jg.path(X, spikes[neuron], jg.Poisson(), strengths=30), ax=left)
        jg.plots.cross_validation(cv, neuron, ax=right)
        figure.savefig(options.plot, dpi=100)


if __name__ == "__main__":
    main()
