// The reader of checkpoints, as Python calls it: tfra_compat/native/reader.py is the other side.

#include "absl/strings/match.h"
#include "kernels/checkpoint/key_fields.h"
#include "kernels/checkpoint/save.h"
#include "kernels/checkpoint/saved_policy.h"
#include "kernels/checkpoint/saved_range.h"
#include "kernels/checkpoint/slot_name.h"
#include "kernels/checkpoint/tfra_table.h"
#include "kernels/ops/bundle_index.h"
#include "kernels/ops/checkpoint_files.h"
#include "kernels/ops/checkpoint_folder.h"
#include "kernels/ops/python_reply.h"

namespace tfra_compat::python_reader {

extern "C" {

const Field* TfraCompatReaderFields(const Reply* reply, size_t* count) {
  *count = reply->fields.size();
  return reply->fields.data();
}

void TfraCompatReaderForget(Reply* reply) { delete reply; }

// TensorFlow's own function for Python reports every failure to list as NotFound.
Reply* TfraCompatReaderList(Bytes folder) {
  return Answer(nullptr, [&](Reply& out) {
    std::vector<std::string> names;
    Check(tf::Env::Default()->GetChildren(folder, &names));
    for (std::string& name : names) out.Add("name", std::move(name));
  });
}

Reply* TfraCompatReaderOpen(Bytes prefix) {
  return Answer(nullptr, [&](Reply& out) {
    out.file = OpenCheckpoint(out.subject.checkpoint = prefix);
    bool has_raw_files = false, has_tfra_shards = false;
    for (const std::string& name : out.file->NamesStartingWith("", SIZE_MAX)) {
      out.Add("name", name);
      if (const auto id = BaseNamedBy(name)) out.Add("base_id", *id);
      has_raw_files |= absl::EndsWith(name, "-shard_upsert_restore");
      has_tfra_shards |= TfraShardName::Parse(name).has_value();
    }
    out.Add("raw_folder", has_raw_files ? RawFolderBeside(prefix) : "");
    out.Add("has_tfra_shards", has_tfra_shards);
  });
}

Reply* TfraCompatReaderDataFiles(Bytes prefix) {
  return Answer(nullptr, [&](Reply& out) {
    out.Add("count", BundleIndex::Read(out.subject.checkpoint = prefix).header.num_shards());
  });
}

Reply* TfraCompatReaderFindTfra(const Reply* in, Bytes name) {
  return Answer(in, [&](Reply& out) { out.Add("found", TfraTable::IsIn(*in->file, name)); });
}

Reply* TfraCompatReaderTensor(const Reply* in, Bytes name) {
  return Answer(in, [&](Reply& out) {
    const std::optional<TensorInfo> info = in->file->Find(name);
    if (!info) Fail(ErrorCode::kNotFound, "Key ", std::string(name), " not found in checkpoint");
    tf::DataType dtype = tf::DT_INVALID;
    tf::DataTypeFromString(info->dtype, &dtype);
    out.Add("dtype", dtype);
    for (const std::string& spec : in->file->SliceSpecs(name)) out.Add("slice", spec);
    out.Add("elements", ShapeOf(info->shape).num_elements());
    if (info->shape.empty()) return;
    out.Add("rows", info->shape[0]);
    for (const RowRange range : in->file->StoredRanges(name)) out.Add("stored_rows", range.count);
  });
}

Reply* TfraCompatReaderBytes(const Reply* in, Bytes name) {
  return Answer(in, [&](Reply& out) {
    std::string bytes;
    in->file->Read(name, &bytes);
    out.Add("bytes", std::move(bytes));
  });
}

Reply* TfraCompatReaderIsOwnVariable(Bytes name, Bytes weights, int64_t shard) {
  return Answer(nullptr,
                [&](Reply& out) { out.Add("is", SlotName::IsOwnVariable(name, weights, shard)); });
}

// Reads the first header, and otherwise only the index.
Reply* TfraCompatReaderTable(const Reply* in, Bytes table_name) {
  return Answer(in, [&](Reply& out) {
    TensorReader& file = *in->file;
    const std::string name = out.subject.table = table_name;
    const SavedTable table(file, name);
    const std::string keys_from = table.KeysFrom(table.first_shard());
    const bool is_own_variable = SlotName::IsOwnVariable(name, keys_from, table.first_shard());
    out.Add("keys_from", keys_from);
    out.Add("is_own_variable", is_own_variable);
    out.Add("dtype", NameOf(table.type()));
    for (const int64_t size : table.shape()) out.Add("shape", size);
    out.Add("shards", table.geometry().shards());
    out.Add("strategy", table.geometry().strategy() == Strategy::kMod ? "mod" : "div");
    out.Add("wide", table.wide());
    for (const KeyField& field : SavedKeyFields(file, table)) out.Add("key_field", field.line);

    const auto slot = SlotName::Parse(name, keys_from, table.first_shard());
    for (int shard = 0; shard < table.geometry().shards(); ++shard) {
      const bool is_saved_apart =
          slot && slot->Of(shard) != name &&
          (is_own_variable ||
           !file.NamesStartingWith(ShardPrefix(slot->Of(shard), shard), 1).empty());
      if (!is_saved_apart) out.Add("shard", shard);
    }
    for (const std::string& tensor : file.NamesStartingWith(TablePrefix(name), SIZE_MAX)) {
      const bool is_lengths = absl::EndsWith(tensor, "_lengths");
      if (!is_lengths && !absl::EndsWith(tensor, "_bytes")) continue;
      out.Add("text", tensor);
      out.Add("text_size", LengthOfVector(file, tensor, is_lengths ? "int64" : "uint8"));
    }
  });
}

// These three take the reply about a table. They keep no shard in it, as each holds a pool.
Reply* TfraCompatReaderShard(const Reply* in, int64_t number) {
  return Answer(in, [&](Reply& out) {
    SavedTable table(*in->file, in->subject.table);
    const SavedShard& shard = table.Shard(number);
    out.Add("base_rows", shard.header.base.rows);
    out.Add("own_rows", shard.header.own.rows);
    out.Add("base_rows_are_initial", shard.header.base_rows_are_initial);
    out.Add("base",
            shard.header.is_incremental ? BasePath(in->subject.checkpoint, shard.base) : "");
    out.Add("zeros_out_of_range", ReadZerosOutOfRange(*in->file, shard));
    out.Add("is_stock", shard.is_stock);
    out.Add("was_in_redis", !SavedPosition(*in->file, shard.keys_from, number).empty());
    out.Add("pool", shard.pool.samples());
    out.Add("pool_is_trained", shard.pool.is_trained());
  });
}

// It has no fields for a shard that was saved without a policy.
Reply* TfraCompatReaderPolicy(const Reply* in, int64_t number) {
  return Answer(in, [&](Reply& out) {
    const auto policy = SavedPolicy::Find(*in->file, ShardPrefix(in->subject.table, number));
    if (!policy) return;
    const Usage origin = policy->Shifted({}, {});
    out.Add("has_usage", policy->has_usage());
    out.Add("time", -origin.step);
    out.Add("level", -origin.level);
    policy->ForEachWaitingChunk([&](const std::string&, const std::vector<int64_t>& pairs) {
      const char* bytes = reinterpret_cast<const char*>(pairs.data());
      out.Add("waiting", std::string(bytes, bytes + pairs.size() * sizeof(int64_t)));
    });
  });
}

Reply* TfraCompatReaderRange(const Reply* in) {
  return Answer(in, [&](Reply& out) {
    const OutOfRange mode = ModeAfterRestore(*in->file, in->subject.table, OutOfRange::kError);
    out.Add("met_ids_out_of_range", mode != OutOfRange::kError);
  });
}

Reply* TfraCompatReaderRows(const Reply* in, int64_t number, int64_t own, int64_t check_policy) {
  return Answer(in, [&](Reply& out) {
    SavedTable& table = out.table.emplace(*in->file, in->subject.table);
    const SavedShard& shard = table.Shard(number);
    std::optional<SavedPolicy> policy;
    if (own && check_policy) policy = SavedPolicy::Find(*in->file, ShardPrefix(shard.name, number));
    if (policy)
      SavedPolicy::Merge({*policy},
                         {table.geometry(), shard.header.shard, table.type(), 0, false, false});
    out.rows.emplace(table, std::vector{&shard}, own, policy && policy->has_usage());
  });
}

// Takes the reply about rows. It has no fields once they have ended.
Reply* TfraCompatReaderNext(Reply* in) {
  return Answer(in, [&](Reply& out) {
    const size_t row_bytes = RowBytes(in->table->type(), in->table->shape());
    in->rows->Next([&](Keys keys, const std::vector<const char*>& values) {
      const std::string_view key_bytes(reinterpret_cast<const char*>(keys.data),
                                       keys.size * sizeof(int64_t));
      out.Add("keys", std::string(key_bytes.begin(), key_bytes.end()));
      out.Add("rows", std::string(values[0], keys.size * row_bytes));
      if (values.size() > 1) out.Add("usage", std::string(values[1], keys.size * sizeof(Usage)));
    });
  });
}

}  // extern "C"
}  // namespace tfra_compat::python_reader
