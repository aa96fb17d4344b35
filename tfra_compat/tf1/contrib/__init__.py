"""`tf.contrib`. `tree` lists its names; the other modules hold what had to be written anew."""
