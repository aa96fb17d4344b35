"""The feature columns of `tf.contrib.layers`.

They cannot be aliases of `tf.feature_column`'s, or old checkpoints would load and give wrong
numbers: variable names, the order of columns, the default initializer and the hash of a cross all
differ. They do implement its interface, so canned estimators accept them, as they used to.
"""
