// What `tfra-compat doctor` runs on each GPU.

#ifndef GPU_TRIAL_H_
#define GPU_TRIAL_H_

// Opens the device, updates a small table there, and checks every row. Gives "" if all is well, and
// otherwise the cause and the remedy on a line each. The text lasts until this thread's next call.
extern "C" const char* TfraCompatTryGpu(int device);

#endif  // GPU_TRIAL_H_
