"""What the native libraries are made of. Bazel, the package's builder and make all read this.

So each value is a list of plain strings on one line. Paths are patterns from the project's root.
"""

# Without contraction, every CPU gets the same bits. Without errno, sqrt vectorises.
FLAGS = ["-std=c++17", "-O3", "-DNDEBUG", "-fPIC", "-ffp-contract=off", "-fno-math-errno"]

# _ops.so is these three. Only OPS includes TensorFlow's headers.
TABLE = ["kernels/table/*.cc"]
CHECKPOINT = ["kernels/checkpoint/*.cc"]
OPS = ["kernels/ops/*.cc"]

# _redis.so is REDIS and TABLE.
REDIS = ["kernels/redis/*.cc"]

# _gpu.so is these two. Only GPU_DEVICE goes through nvcc.
GPU = ["gpu/*.cc", "gpu/table/*.cc", "kernels/table/rules.cc"]
GPU_DEVICE = ["gpu/backend_cuda.cu"]

# All that the sources above include. The ops see the GPU library through the headers in gpu/.
HEADERS = ["kernels/table/*.h", "kernels/checkpoint/*.h", "kernels/ops/*.h", "gpu/*.h"]
STORAGE_HEADERS = ["kernels/redis/*.h", "gpu/kernels/*.h", "gpu/table/*.h"]

# With TABLE and CHECKPOINT, a program that tests them.
TESTS = ["kernels/tests/*.cc"]
