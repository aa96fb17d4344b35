"""After TensorFlow 2.15, even the oracle needs the Estimator that `install` leaves behind."""

import tensorflow  # noqa: F401

from tfra_compat import versions
from tfra_compat.patches import removed

if not versions.has_estimator():
    with removed.brought_back():
        pass
