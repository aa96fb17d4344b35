"""Every optimizer that has a sparse update, with the options that change its arithmetic."""

from functools import partial

import tensorflow.compat.v1 as tf

_keras = tf.keras.optimizers.legacy
_L1_L2 = {"l1_regularization_strength": 0.05, "l2_regularization_strength": 0.1}


def _decaying_rate():
    return tf.train.exponential_decay(0.2, tf.train.get_or_create_global_step(), 1, 0.8)


def _adagrad_da():
    # Its own copy of the step, since `minimize` would advance the global one during the update.
    return tf.train.AdagradDAOptimizer(0.1, tf.constant(3, tf.int64), **_L1_L2)


TRAIN_OPTIMIZERS = {
    "sgd": lambda: tf.train.GradientDescentOptimizer(_decaying_rate()),
    "momentum": partial(tf.train.MomentumOptimizer, 0.1, 0.9),
    "nesterov": partial(tf.train.MomentumOptimizer, 0.1, 0.8, use_nesterov=True),
    "adagrad": partial(tf.train.AdagradOptimizer, 0.1, 0.5, use_locking=True),
    "adagrad_da": _adagrad_da,
    "adadelta": partial(tf.train.AdadeltaOptimizer, 1.0, 0.9, 1e-3),
    "ftrl": partial(tf.train.FtrlOptimizer, 0.1, beta=0.2, **_L1_L2),
    "ftrl_shrinkage": partial(
        tf.train.FtrlOptimizer, 0.1, -0.7, l2_shrinkage_regularization_strength=0.1, **_L1_L2
    ),
    "proximal_sgd": partial(tf.train.ProximalGradientDescentOptimizer, 0.1, **_L1_L2),
    "proximal_adagrad": partial(tf.train.ProximalAdagradOptimizer, 0.1, **_L1_L2),
    "rmsprop": partial(tf.train.RMSPropOptimizer, 0.05, 0.8, momentum=0.5),
    "rmsprop_centered": partial(tf.train.RMSPropOptimizer, 0.05, centered=True),
    "adam": lambda: tf.train.AdamOptimizer(_decaying_rate(), 0.8, 0.95, 1e-4),
}

KERAS_OPTIMIZERS = {
    "keras_sgd": partial(_keras.SGD, 0.1, decay=0.1, clipvalue=0.3),
    "keras_momentum": partial(_keras.SGD, 0.1, 0.9),
    "keras_nesterov": partial(_keras.SGD, 0.1, 0.8, nesterov=True),
    "keras_adagrad": partial(_keras.Adagrad, 0.1, 0.2, 1e-2, clipnorm=0.5),
    "keras_adadelta": partial(_keras.Adadelta, 1.0, 0.9, 1e-3),
    "keras_ftrl": partial(_keras.Ftrl, 0.1, beta=0.2, **_L1_L2),
    "keras_ftrl_shrinkage": partial(
        _keras.Ftrl, 0.1, -0.7, l2_shrinkage_regularization_strength=0.1
    ),
    "keras_rmsprop": partial(_keras.RMSprop, 0.05),
    "keras_rmsprop_centered": partial(_keras.RMSprop, 0.05, centered=True),
    "keras_rmsprop_momentum": partial(_keras.RMSprop, 0.05, momentum=0.5),
    "keras_rmsprop_centered_momentum": partial(_keras.RMSprop, 0.05, momentum=0.5, centered=True),
    "keras_adam": partial(_keras.Adam, 0.05, 0.8, 0.95, global_clipnorm=1.0),
    "keras_amsgrad": partial(_keras.Adam, 0.05, 0.8, 0.7, amsgrad=True),
    "keras_adamax": partial(_keras.Adamax, 0.05),
    "keras_nadam": partial(_keras.Nadam, 0.05),
}

OPTIMIZERS = {**TRAIN_OPTIMIZERS, **KERAS_OPTIMIZERS}
