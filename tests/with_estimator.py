"""After TensorFlow 2.15, even the oracle needs the Estimator that `install` leaves behind.

`make test-current` gives this to pytest as a plugin. It loads none of the package's ops.
"""

from tfra_compat.patches import removed

with removed.brought_back():
    pass
