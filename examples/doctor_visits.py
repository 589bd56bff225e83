"""From a data frame to a report: does paying a share of the bill keep people from the doctor?

The data are from the RAND Health Insurance Experiment, as prepared by Cameron and Trivedi for
"Microeconometrics: Methods and Applications". They are in the public domain, and ship with
statsmodels. A row is one person in one year. People recur, but this extract has no id to cluster
on, so the errors below are somewhat too small.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from statsmodels.datasets import randhie

import jaxglm as jg

FORMULA = "visits ~ coinsurance + health + limited + bs(disease, df=4)"


def load():
    raw = randhie.load_pandas().data
    grades = ["excellent", "good", "fair", "poor"]
    health = raw.hlthg + 2 * raw.hlthf + 3 * raw.hlthp
    rate = np.expm1(raw.lncoins).round().astype(int)
    return pd.DataFrame(
        {
            "visits": raw.mdvis,
            "coinsurance": pd.Categorical(rate).rename_categories(lambda share: f"{share}%"),
            "health": pd.Categorical.from_codes(health.astype(int), grades),
            "limited": raw.physlm > 0.5,
            "disease": raw.disea,
        }
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plots", type=Path, help="a folder to save the plots in")
    folder, data = parser.parse_args().plots, load()

    test = jg.glm(FORMULA, data, jg.Poisson()).overdispersion_test()
    print(f"A Poisson will not do: its dispersion is {test.estimate:.1f}, not 1.\n")

    model = jg.glm(FORMULA, data, jg.NegativeBinomial())
    print(model.summary())
    print(
        "\nEach term left out:",
        model.anova("drop").to_string(float_format="{:.4g}".format),
        sep="\n",
    )
    print("\nVisits a year, on average:", model.marginal_effects().round(3).to_string(), sep="\n")

    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        figure, axes = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
        for variable, ax in zip(("coinsurance", "disease"), axes, strict=True):
            model.plot_effect(variable, ax=ax)
        figure.savefig(folder / "effects.png", dpi=100)
        model.plot_diagnostics().savefig(folder / "diagnostics.png", dpi=100)
        model.plot_coefficients().savefig(folder / "coefficients.png", dpi=100)


if __name__ == "__main__":
    main()
