// BundleTensorWriter, as Python calls it: tfra_compat/checkpoints/partitions.py is the other side.

#include <cstring>

#include "kernels/ops/checkpoint_folder.h"
#include "kernels/ops/python_reply.h"

namespace tfra_compat::python_reader {

extern "C" {

Reply* TfraCompatWriterOpen(Bytes prefix) {
  return Answer(nullptr, [&](Reply& out) {
    Check(tf::Env::Default()->RecursivelyCreateDir(FolderOf(out.subject.checkpoint = prefix)));
    out.output.emplace(prefix);
  });
}

// The others take the reply to that. `sizes` is an array of int64.
Reply* TfraCompatWriterBegin(Reply* in, Bytes name, Bytes slice, int64_t dtype, Bytes sizes) {
  return Answer(in, [&](Reply&) {
    Shape shape(sizes.size / sizeof(int64_t));
    if (!shape.empty()) std::memcpy(shape.data(), sizes.data, sizes.size);
    if (!tf::DataTypeCanUseMemcpy(static_cast<tf::DataType>(dtype))) {
      Fail(ErrorCode::kInvalidArgument, "only a tensor of numbers can be streamed");
    }
    in->output.value().Start(name, slice, static_cast<tf::DataType>(dtype), ShapeOf(shape));
  });
}

Reply* TfraCompatWriterAppend(Reply* in, Bytes values) {
  return Answer(in, [&](Reply&) {
    in->output.value().Continue(absl::string_view(values.data, values.size));
  });
}

Reply* TfraCompatWriterFinish(Reply* in) {
  return Answer(in, [&](Reply&) { in->output.value().Finish(); });
}

Reply* TfraCompatWriterClose(Reply* in) {
  return Answer(in, [&](Reply&) { in->output.reset(); });
}

}  // extern "C"
}  // namespace tfra_compat::python_reader
