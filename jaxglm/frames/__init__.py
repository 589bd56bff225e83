"""Formulas, names, summaries, plots and estimators. These import pandas, so they load on use."""
