// StreamedBundle, as Python calls it: tfra_compat/checkpoints/partitions.py is the other side.

#include <cstring>

#include "kernels/ops/python_reply.h"

namespace tfra_compat::python_reader {

extern "C" {

Reply* TfraCompatWriterOpen(Bytes prefix) {
  return Answer(nullptr, [&](Reply& out) { out.output.emplace(out.subject.checkpoint = prefix); });
}

// The others take the reply to that. `sizes` is an array of int64.
Reply* TfraCompatWriterBegin(Reply* in, Bytes name, Bytes slice, int64_t dtype, Bytes sizes) {
  return Answer(in, [&](Reply&) {
    Shape shape(sizes.size / sizeof(int64_t));
    if (!shape.empty()) std::memcpy(shape.data(), sizes.data, sizes.size);
    in->output.value().Begin(name, slice, static_cast<tf::DataType>(dtype), ShapeOf(shape));
  });
}

Reply* TfraCompatWriterAppend(Reply* in, Bytes values) {
  return Answer(
      in, [&](Reply&) { in->output.value().Append(absl::string_view(values.data, values.size)); });
}

Reply* TfraCompatWriterFinish(Reply* in) {
  return Answer(in, [&](Reply&) { in->output.value().Finish(); });
}

Reply* TfraCompatWriterClose(Reply* in) {
  return Answer(in, [&](Reply&) { in->output.reset(); });
}

}  // extern "C"
}  // namespace tfra_compat::python_reader
