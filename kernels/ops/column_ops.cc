// Kernels on whole columns: initialising, assigning and reading them, and tfra_compat.table().

#include <algorithm>
#include <cstring>
#include <numeric>

#include "kernels/ops/column_copy.h"
#include "kernels/ops/resources.h"

namespace tfra_compat {
namespace {

// A kernel on the column of its first input.
template <void (*kRun)(tf::OpKernelContext*, const ColumnRef&)>
class OnColumn : public Kernel {
  using Kernel::Kernel;
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    kRun(context, ColumnInput(context, 0, subject));
  }
};

// Calls `visit(keys, offset in bytes)` on the first `rows` declared rows, a chunk at a time.
template <typename Visitor>
void ForDeclaredRows(const ShardSpec& spec, int64_t rows, Visitor&& visit) {
  std::vector<int64_t> keys;
  for (int64_t first = 0; first < rows; first += keys.size()) {
    keys.resize(std::min(RowsPerChunk(spec.row_bytes()), rows - first));
    std::iota(keys.begin(), keys.end(), first);
    visit(Keys{keys.data(), keys.size()}, first * spec.row_bytes());
  }
}

void CheckRows(const ColumnRef& column, const tf::Tensor& rows, Shape shape) {
  column.CheckType(rows.dtype());
  shape.insert(shape.end(), column.shard->row_shape.begin(), column.shard->row_shape.end());
  if (DimsOf(rows.shape()) == shape) return;
  Fail(ErrorCode::kInvalidArgument, "the values must have shape ", ShapeOf(shape).DebugString(),
       ", not ", rows.shape().DebugString());
}

void LoadRows(const ColumnRef& column, std::optional<Pool> pool, const tf::Tensor& rows,
              Level level) {
  const ShardSpec& spec = column.spec();
  CheckRows(column, rows, {spec.rows()});
  const bool initial = level == Level::kInitial;
  const auto loader =
      column.storage().BeginLoad({{{column.id, std::move(pool), true, initial}}, !initial});
  ForDeclaredRows(spec, spec.rows(), [&](Keys keys, size_t offset) {
    loader->Put({column.id}, {level, keys, {BytesOf(rows) + offset}});
  });
  loader->Commit();
}

void IsInitialized(tf::OpKernelContext* context, const ColumnRef& column) {
  Output(context, 0, {})->scalar<bool>()() = column.storage().IsInitialized(column.id);
}

void Initialize(tf::OpKernelContext* context, const ColumnRef& column) {
  Pool pool = column.PoolFrom(context->input(1));
  const tf::Tensor& fed_rows = context->input(2);
  if (IsCopy(column, fed_rows)) {
    LoadCopy(column, fed_rows);
  } else if (fed_rows.NumElements() > 0) {
    LoadRows(column, std::move(pool), fed_rows, Level::kBase);
  } else if (context->num_inputs() > 3) {
    LoadRows(column, std::move(pool), context->input(3), Level::kInitial);
  } else {
    column.storage().BeginLoad({{{column.id, std::move(pool)}}})->Commit();
  }
}

void Assign(tf::OpKernelContext* context, const ColumnRef& column) {
  if (IsCopy(column, context->input(1))) return LoadCopy(column, context->input(1));
  LoadRows(column, std::nullopt, context->input(1), Level::kBase);
}

void OutputFirstRows(tf::OpKernelContext* context, const ColumnRef& column, int64_t rows) {
  column.CheckType(context->expected_output_dtype(0));
  char* out = BytesOf(Output(context, 0, WithRows(rows, column.shard->row_shape)));
  ForDeclaredRows(column.spec(), rows, [&](Keys keys, size_t offset) {
    column.storage().Find(column.id, keys, out + offset, nullptr);
  });
}

// Why the declared rows are not all of it. Empty if they are.
std::string WhyNotWhole(const ShardSpec& spec, const ShardStats& stats) {
  if (stats.undeclared_rows == 0) return "";
  return "reading it whole would drop " + std::to_string(stats.undeclared_rows) +
         (spec.wide ? " keys that no longer share hash buckets" : " ids beyond its declared rows") +
         ". Look rows up by id, or use tfra_compat.table(variable).export()";
}

void ReadDeclaredRows(tf::OpKernelContext* context, const ColumnRef& column) {
  // Updates of ref variables, and reads that others only wait for, are run for their effect.
  if (!context->output_required(0)) return OutputFirstRows(context, column, 0);
  const ShardSpec& spec = column.spec();
  if (const std::string why = WhyNotWhole(spec, column.storage().Stats()); !why.empty()) {
    Fail(ErrorCode::kInvalidArgument, why);
  }
  RequireRoomForRows(spec.rows(), spec.row_bytes());
  OutputFirstRows(context, column, spec.rows());
}

void ReadOrCopy(tf::OpKernelContext* context, const ColumnRef& column) {
  // Below this, programs get the very array that they expect, even if few of its rows exist.
  constexpr int64_t kLargeBytes = 1 << 30;
  const ShardSpec& spec = column.spec();
  const ShardStats stats = column.storage().Stats();
  const std::string why = WhyNotWhole(spec, stats);
  const bool is_mostly_unwritten =
      spec.geometry.declared_rows() > kLargeBytes / static_cast<int64_t>(spec.row_bytes()) &&
      static_cast<int64_t>(stats.own_rows + stats.base_rows) < spec.rows() / 2;
  Output(context, 1, {})->scalar<tf::tstring>()() = why;
  if (is_mostly_unwritten || !why.empty()) return OutputCopy(context, 0, column);
  OutputFirstRows(context, column, spec.rows());
}

class RowsOfCopyKernel : public Kernel {
  using Kernel::Kernel;
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    if (context->input(1).dims() != 0) Fail(ErrorCode::kInvalidArgument, "it needs one name");
    subject.table = context->input(1).scalar<tf::tstring>()();
    OutputRowsOfCopy(context, 0, context->input(0));
  }
};

struct Rows {
  std::vector<int64_t> indices;
  std::string values;
  std::vector<int32_t> places;  // Of a share, among all the keys.

  Keys keys() const { return {indices.data(), indices.size()}; }
};

Rows Collect(const ColumnRef& column, bool with_base_data) {
  const size_t row_bytes = column.spec().row_bytes();
  const ShardStats stats = column.storage().Stats();
  Rows rows;
  rows.values.reserve((stats.own_rows + (with_base_data ? stats.base_rows : 0)) * row_bytes);
  column.storage().Scan({column.id}, RowsPerChunk(row_bytes), [&](const RowChunk& chunk) {
    if (chunk.level == Level::kInitial || (chunk.level == Level::kBase && !with_base_data)) return;
    rows.indices.insert(rows.indices.end(), chunk.keys.begin(), chunk.keys.end());
    rows.values.append(chunk.values[0], chunk.keys.size * row_bytes);
  });
  return rows;
}

void ReadWrittenRows(tf::OpKernelContext* context, const ColumnRef& column) {
  const Rows rows = Collect(column, true);
  // A summary of nothing would be NaN, so until the first write it describes the initial values.
  constexpr int64_t kSampleRows = 1024;
  if (rows.indices.empty()) {
    return OutputFirstRows(context, column, std::min(column.spec().rows(), kSampleRows));
  }
  column.CheckType(context->expected_output_dtype(0));
  tf::Tensor* output = Output(context, 0, WithRows(rows.indices.size(), column.shard->row_shape));
  std::memcpy(BytesOf(output), rows.values.data(), rows.values.size());
}

// With wide keys, base rows are where keys start from, and not keys themselves.
bool BaseRowsAreKeys(const ColumnRef& column) { return !column.spec().wide; }

void Size(tf::OpKernelContext* context, const ColumnRef& column) {
  const ShardStats stats = column.storage().Stats();
  Output(context, 0, {})->scalar<int64_t>()() =
      stats.own_rows + (BaseRowsAreKeys(column) ? stats.base_rows : 0);
}

void Export(tf::OpKernelContext* context, const ColumnRef& column) {
  column.CheckType(context->expected_output_dtype(1));
  const ShardSpec& spec = column.spec();
  const Rows rows = Collect(column, BaseRowsAreKeys(column));
  std::vector<size_t> order(rows.indices.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [&](size_t a, size_t b) { return rows.indices[a] < rows.indices[b]; });
  int64_t* key = Output(context, 0, WithRows(order.size(), {}))->flat<int64_t>().data();
  char* value = BytesOf(Output(context, 1, WithRows(order.size(), column.shard->row_shape)));
  for (const size_t i : order) {
    *key++ = spec.geometry.KeyAt(spec.shard, rows.indices[i]).value();
    value = std::copy_n(rows.values.data() + i * spec.row_bytes(), spec.row_bytes(), value);
  }
}

// This shard's part of global keys, and of their values if there are any. Every shard checks all
// the keys, so that all of them refuse or none does.
Rows OwnShare(const ShardSpec& spec, const tf::Tensor& keys, const char* values) {
  const Ids ids(keys);
  Rows share;
  for (const int64_t& key : ids.keys()) {
    if (key < 0 && !spec.negative_keys) RefuseNegativeId(key);
    const Geometry::Location at = spec.geometry.Locate(key);
    if (at.shard != spec.shard) continue;
    share.indices.push_back(at.index);
    share.places.push_back(&key - ids.keys().data);
    if (values)
      share.values.append(values + (&key - ids.keys().data) * spec.row_bytes(), spec.row_bytes());
  }
  return share;
}

void Upsert(tf::OpKernelContext* context, const ColumnRef& column) {
  const ShardSpec& spec = column.spec();
  CheckRows(column, context->input(2), DimsOf(context->input(1).shape()));
  // A row that no lookup would read. Every shard checks all the keys, as in OwnShare.
  if (column.range().mode() != OutOfRange::kKey) {
    const int64_t rows = spec.geometry.declared_rows();
    const Ids ids(context->input(1));
    for (const int64_t id : ids.keys()) {
      if (id >= rows) RefuseIdOutOfRange(id, rows);
    }
  }
  const Rows share = OwnShare(spec, context->input(1), BytesOf(context->input(2)));
  column.storage().Update({{Rule::kAssign},
                           {column.id},
                           share.keys(),
                           share.values.data(),
                           spec.row_bytes(),
                           spec.width},
                          nullptr);
}

void Remove(tf::OpKernelContext* context, const ColumnRef& column) {
  column.storage().Remove(OwnShare(column.spec(), context->input(1), nullptr).keys());
}

Rows AnsweredShare(tf::OpKernelContext* context, const ColumnRef& column) {
  Rows share = OwnShare(column.spec(), context->input(1), nullptr);
  tf::Tensor* places = Output(context, 0, WithRows(share.places.size(), {}));
  std::copy(share.places.begin(), share.places.end(), places->flat<int32_t>().data());
  return share;
}

void RowsOfKeys(tf::OpKernelContext* context, const ColumnRef& column) {
  column.CheckType(context->expected_output_dtype(1));
  const Rows share = AnsweredShare(context, column);
  char* out = BytesOf(Output(context, 1, WithRows(share.indices.size(), column.shard->row_shape)));
  column.range().Read(share.keys(), out, [&](Keys kept) {
    column.storage().Find(column.id, kept, out, ThreadsOf(context));
  });
}

std::vector<Level> LevelsOf(const ColumnRef& column, Keys keys) {
  std::vector<Level> levels(keys.size);
  column.storage().LevelsOf(column.id, keys, levels.data());
  return levels;
}

void Levels(tf::OpKernelContext* context, const ColumnRef& column) {
  const Rows share = AnsweredShare(context, column);
  const std::vector<Level> levels = LevelsOf(column, share.keys());
  int32_t* out = Output(context, 1, WithRows(levels.size(), {}))->flat<int32_t>().data();
  for (size_t i = 0; i < levels.size(); ++i) {
    const bool is_read = !column.range().Drops({&share.indices[i], 1});
    out[i] = static_cast<int32_t>(is_read ? levels[i] : Level::kInitial);
  }
}

void Forget(tf::OpKernelContext* context, const ColumnRef& column) {
  const Rows share = OwnShare(column.spec(), context->input(1), nullptr);
  const std::vector<Level> levels = LevelsOf(column, share.keys());
  column.storage().Remove(share.keys());
  if (!levels.empty()) column.shard->saver->AbandonBase();
  Output(context, 0, {})->scalar<int64_t>()() =
      levels.size() - std::count(levels.begin(), levels.end(), Level::kInitial);
}

void Clear(tf::OpKernelContext*, const ColumnRef& column) { column.storage().Clear(); }

#define TFRA_COMPAT_REGISTER_ON_COLUMN(op) \
  using op##Kernel = OnColumn<op>;         \
  TFRA_COMPAT_REGISTER(op)

TFRA_COMPAT_REGISTER_ON_COLUMN(IsInitialized);
TFRA_COMPAT_REGISTER_ON_COLUMN(Initialize);
TFRA_COMPAT_REGISTER_ON_COLUMN(Assign);
TFRA_COMPAT_REGISTER_ON_COLUMN(ReadDeclaredRows);
TFRA_COMPAT_REGISTER_ON_COLUMN(ReadOrCopy);
TFRA_COMPAT_REGISTER(RowsOfCopy);
TFRA_COMPAT_REGISTER_ON_COLUMN(ReadWrittenRows);
TFRA_COMPAT_REGISTER_ON_COLUMN(Size);
TFRA_COMPAT_REGISTER_ON_COLUMN(Export);
TFRA_COMPAT_REGISTER_ON_COLUMN(Upsert);
TFRA_COMPAT_REGISTER_ON_COLUMN(Remove);
TFRA_COMPAT_REGISTER_ON_COLUMN(Levels);
TFRA_COMPAT_REGISTER_ON_COLUMN(Forget);
TFRA_COMPAT_REGISTER_ON_COLUMN(Clear);
using RowsKernel = OnColumn<RowsOfKeys>;
TFRA_COMPAT_REGISTER(Rows);

}  // namespace
}  // namespace tfra_compat
