// For patches/forking.py. TensorFlow has no such call in Python.

#include "tensorflow/core/util/work_sharder.h"

// Kernels that the calling thread runs then do all their work on it.
extern "C" void TfraCompatUseOnlyThisThread() { tensorflow::SetPerThreadMaxParallelism(1); }
