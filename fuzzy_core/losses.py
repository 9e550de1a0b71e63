"""Loss functions of a raw score: a log-odds, the logarithm of a mean, or the prediction itself.

`targets` has shape [row], and `raw` has shape [output, row], or [row] with one output. Results have the dtype of `raw`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

MAX_EXPONENT = 30.0  # Keeps exp() and its square finite in float32.


def _clipped_exp(raw: np.ndarray) -> np.ndarray:
    clipped = raw.clip(-MAX_EXPONENT, MAX_EXPONENT)
    return np.exp(clipped, out=clipped)


class Loss(ABC):
    """Half a deviance, so that a decrease in its sum is a gain in log-likelihood times the dispersion."""

    output_count: int = 1
    is_classification: bool = False  # Whether the dispersion is known to be 1.
    max_step: float = 4.0  # The limit on a weight's Newton step, beyond which the Hessian is unreliable.

    @abstractmethod
    def compute_loss(self, targets: np.ndarray, raw: np.ndarray) -> np.ndarray:
        """Return the loss of each row."""

    @abstractmethod
    def compute_gradient_hessian(self, targets: np.ndarray, raw: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the first and second derivatives with respect to `raw`."""

    def compute_loss_and_derivatives(self, targets: np.ndarray, raw: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the results of `compute_loss` and `compute_gradient_hessian`, as three distinct arrays."""
        return self.compute_loss(targets, raw), *self.compute_gradient_hessian(targets, raw)

    @abstractmethod
    def compute_baseline(self, means: np.ndarray) -> np.ndarray:
        """Return the initial raw score of each output, given the `means` of its targets."""

    @abstractmethod
    def compute_mean_derivative(self, mean: float) -> float:
        """Return the derivative of the mean with respect to the raw score."""

    def get_output_targets(self, targets: np.ndarray, output: int) -> np.ndarray:
        """Return the targets of the output with index `output`."""
        return targets


class BinomialLoss(Loss):
    """Log-loss of two classes. The raw score is the log-odds of class 1."""

    is_classification = True

    def compute_loss_and_derivatives(self, targets: np.ndarray, raw: np.ndarray) -> tuple[np.ndarray, ...]:
        """All three follow from one exponential: the odds against the row's own class."""
        signs = 1 - 2 * targets
        odds = _clipped_exp(raw * signs)
        totals = odds + 1
        odds /= totals
        return np.log(totals), odds * signs, odds / totals  # log1p is four times slower, and no sum needs it.

    def compute_loss(self, targets: np.ndarray, raw: np.ndarray) -> np.ndarray:
        return self.compute_loss_and_derivatives(targets, raw)[0]

    def compute_gradient_hessian(self, targets: np.ndarray, raw: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        _, gradient, hessian = self.compute_loss_and_derivatives(targets, raw)
        return gradient, hessian

    def compute_baseline(self, means: np.ndarray) -> np.ndarray:
        return np.log(means / (1 - means))

    def compute_mean_derivative(self, mean: float) -> float:
        return mean * (1 - mean)


@dataclass
class MultinomialLoss(BinomialLoss):
    """Log-loss of a softmax. With the other scores fixed, one class's score has a `BinomialLoss` with an offset."""

    output_count: int

    def compute_probabilities(self, raw: np.ndarray) -> np.ndarray:
        odds = _clipped_exp(raw - raw.max(axis=0))
        total = odds[0].copy()
        for row in odds[1:]:  # NumPy's own sum would add the classes in another order for a block of one row.
            total += row
        odds /= total
        return odds

    def compute_loss_and_derivatives(self, targets: np.ndarray, raw: np.ndarray) -> tuple[np.ndarray, ...]:
        """Only the diagonal of the Hessian is returned. Its other entries are -p_i * p_j."""
        gradient = self.compute_probabilities(raw)
        losses = -np.log(gradient.take(targets.astype(np.intp) * len(targets) + np.arange(len(targets))))
        hessian = 1 - gradient
        hessian *= gradient
        gradient -= targets == np.arange(self.output_count, dtype=targets.dtype)[:, None]
        return losses, gradient, hessian

    def compute_baseline(self, means: np.ndarray) -> np.ndarray:
        return np.log(means)

    def get_output_targets(self, targets: np.ndarray, output: int) -> np.ndarray:
        return (targets == output).astype(targets.dtype)


def create_log_loss(class_count: int) -> Loss:
    return BinomialLoss() if class_count == 2 else MultinomialLoss(class_count)


class SquaredErrorLoss(Loss):
    max_step = np.inf

    def compute_loss(self, targets: np.ndarray, raw: np.ndarray) -> np.ndarray:
        return np.square(raw - targets) / 2

    def compute_gradient_hessian(self, targets: np.ndarray, raw: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return raw - targets, np.ones_like(raw)

    def compute_baseline(self, means: np.ndarray) -> np.ndarray:
        return means

    def compute_mean_derivative(self, mean: float) -> float:
        return 1.0


@dataclass
class PinballLoss(SquaredErrorLoss):
    """A quantile's loss, smoothed by a logistic kernel so that it has a Hessian (He et al. 2023)."""

    quantile: float
    bandwidth: float
    initial_score: float = 0.0  # The targets' own quantile.
    max_step = 1.0

    def compute_loss(self, targets: np.ndarray, raw: np.ndarray) -> np.ndarray:
        residuals = targets - raw
        smoothing = self.bandwidth * np.log1p(_clipped_exp(-np.abs(residuals) / self.bandwidth))
        return self.quantile * residuals + np.maximum(-residuals, 0) + smoothing

    def compute_gradient_hessian(self, targets: np.ndarray, raw: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        odds = _clipped_exp((raw - targets) / self.bandwidth)
        complement = 1 / (1 + odds)
        return odds * complement - self.quantile, odds * complement * complement / self.bandwidth

    def compute_baseline(self, means: np.ndarray) -> np.ndarray:
        return np.array([self.initial_score])


class PoissonLoss(Loss):
    """The raw score is the logarithm of a rate. A count over an exposure is that rate, weighted by the exposure."""

    max_step = 2.0

    def compute_loss(self, targets: np.ndarray, raw: np.ndarray) -> np.ndarray:
        return targets * (np.log(np.maximum(targets, 1e-30)) - raw - 1) + _clipped_exp(raw)

    def compute_gradient_hessian(self, targets: np.ndarray, raw: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        means = _clipped_exp(raw)
        return means - targets, means

    def compute_baseline(self, means: np.ndarray) -> np.ndarray:
        return np.log(means)

    def compute_mean_derivative(self, mean: float) -> float:
        return mean


class GammaLoss(PoissonLoss):
    def compute_loss(self, targets: np.ndarray, raw: np.ndarray) -> np.ndarray:
        return targets * _clipped_exp(-raw) + raw - np.log(np.maximum(targets, 1e-30)) - 1

    def compute_gradient_hessian(self, targets: np.ndarray, raw: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ratios = targets * _clipped_exp(-raw)
        return 1 - ratios, ratios


@dataclass
class TweedieLoss(PoissonLoss):
    """A compound Poisson-gamma amount, whose variance is proportional to its mean to a `power` between 1 and 2."""

    power: float

    def _compute_mean_powers(self, raw: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean to the powers 1 - p and 2 - p."""
        return _clipped_exp((1 - self.power) * raw), _clipped_exp((2 - self.power) * raw)

    def compute_loss(self, targets: np.ndarray, raw: np.ndarray) -> np.ndarray:
        low, high = 1 - self.power, 2 - self.power
        low_power, high_power = self._compute_mean_powers(raw)
        return np.maximum(targets, 0) ** high / (low * high) - targets * low_power / low + high_power / high

    def compute_gradient_hessian(self, targets: np.ndarray, raw: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        low_power, high_power = self._compute_mean_powers(raw)
        actual = targets * low_power
        return high_power - actual, (2 - self.power) * high_power + (self.power - 1) * actual
