"""Python runs this first in the processes of a test that uses the fixture `quick_children`."""

import atexit
import gc

gc.set_threshold(50_000)
# The last collection would walk all of TensorFlow once more.
atexit.register(gc.freeze)
