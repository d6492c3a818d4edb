"""Colours shared by the figures and the widgets."""

import weakref

# Okabe and Ito's colour-blind-safe set. Their black and yellow vanish on a dark or a light page, so two of Paul Tol's
# muted colours take their places.
SERIES_COLORS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#999933", "#AA4499"]

# For baselines, planned curves and the pruning window; legible on light and dark pages alike.
NEUTRAL_COLOR = "#888888"
FITS_COLOR = "#009E73"
OVER_COLOR = "#D55E00"

# The colour that a Tuner has given a run, for the figures to keep.
RUN_COLORS: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()
