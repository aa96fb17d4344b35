"""Prepares this process for a storage. A graph says where a table is, but holds no password."""

from __future__ import annotations

import ctypes

from tfra_compat.building import stamp, toolchain
from tfra_compat.native import LIBRARY
from tfra_compat.storage_location import StorageLocation

REDIS_LIBRARY = LIBRARY.with_name(stamp.REDIS)


def prepare(location: StorageLocation) -> None:
    """Call it before an op uses `location`. Raises ImportError if Redis storage was not built."""
    if not location.is_redis:
        return
    try:
        library = ctypes.CDLL(str(REDIS_LIBRARY))
    except OSError as error:
        raise ImportError(
            f"Redis storage is not available. {toolchain.GET_HIREDIS} Then run "
            f"`tfra-compat doctor`, which builds it. The cause: {error}"
        ) from None
    if location.password is not None:
        password = location.password.encode()
        library.TfraCompatSetRedisPassword(location.encode(), password, len(password))
