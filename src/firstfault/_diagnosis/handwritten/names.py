"""Reads what a variable's name says of it. That may label a report, and must never decide a stop or a fault."""

from firstfault._diagnosis.handwritten import syntax

_MODELS = """w weight weights theta param params parameters model net network coef coefs coefficients beta b bias biases
    intercept layers centroids centers centres prototypes embeddings global shared consensus"""
_QUALIFIERS = "server central final current cur state vector vec flat hat g fed avg my the out hidden"
_METRICS = """loss losses acc accs accuracy accuracies metric metrics score scores history hist log logs err error
    errors stats recall precision auc rmse mse mae curve report trace norm norms sim sims best ema smoothed mean"""


def is_model_name(name: str) -> bool:
    """Return whether the name suggests a model's weights, as `w_global` does."""
    parts, models = set(syntax.words(name)), set(_MODELS.split())
    return bool(parts & models) and parts <= models | set(_QUALIFIERS.split())


def is_metric_name(name: str) -> bool:
    """Return whether the name suggests a metric or a log, as `val_losses` does."""
    return not set(_METRICS.split()).isdisjoint(syntax.words(name))
