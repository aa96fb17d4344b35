#include "kernels/ops/bundle_index.h"

#include "kernels/ops/support.h"
#include "tensorflow/core/lib/io/table_builder.h"
#include "tensorflow/core/lib/io/table_options.h"
#include "tensorflow/core/util/tensor_bundle/naming.h"
#include "tensorflow/core/util/tensor_bundle/tensor_bundle.h"

namespace tfra_compat {

BundleIndex BundleIndex::Read(const std::string& prefix) {
  const std::string path = tf::MetaFilename(prefix);
  const auto check = [&](const Status& status) {
    if (CodeOf(status) == absl::StatusCode::kDataLoss) {
      Fail(ErrorCode::kDataLoss, path, " is damaged: ", MessageOf(status));
    }
    Check(status);
  };
  uint64_t size;
  std::unique_ptr<tf::RandomAccessFile> file;
  tf::table::Table* opened;
  Check(tf::Env::Default()->GetFileSize(path, &size));
  Check(tf::Env::Default()->NewRandomAccessFile(path, &file));
  check(tf::table::Table::Open({}, file.get(), size, &opened));
  const std::unique_ptr<tf::table::Table> table(opened);
  const std::unique_ptr<tf::table::Iterator> entry(table->NewIterator());
  BundleIndex index;
  for (entry->SeekToFirst(); entry->Valid(); entry->Next()) {
    index.entries.emplace_hint(index.entries.end(), entry->key(), entry->value());
  }
  check(entry->status());
  const auto header = index.entries.extract(tf::kHeaderEntryKey);
  if (!header || !index.header.ParseFromString(header.mapped())) {
    Fail(ErrorCode::kDataLoss, path, " has no header");
  }
  return index;
}

void BundleIndex::Write(const std::string& prefix, const std::string& suffix) const {
  std::unique_ptr<tf::WritableFile> file;
  Check(tf::Env::Default()->NewWritableFile(tf::MetaFilename(prefix) + suffix, &file));
  tf::table::Options options;
  options.compression = tf::table::kNoCompression;
  tf::table::TableBuilder table(options, file.get());
  table.Add(tf::kHeaderEntryKey, header.SerializeAsString());
  for (const auto& [key, entry] : entries) table.Add(key, entry);
  Check(table.Finish());
  Check(file->Close());
}

}  // namespace tfra_compat
