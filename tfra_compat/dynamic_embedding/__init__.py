"""The API of TensorFlow Recommenders Addons (TFRA), on this package's tables.

It needs no `install()`, and importing it changes nothing in TensorFlow. The first table of a v1
graph applies patches/explicit_tables.py.
"""

from tfra_compat.dynamic_embedding import (
    data_flow,
    keras,
    math,
    ragged_embedding_ops,
    shadow_ops,
    train,
)
from tfra_compat.dynamic_embedding.creators import (
    CuckooHashTableConfig,
    CuckooHashTableCreator,
    FileSystemSaver,
    HkvEvictStrategy,
    HkvHashTableConfig,
    HkvHashTableCreator,
    KVCreator,
    RedisTableConfig,
    RedisTableCreator,
)
from tfra_compat.dynamic_embedding.lookups import (
    embedding_lookup,
    embedding_lookup_sparse,
    embedding_lookup_unique,
    safe_embedding_lookup_sparse,
)
from tfra_compat.dynamic_embedding.optimizer import DynamicEmbeddingOptimizer
from tfra_compat.dynamic_embedding.registry import GraphKeys
from tfra_compat.dynamic_embedding.restrict import (
    FrequencyRestrictPolicy,
    RestrictPolicy,
    TimestampRestrictPolicy,
)
from tfra_compat.dynamic_embedding.shadow import DEResourceVariable
from tfra_compat.dynamic_embedding.trainable import (
    ModelMode,
    TrainableWrapper,
    enable_inference_mode,
    enable_train_mode,
    get_model_mode,
    trainable_wrapper_filter,
)
from tfra_compat.dynamic_embedding.variable import Variable, get_variable
from tfra_compat.dynamic_embedding.warm_starting import WarmStartHook, warm_start

__all__ = [
    "CuckooHashTableConfig",
    "CuckooHashTableCreator",
    "DEResourceVariable",
    "DynamicEmbeddingOptimizer",
    "FileSystemSaver",
    "FrequencyRestrictPolicy",
    "GraphKeys",
    "HkvEvictStrategy",
    "HkvHashTableConfig",
    "HkvHashTableCreator",
    "KVCreator",
    "ModelMode",
    "RedisTableConfig",
    "RedisTableCreator",
    "RestrictPolicy",
    "TimestampRestrictPolicy",
    "TrainableWrapper",
    "Variable",
    "WarmStartHook",
    "data_flow",
    "embedding_lookup",
    "embedding_lookup_sparse",
    "embedding_lookup_unique",
    "enable_inference_mode",
    "enable_train_mode",
    "get_model_mode",
    "get_variable",
    "keras",
    "math",
    "ragged_embedding_ops",
    "safe_embedding_lookup_sparse",
    "shadow_ops",
    "train",
    "trainable_wrapper_filter",
    "warm_start",
]
