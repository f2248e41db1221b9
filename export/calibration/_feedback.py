"""Rounds weights one input at a time, and lets those not yet rounded make up for each error.

Inputs are correlated, between channels and between neighbouring pixels, so one weight can stand in
for another. With U the upper Cholesky factor of their inverse covariance, the best answer to an
error e in weight i is -e U[i, j] / U[i, i] in each later weight j, as in GPTQ. Here the covariance
is that of the channels times that of the taps, which needs no pass of its own.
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
    for tap in range(taps):
        wanted = pending[tap].copy()
        if among_channels is None:
            pending[tap] = rounded(wanted)
        else:
            _round_channels(pending[tap], among_channels, rounded)
        pending[tap + 1 :] -= among_taps[tap, tap + 1 :, None, None] * (wanted - pending[tap])
    return pending.T.reshape(groups, outputs, inputs, taps)


def _round_channels(
    rows: np.ndarray, answers: np.ndarray, rounded: Callable[[np.ndarray], np.ndarray]
) -> None:
    errors = np.empty_like(rows)
    for start in range(0, len(rows), _BLOCK):
        end = min(start + _BLOCK, len(rows))
        rows[start:end] -= answers[:start, start:end].T @ errors[:start]
        for index in range(start, end):
            wanted = rows[index] - answers[start:index, index] @ errors[start:index]
            rows[index] = rounded(wanted)
            errors[index] = wanted - rows[index]


def _answers(covariance: np.ndarray, damping: float) -> np.ndarray:
    """U, with each row over its diagonal."""
    own = np.diag(covariance).astype(np.float64)
    damped = covariance + np.diag(damping * own + 0.01 * own.mean() + 1e-30)
    factor = np.linalg.inv(np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1])
    return (factor / np.diag(factor)[:, None]).astype(np.float32)
