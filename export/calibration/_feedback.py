"""Rounds weights one input at a time, and lets those not yet rounded make up for each error.

Inputs are correlated, between channels and between neighbouring pixels, so one weight can stand in
for another. With their covariance as U D U', where U is upper triangular with a diagonal of ones,
the best answer to weight i ending up e too small is e U[i, j] in each later weight j. This is GPTQ
in the form of LDLQ, which needs no inverse. Here the covariance is that of the channels times that
of the taps, which needs no pass of its own.
"""

from collections.abc import Callable

import numpy as np

from ._observe import Seen

_BLOCK = 64  # channels whose errors are passed on in one product
_MOST_CHANNELS = 4096
_DAMPING = 0.02


def round_with_feedback(
    matrix: np.ndarray, of_taps: np.ndarray, seen: Seen, rounded: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """`matrix` is (groups, outputs, inputs, taps), in steps. `of_taps` is their covariance."""
    groups, outputs, inputs, taps = matrix.shape
    among_taps = _answers(of_taps, _DAMPING)
    among_channels = None
    if groups == 1 and 1 < inputs <= _MOST_CHANNELS and len(seen.rows) > 1:
        centred = seen.rows - seen.rows.mean(0)
        # The fewer the rows, the more of their correlation is chance.
        among_channels = _answers(centred.T @ centred, _DAMPING + inputs / len(centred))
    pending = np.array(matrix.reshape(-1, inputs, taps).T, np.float32, order="C")
    exact = pending.copy()
    for tap in range(taps):
        if among_channels is None:
            pending[tap] = rounded(pending[tap])
        else:
            _round_channels(pending[tap], among_channels, rounded)
        pending[tap + 1 :] += among_taps[tap, tap + 1 :, None, None] * (exact[tap] - pending[tap])
    return pending.T.reshape(groups, outputs, inputs, taps)


def _round_channels(
    rows: np.ndarray, answers: np.ndarray, rounded: Callable[[np.ndarray], np.ndarray]
) -> None:
    errors = np.empty_like(rows)
    for start in range(0, len(rows), _BLOCK):
        end = min(start + _BLOCK, len(rows))
        earlier = answers[:start, start:end].T @ errors[:start]
        for index in range(start, end):
            answer = earlier[index - start] + answers[start:index, index] @ errors[start:index]
            codes = rounded(rows[index] + answer)
            errors[index], rows[index] = rows[index] - codes, codes


def _answers(covariance: np.ndarray, damping: float) -> np.ndarray:
    """U."""
    own = np.diag(covariance).astype(np.float64)
    damped = covariance + np.diag(damping * own + 0.01 * own.mean() + 1e-30)
    factor = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]
    return (factor / np.diag(factor)).astype(np.float32)
