// How Python calls the reader and the writer of checkpoints.
//
// They are plain functions and no ops, so they need no graph, no Session and no thread. Each
// returns a Reply, which is a list of named numbers and byte strings. To tell Python more, add a
// field. A reply also stands for what it has opened, and later calls take it for that.

#ifndef KERNELS_OPS_PYTHON_REPLY_H_
#define KERNELS_OPS_PYTHON_REPLY_H_

#include <deque>

#include "kernels/checkpoint/saved_table.h"
#include "kernels/ops/bundle_writer.h"
#include "kernels/ops/support.h"

namespace tfra_compat::python_reader {

struct Bytes {
  const char* data;
  int64_t size;
  operator std::string() const { return std::string(data, size); }
};

struct Field {
  const char* name;
  Bytes value;  // Without data, its size is the number that the field holds.
};

struct Reply {
  void Add(const char* name, int64_t number) { fields.push_back({name, {nullptr, number}}); }
  void Add(const char* name, std::string bytes) {
    const std::string& kept = strings.emplace_back(std::move(bytes));
    fields.push_back({name, {kept.data(), static_cast<int64_t>(kept.size())}});
  }

  std::vector<Field> fields;
  std::deque<std::string> strings;
  Subject subject;
  std::shared_ptr<TensorReader> file;
  std::optional<SavedTable> table;
  std::optional<SavedTable::Rows> rows;
  std::optional<BundleTensorWriter> output;
};

// Null if there is no memory even for an error.
template <typename Work>
Reply* Answer(const Reply* about, Work&& work) noexcept try {
  auto reply = std::make_unique<Reply>();
  if (about) reply->subject = about->subject, reply->file = about->file;
  if (const Status status = Catching(reply->subject, [&] { work(*reply); }); !status.ok()) {
    reply->Add("error_code", static_cast<int64_t>(CodeOf(status)));
    reply->Add("error", std::string(MessageOf(status)));
  }
  return reply.release();
} catch (const std::bad_alloc&) {
  return nullptr;
}

}  // namespace tfra_compat::python_reader

#endif  // KERNELS_OPS_PYTHON_REPLY_H_
