"""The files here are named check_*.py, so that the main test process never collects them."""

import pytest

import tfra_compat
from tfra_compat import tf1


@pytest.fixture(autouse=True)
def tf1_mode():
    tf1.install()
    import tensorflow as tf

    with tf.Graph().as_default():
        yield
    tfra_compat.uninstall()
    tf1.uninstall()
