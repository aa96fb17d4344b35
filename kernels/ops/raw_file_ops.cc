// TFRA's raw files: `<stem>-keys` and `<stem>-values`, two arrays with no header.
//
// These ops are stored in users' graphs, so their signatures are permanent.

#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "kernels/checkpoint/format.h"
#include "kernels/checkpoint/tfra_table.h"
#include "kernels/ops/explicit_resource.h"
#include "kernels/ops/signatures.h"
#include "kernels/ops/tensorflow_versions.h"
#include "tensorflow/core/platform/env.h"
#include "tensorflow/core/platform/path.h"

namespace tfra_compat {
namespace {

constexpr char kRawKeyType[] = "key_dtype: {int64, int32}";
constexpr char kRawValueType[] = "dtype: {float, double, half, bfloat16, int8, int32, int64, bool}";

// TFRA loads file i into its shard i unseen, so a row goes to file (key & routing_mask) mod n,
// whichever shard holds it here. The shards run this in turn. Unless they `append`, they write
// beside the files, and the last one puts the new files in their place.
REGISTER_OP("TfraCompatWriteRawFiles")
    .Input("shard: resource")
    .Input("stems: string")
    .Attr("columns: list(string)")
    .Attr("initials: list(string)")
    .Attr("routing_mask: int")
    .Attr("most_rows: int >= 1")
    .Attr("append: bool")
    .Attr("first: bool")
    .Attr("last: bool")
    .SetShapeFn(NoOutputs);

// Checks the files and cuts them into chunks: a stem, and a first row and a count. With
// `all_parts`, a stem stands for the files of every shard and rank of its table.
REGISTER_OP("TfraCompatListRawChunks")
    .Input("stems: string")
    .Output("chunk_stems: string")
    .Output("chunk_ranges: int64")
    .Attr(kRawKeyType)
    .Attr(kRawValueType)
    .Attr("dim: int >= 1")
    .Attr("most_rows: int >= 1")
    .Attr("all_parts: bool")
    .SetIsStateful()
    .SetShapeFn([](InferenceContext* c) {
      c->set_output(0, c->Vector(c->UnknownDim()));
      c->set_output(1, c->Matrix(c->UnknownDim(), 2));
      return Status();
    });

REGISTER_OP("TfraCompatReadRawChunk")
    .Input("stem: string")
    .Input("range: int64")
    .Output("keys: key_dtype")
    .Output("rows: dtype")
    .Attr(kRawKeyType)
    .Attr(kRawValueType)
    .Attr("dim: int >= 1")
    .SetIsStateful()
    .SetShapeFn([](InferenceContext* c) {
      int64_t dim;
      TF_RETURN_IF_ERROR(c->GetAttr("dim", &dim));
      c->set_output(0, c->Vector(c->UnknownDim()));
      c->set_output(1, c->Matrix(c->UnknownDim(), dim));
      return Status();
    });

std::vector<std::string> StemsIn(const tf::Tensor& tensor) {
  const std::vector<std::string_view> stems = TextsIn(tensor);
  if (stems.empty()) Fail(ErrorCode::kInvalidArgument, "no file is named");
  std::vector<std::string> paths;
  // A folder may end in a slash, and to an object store `a//b` is not `a/b`.
  for (const std::string_view stem : stems) {
    paths.push_back(tf::io::JoinPath(tf::io::Dirname(stem), tf::io::Basename(stem)));
  }
  return paths;
}

class WriteRawFilesKernel : public Kernel {
 public:
  explicit WriteRawFilesKernel(tf::OpKernelConstruction* c)
      : Kernel(c),
        column_(ColumnsAttr(c).front()),
        routing_mask_(Attr<int64_t>(c, "routing_mask")),
        most_rows_(Attr<int64_t>(c, "most_rows")),
        append_(Attr<bool>(c, "append")),
        first_(Attr<bool>(c, "first")),
        last_(Attr<bool>(c, "last")) {}

 private:
  struct File {
    std::string path;
    std::unique_ptr<tf::WritableFile> stream = nullptr;
    std::string pending = {};
  };

  void Run(tf::OpKernelContext* context, Subject& subject) override {
    const auto resource = ExplicitInput(context, 0, subject);
    ExplicitShard& shard = *resource->shard;
    if (resource->key_dtype == tf::DT_STRING || shard.holds_texts()) {
      Fail(ErrorCode::kInvalidArgument, "raw files cannot hold strings");
    }
    tf::Env* env = context->env();
    const std::vector<std::string> stems = StemsIn(context->input(1));
    std::vector<File> files;  // Keys, then values, for each stem.
    for (const std::string& stem : stems) {
      for (const char* part : {"-keys", "-values"}) files.push_back(Open(env, stem + part));
    }

    const size_t key_bytes = tf::DataTypeSize(resource->key_dtype);
    const size_t row_bytes = shard.storage().spec().row_bytes();
    const size_t chunk_rows = std::min<size_t>(most_rows_, RowsPerChunk(row_bytes));
    shard.Export(shard.Column(column_), chunk_rows, [&](KeyList& keys, AnyRows rows) {
      for (size_t i = 0; i < keys.size(); ++i) {
        File* pair = &files[2 * FloorMod(keys.numbers[i] & routing_mask_, stems.size())];
        // Little-endian, so an int32 is the start of its int64.
        pair[0].pending.append(reinterpret_cast<const char*>(&keys.numbers[i]), key_bytes);
        pair[1].pending.append(rows.bytes + i * row_bytes, row_bytes);
      }
      for (File& file : files) Check(file.stream->Append(std::exchange(file.pending, {})));
    });
    for (File& file : files) Check(file.stream->Close());
    if (!last_ || append_) return;

    // New keys must never be found beside old values, so an interrupted save leaves keys missing.
    for (size_t i = 0; i < files.size(); i += 2) {
      if (env->FileExists(files[i].path).ok()) Check(env->DeleteFile(files[i].path));
    }
    for (auto file = files.rbegin(); file != files.rend(); ++file) PutInPlace(env, file->path);
  }

  void PutInPlace(tf::Env* env, const std::string& path) const {
    uint64_t size;
    Check(env->GetFileSize(DraftOf(path), &size));
    if (size > 0) return Check(env->RenameFile(DraftOf(path), path));
    // S3 cannot rename an empty file.
    Check(tf::WriteStringToFile(env, path, ""));
    Check(env->DeleteFile(DraftOf(path)));
  }

  std::string DraftOf(const std::string& path) const { return append_ ? path : path + ".partial"; }

  File Open(tf::Env* env, const std::string& path) const {
    File file{path};
    if (first_) {
      Check(env->RecursivelyCreateDir(std::string(tf::io::Dirname(path))));
    } else if (!env->FileExists(DraftOf(path)).ok()) {
      Fail(ErrorCode::kNotFound, "the first shard's ", DraftOf(path),
           " is not there. All the table's devices must see the same folder");
    }
    Check(first_ && !append_ ? env->NewWritableFile(DraftOf(path), &file.stream)
                             : env->NewAppendableFile(DraftOf(path), &file.stream));
    // S3 may not upload a file that nothing was appended to.
    Check(file.stream->Append(absl::string_view("")));
    return file;
  }

  const ColumnSpec column_;
  const int64_t routing_mask_, most_rows_;
  const bool append_, first_, last_;
};

// The stems of all shards and ranks of the table that `stem` is a part of.
std::vector<std::string> AllParts(tf::Env* env, const std::string& stem) {
  const std::string folder(tf::io::Dirname(stem)), name(tf::io::Basename(stem));
  const std::string table = name.substr(0, name.rfind("_mht_"));
  std::vector<std::string> children, stems;
  Check(env->GetChildren(folder, &children));
  std::set<std::pair<long long, long long>> layouts;
  for (const std::string& child : children) {
    const auto part = TfraShardName::Parse(child);
    if (!part || !part->is_raw_file || part->table != table) continue;
    layouts.emplace(part->shards, part->ranks);
    stems.push_back(tf::io::JoinPath(folder, part->stem));
  }
  const std::string what = tf::io::JoinPath(folder, table) + "_mht_*";
  if (stems.empty()) Fail(ErrorCode::kNotFound, "there are no files ", what);
  if (layouts.size() > 1) Fail(ErrorCode::kDataLoss, what, " are not all from the same save");
  const auto [shards, ranks] = *layouts.begin();
  if (static_cast<long long>(stems.size()) != shards * ranks) {
    Fail(ErrorCode::kDataLoss, what, " are ", stems.size(), " parts of ", shards * ranks);
  }
  return stems;
}

class ListRawChunksKernel : public Kernel {
 public:
  explicit ListRawChunksKernel(tf::OpKernelConstruction* c)
      : Kernel(c),
        key_dtype_(Attr<tf::DataType>(c, "key_dtype")),
        dtype_(Attr<tf::DataType>(c, "dtype")),
        dim_(Attr<int32_t>(c, "dim")),
        most_rows_(Attr<int64_t>(c, "most_rows")),
        all_parts_(Attr<bool>(c, "all_parts")) {}

 private:
  void Run(tf::OpKernelContext* context, Subject&) override {
    tf::Env* env = context->env();
    std::vector<std::string> stems = StemsIn(context->input(0)), chunk_stems;
    if (all_parts_) stems = AllParts(env, stems.front());
    const uint64_t key_bytes = tf::DataTypeSize(key_dtype_);
    const uint64_t row_bytes = dim_ * tf::DataTypeSize(dtype_);
    const uint64_t chunk_rows = std::min<uint64_t>(most_rows_, RowsPerChunk(row_bytes));
    std::vector<int64_t> ranges;
    for (const std::string& stem : stems) {
      uint64_t keys, values;
      Check(env->GetFileSize(stem + "-keys", &keys));
      Check(env->GetFileSize(stem + "-values", &values));
      const uint64_t rows = keys / key_bytes;
      if (keys % key_bytes != 0 || values % row_bytes != 0 || values / row_bytes != rows) {
        Fail(ErrorCode::kInvalidArgument, stem, " has ", keys, " bytes of keys and ", values,
             " of values, which are not ", tf::DataTypeString(key_dtype_), " keys with rows of ",
             dim_, " ", tf::DataTypeString(dtype_), " values");
      }
      for (uint64_t start = 0; start < rows; start += chunk_rows) {
        chunk_stems.push_back(stem);
        ranges.push_back(start);
        ranges.push_back(std::min(chunk_rows, rows - start));
      }
    }
    const int64_t chunks = chunk_stems.size();
    std::copy_n(chunk_stems.data(), chunks,
                Output(context, 0, {chunks})->flat<tf::tstring>().data());
    std::copy(ranges.begin(), ranges.end(),
              Output(context, 1, {chunks, 2})->flat<int64_t>().data());
  }

  const tf::DataType key_dtype_, dtype_;
  const int64_t dim_, most_rows_;
  const bool all_parts_;
};

class ReadRawChunkKernel : public Kernel {
 public:
  explicit ReadRawChunkKernel(tf::OpKernelConstruction* c)
      : Kernel(c), dim_(Attr<int32_t>(c, "dim")) {}

 private:
  // The files stay open from one chunk to the next, because GCS fetches 64 MiB after each open.
  struct Cursor {
    std::string stem;
    int64_t row = 0;
    uint64_t key_bytes = 0;
    std::unique_ptr<tf::RandomAccessFile> keys = nullptr, values = nullptr;
  };

  void Run(tf::OpKernelContext* context, Subject&) override {
    const std::string stem = StemsIn(context->input(0)).front();
    const auto range = context->input(1).unaligned_flat<int64_t>();
    if (range.size() != 2 || range(0) < 0 || range(1) < 1) {
      Fail(ErrorCode::kInvalidArgument, "a range is a first row and a positive count");
    }
    const int64_t start = range(0), rows = range(1);
    std::optional<Cursor> cursor = Exchange(std::nullopt);
    // A load starts at row 0, so it never goes on in files that an earlier one left open.
    if (!cursor || cursor->stem != stem || cursor->row != start) cursor = Open(stem);
    tf::Tensor* keys = Output(context, 0, {rows});
    Fill(*cursor->keys, start, keys);
    Fill(*cursor->values, start, Output(context, 1, {rows, dim_}));
    cursor->row = start + rows;
    const uint64_t key_bytes = cursor->row * tf::DataTypeSize(keys->dtype());
    if (key_bytes < cursor->key_bytes) Exchange(std::move(cursor));
  }

  static Cursor Open(const std::string& stem) {
    Cursor cursor{stem};
    Check(tf::Env::Default()->GetFileSize(stem + "-keys", &cursor.key_bytes));
    Check(tf::Env::Default()->NewRandomAccessFile(stem + "-keys", &cursor.keys));
    Check(tf::Env::Default()->NewRandomAccessFile(stem + "-values", &cursor.values));
    return cursor;
  }

  std::optional<Cursor> Exchange(std::optional<Cursor> cursor) {
    const std::lock_guard lock(mutex_);
    return std::exchange(cursor_, std::move(cursor));
  }

  static void Fill(const tf::RandomAccessFile& file, uint64_t start, tf::Tensor* out) {
    const size_t bytes = out->TotalBytes();
    absl::string_view read;
    Check(ReadAt(file, start * (bytes / out->dim_size(0)), bytes, &read, BytesOf(out)));
    if (read.data() != BytesOf(out)) std::memcpy(BytesOf(out), read.data(), read.size());
  }

  const int64_t dim_;
  std::mutex mutex_;
  std::optional<Cursor> cursor_;
};

TFRA_COMPAT_REGISTER(WriteRawFiles);
TFRA_COMPAT_REGISTER(ListRawChunks);
TFRA_COMPAT_REGISTER(ReadRawChunk);

}  // namespace
}  // namespace tfra_compat
