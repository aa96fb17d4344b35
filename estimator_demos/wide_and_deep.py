"""Predicts whether a person earns over $50,000, with the canned wide-and-deep estimator.

An ordinary feature-column program. It reads `adult.data` and `adult.test` as the UCI Machine
Learning Repository gives them: Barry Becker and Ronny Kohavi's extract of the 1994 US Census
(CC BY 4.0).
"""

import json

import tensorflow.compat.v1 as tf
from absl import app, flags

flags.DEFINE_string("train_data", None, "Path of adult.data.", required=True)
flags.DEFINE_string("eval_data", None, "Path of adult.test.", required=True)
flags.DEFINE_string("model_dir", None, "Training resumes from here.", required=True)
flags.DEFINE_integer("train_steps", 2000, "Steps to add to the checkpoint's.", lower_bound=1)
flags.DEFINE_integer("batch_size", 128, "People per step.", lower_bound=1)
FLAGS = flags.FLAGS

FIELDS = {
    "age": 0.0,
    "workclass": "",
    "census_weight": 0.0,
    "education": "",
    "education_years": 0.0,
    "marital_status": "",
    "occupation": "",
    "relationship": "",
    "race": "",
    "sex": "",
    "capital_gain": 0.0,
    "capital_loss": 0.0,
    "hours_per_week": 0.0,
    "native_country": "",
    "income": "",
}
RELATIONSHIPS = ["Husband", "Wife", "Own-child", "Other-relative", "Unmarried", "Not-in-family"]


def input_fn(path, training):
    def parse(lines):
        lines = tf.strings.regex_replace(lines, ", +", ",")
        values = tf.io.decode_csv(lines, [[default] for default in FIELDS.values()])
        features = dict(zip(FIELDS, values))
        # The labels of adult.test end with a full stop.
        return features, tf.strings.regex_full_match(features.pop("income"), r">50K\.?")

    # adult.test opens with a comment, and both files end with an empty line.
    lines = tf.data.TextLineDataset(path)
    lines = lines.filter(lambda line: tf.strings.regex_full_match(line, r"[^|].*"))
    if training:
        lines = lines.cache().shuffle(40000).repeat()
    return lines.batch(FLAGS.batch_size).map(parse).prefetch(2)


def feature_columns():
    fc = tf.feature_column

    def hashed(name):
        return fc.categorical_column_with_hash_bucket(name, 1000)

    def bucketized(name, boundaries):
        return fc.bucketized_column(fc.numeric_column(name), boundaries)

    def scaled(name, scale):
        return fc.numeric_column(name, normalizer_fn=lambda value: value / scale)

    relationship = fc.categorical_column_with_vocabulary_list("relationship", RELATIONSHIPS)
    workclass = hashed("workclass")
    education = hashed("education")
    marital_status = hashed("marital_status")
    occupation = hashed("occupation")
    country = hashed("native_country")
    age = bucketized("age", [18, 25, 30, 35, 40, 45, 50, 55, 60, 65])

    wide = [
        relationship,
        workclass,
        education,
        marital_status,
        occupation,
        age,
        bucketized("capital_gain", [1, 3000, 5000, 7000, 10000]),
        bucketized("capital_loss", [1, 1500, 1800, 2000]),
        fc.crossed_column(["education", "occupation"], 10000),
        fc.crossed_column([age, "education", "occupation"], 100000),
    ]
    deep = [
        scaled("age", 100),
        scaled("education_years", 16),
        scaled("hours_per_week", 100),
        fc.indicator_column(relationship),
        fc.embedding_column(education, 8),
        fc.embedding_column(occupation, 8),
        fc.embedding_column(country, 8),
    ]
    return wide, deep


def main(_):
    wide, deep = feature_columns()
    estimator = tf.estimator.DNNLinearCombinedClassifier(
        model_dir=FLAGS.model_dir,
        linear_feature_columns=wide,
        dnn_feature_columns=deep,
        dnn_hidden_units=[64, 32],
        input_layer_partitioner=tf.min_max_variable_partitioner(2, min_slice_size=8 << 10),
        config=tf.estimator.RunConfig(tf_random_seed=1),
    )
    estimator.train(lambda: input_fn(FLAGS.train_data, training=True), steps=FLAGS.train_steps)
    metrics = estimator.evaluate(lambda: input_fn(FLAGS.eval_data, training=False))
    print(json.dumps({name: value.item() for name, value in metrics.items()}))


if __name__ == "__main__":
    app.run(main)
