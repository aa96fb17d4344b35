"""Speed and memory beside stock TensorFlow and TFRA: `make bench`."""
