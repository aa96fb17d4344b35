"""What the native libraries are made of. Bazel, the package's builder and make all read this.

So each value is a list of plain strings on one line. Paths are patterns from the project's root.

The files of one pattern are compiled together, as one unit that includes them all. That takes less
than half the time, because headers and templates are compiled once. So no two files of a folder may
give one name to different things, even in unnamed namespaces.
"""

# Without contraction, every CPU gets the same bits. Without errno, sqrt vectorises. Without
# interposition, a shared library inlines its own functions.
FLAGS = ["-std=c++17", "-O3", "-DNDEBUG", "-fPIC", "-ffp-contract=off", "-fno-math-errno", "-fno-semantic-interposition"]

# _ops.so is these three. Only OPS includes TensorFlow's headers.
TABLE = ["kernels/table/*.cc"]
CHECKPOINT = ["kernels/checkpoint/*.cc"]
OPS = ["kernels/ops/*.cc"]

# _redis.so is REDIS and TABLE.
REDIS = ["kernels/redis/*.cc"]

# _gpu.so is these two. Only GPU_DEVICE goes through nvcc.
GPU = ["gpu/*.cc", "gpu/table/*.cc", "kernels/table/rules.cc"]
GPU_DEVICE = ["gpu/backend_cuda.cu"]

# All that the sources above include.
HEADERS = ["kernels/table/*.h", "kernels/checkpoint/*.h", "kernels/ops/*.h", "gpu/*.h", "kernels/redis/*.h"]
STORAGE_HEADERS = ["gpu/kernels/*.h", "gpu/table/*.h"]

# With TABLE and CHECKPOINT, a program that tests them.
TESTS = ["kernels/tests/*.cc"]
