import pytest

# Nothing here may import TensorFlow: the launcher's tests run without it.
pytest.register_assert_rewrite("harness")
