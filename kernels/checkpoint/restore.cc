// Plans a restore: which streams of rows go to which columns.

#include "kernels/checkpoint/restore.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "kernels/checkpoint/static_table.h"
#include "kernels/checkpoint/stock_rows.h"

namespace tfra_compat {
namespace {

// A safe lookup would pass over their rows without a word.
void RefuseNegativeKeys(const std::string& name, Keys keys) {
  for (const int64_t key : keys) {
    if (key >= 0) continue;
    Fail(ErrorCode::kFailedPrecondition, name, " holds id ", key, ", and this graph does not take ",
         "negative ids as keys. Set TableOptions(negative_ids=True)");
  }
}

}  // namespace

TableRestore::TableRestore(TensorReader& file, std::vector<RestoreTarget> targets, Shape row_shape)
    : file_(file),
      spec_(targets.front().storage->spec()),
      shape_(WithRows(spec_.geometry.declared_rows(), row_shape)) {
  JoinSlotsSavedApart(targets);
  std::map<std::string, std::vector<RestoreTarget>> by_name;
  for (RestoreTarget& target : targets) by_name[target.name].push_back(std::move(target));
  for (auto& [name, of_name] : by_name) {
    if (IsSavedAsTable(file, name)) {
      PlanDynamic(name, of_name);
    } else if (file.Find(name)) {
      PlanStatic(name, of_name);
    } else if (auto table = TfraTable::Find(file, name, spec_.type, spec_.width)) {
      PlanTfra(name, std::move(table), of_name);
    } else {
      Fail(ErrorCode::kNotFound, "Key ", name, " not found in checkpoint");
    }
  }
  for (const auto& [unused, group] : groups_) PlanRows(group);
  std::stable_partition(streams_.begin(), streams_.end(),
                        [](const RowStream& stream) { return stream.level != Level::kOwn; });
}

void TableRestore::JoinSlotsSavedApart(std::vector<RestoreTarget>& targets) {
  std::multimap<const Storage*, std::string> names;
  for (const RestoreTarget& target : targets) names.emplace(target.storage, target.name);
  for (RestoreTarget& target : targets) {
    for (auto [other, end] = names.equal_range(target.storage); other != end; ++other) {
      const auto slot = SlotName::Parse(target.name, other->second, target.storage->spec().shard);
      if (!slot || !IsSavedAsTable(file_, slot->Of(0))) continue;
      target.name = slot->Of(0);
      saved_apart_.try_emplace(target.name, *slot);
      break;
    }
  }
}

const SavedShard& TableRestore::ShardOf(const std::string& name, int shard) {
  const auto slot = saved_apart_.find(name);
  const bool apart = slot != saved_apart_.end() && IsSavedAsTable(file_, slot->second.Of(shard));
  const std::string stored = apart ? slot->second.Of(shard) : name;
  goes_by_[stored] = name;
  const Shape shape = tables_.at(name).shape();
  SavedTable& table = tables_.try_emplace(stored, file_, stored, spec_.type, shape).first->second;
  if (!table.geometry().RoutesLike(tables_.at(name).geometry())) {
    Fail(ErrorCode::kDataLoss, stored, " is not partitioned like ", name);
  }
  return table.Shard(shard);
}

LoadPlan& TableRestore::AddColumn(const RestoreTarget& target, LoadPlan::Column column) {
  ShardPlan& shard = shards_[target.storage->spec().shard];
  for (const LoadPlan::Column& other : shard.plan.columns) {
    if (other.id == column.id) Fail(ErrorCode::kInvalidArgument, "a variable is restored twice");
  }
  shard.storage = target.storage;
  shard.names.push_back(target.name);
  shard.plan.columns.push_back(std::move(column));
  return shard.plan;
}

// A static tensor that holds one partition and nothing else: see slot_name.h.
bool TableRestore::PlanOwnVariable(const std::string& name, std::vector<RestoreTarget>& targets) {
  RestoreTarget& target = targets.front();
  const int shard = target.storage->spec().shard;
  Shape shape = shape_;
  shape[0] = spec_.geometry.RowsIn(shard);
  const std::optional<TensorInfo> info = file_.Find(name);
  if (targets.size() > 1 || shape == shape_ || !info || info->shape != shape ||
      !SlotName::NamesPartition(name, shard)) {
    return false;
  }
  const StaticTable saved(file_, name, spec_.type, shape, Geometry(shape[0], 1, Strategy::kDiv),
                          Reshard::kNever);
  if (saved.ranges().size() != 1 || saved.ranges().front().count != shape[0]) return false;
  RequireRowsToStay(target.reshard, name, spec_.geometry);
  AddColumn(target, {target.column, std::move(target.pool), true, false}).has_base_data = true;
  const auto stream = [this, saved, shard](const RowSink& sink) {
    saved.Stream(saved.ranges().front(), [&](Keys rows, const std::vector<const char*>& values) {
      std::vector<int64_t> keys;
      for (const int64_t row : rows) keys.push_back(spec_.geometry.BaseRow(shard, row));
      sink({keys.data(), keys.size()}, values);
    });
  };
  streams_.push_back({Level::kBase, {name}, stream});
  return true;
}

void TableRestore::PlanStatic(const std::string& name, std::vector<RestoreTarget>& targets) {
  if (PlanOwnVariable(name, targets)) return;
  const Geometry& geometry = spec_.geometry;
  // One partition under a name of its own has fewer rows too, and says nothing about the others.
  if (!SlotName::NamesPartition(name, targets.front().storage->spec().shard)) {
    const Shape shape = SavedShape(targets.front(), file_.Find(name).value(), false);
    if (shape != shape_) return PlanSmallerStatic(name, shape, targets);
  }
  const StaticTable saved(file_, name, spec_.type, shape_, geometry, targets.front().reshard,
                          targets.front().reshape && geometry.shards() == 1);
  const std::vector<RowRange>& ranges = saved.ranges();
  const bool offsets_agree = InSameOrder(saved.layout(), geometry);

  std::vector<bool> needed(ranges.size());
  for (RestoreTarget& target : targets) {
    const int shard = target.storage->spec().shard;
    const RowRange wanted = offsets_agree
                                ? RowRange{geometry.OffsetOf(shard), geometry.RowsIn(shard)}
                                : RowRange{0, geometry.declared_rows()};
    int64_t found = 0;
    for (size_t i = 0; i < ranges.size(); ++i) {
      const int64_t overlap =
          std::min(wanted.end(), ranges[i].end()) - std::max(wanted.start, ranges[i].start);
      if (overlap > 0) needed[i] = true, found += overlap;
    }
    if (found != wanted.count) Fail(ErrorCode::kDataLoss, "partitions of ", name, " are missing");
    AddColumn(target, {target.column, std::move(target.pool), true, false}).has_base_data = true;
  }

  for (size_t i = 0; i < ranges.size(); ++i) {
    if (!needed[i]) continue;
    const auto stream = [saved, range = ranges[i]](const RowSink& sink) {
      saved.Stream(range, sink);
    };
    streams_.push_back({Level::kBase, {name}, stream});
  }
}

void TableRestore::PlanTfra(const std::string& name, std::shared_ptr<TfraTable> table,
                            std::vector<RestoreTarget>& targets) {
  for (RestoreTarget& target : targets) {
    if (!target.pool && !target.storage->IsInitialized(target.column)) {
      Fail(ErrorCode::kFailedPrecondition, "the keys that TFRA has not seen would have no initial ",
           "value in ", name, ". Load it in one process with a random or constant initializer, ",
           "save it, and start from that checkpoint");
    }
    LoadPlan& plan = AddColumn(target, {target.column, std::move(target.pool), false, false});
    size_t& rows = spec_.wide ? plan.sparse_base_rows : plan.own_rows;
    rows = std::max<size_t>(rows, table->rows() / spec_.geometry.shards());
    plan.has_base_data |= spec_.wide;
  }
  AddIdRows({name}, spec_.wide, [table](const RowSink& sink) { table->Stream(sink); });
}

void TableRestore::PlanDynamic(const std::string& name, const std::vector<RestoreTarget>& targets) {
  const SavedTable found(file_, name);
  const Shape shape =
      SavedShape(targets.front(), {NameOf(found.type()), found.shape()}, found.wide());
  SavedTable& table = tables_.try_emplace(name, file_, name, spec_.type, shape).first->second;
  const bool grows = shape != shape_;
  if (!GoesById(targets.front().reshard, table.geometry(), spec_.geometry)) {
    const Geometry by_id(1, 1, Strategy::kDiv);
    if (grows && !(InSameOrder(table.geometry(), by_id) && InSameOrder(spec_.geometry, by_id))) {
      Fail(ErrorCode::kFailedPrecondition, name, " was saved with fewer rows, and this graph may ",
           "not look it up with the same partition_strategy. Set TableOptions(reshard='mod') to ",
           "give each id its own row");
    }
    if (!InSameOrder(table.geometry(), spec_.geometry)) return PlanByPosition(name, targets);
  }
  const bool resharded = !table.geometry().RoutesLike(spec_.geometry);
  const bool own_becomes_base = spec_.wide && !table.wide();
  const auto sources_of = [&](const RestoreTarget& target) {
    std::vector<const SavedShard*> sources;
    for (int shard = 0; shard < table.geometry().shards(); ++shard) {
      if (resharded || shard == target.storage->spec().shard)
        sources.push_back(&ShardOf(name, shard));
    }
    return sources;
  };

  for (const RestoreTarget& target : targets) {
    const std::vector<const SavedShard*> sources = sources_of(target);
    size_t own_rows = 0, base_rows = 0;
    bool dense = true, initial = !grows, one_pool = true;
    for (const SavedShard* source : sources) {
      if (!spec_.wide) RefuseWideKeys(*source);
      (own_becomes_base ? base_rows : own_rows) += source->header.own.rows;
      base_rows += source->header.base.rows;
      dense &= source->header.HasEveryBaseRow();
      initial &= source->header.base_rows_are_initial;
      initial &= !own_becomes_base || source->header.own.rows == 0;
      // Trained pools can be a few steps apart, and the first then serves for all.
      one_pool &= source->pool.samples() == sources.front()->pool.samples() ||
                  source->pool.is_trained() || sources.front()->pool.is_trained();
    }

    const bool base_data = (base_rows > 0 || !one_pool) && !initial;
    const bool every_base_row = !grows && (dense || !one_pool);
    // A pretrained value left zeros in the pool, and no saved id reads them.
    const bool takes_initializer = grows && dense && target.pool && sources.front()->pool.IsZero();
    const Pool& pool = takes_initializer ? *target.pool : sources.front()->pool;
    LoadPlan& plan =
        AddColumn(target, {target.column, pool, every_base_row, own_rows == 0 && !base_data});
    const size_t sharers = resharded ? spec_.geometry.shards() : 1;
    plan.has_base_data |= base_data;
    plan.own_rows = std::max(plan.own_rows, own_rows / sharers);
    plan.sparse_base_rows = std::max(plan.sparse_base_rows, base_rows / sharers);

    for (const SavedShard* source : sources) {
      KeyGroup& group = groups_[{source->keys_from, source->header.shard}];
      PlanPolicy(*source, target, group);
      if (std::count(group.shards.begin(), group.shards.end(), source)) continue;
      group.table = &table;
      group.shards.push_back(source);
      // Shards that were initialised apart have different pools, and a new shard can hold only one.
      if (one_pool || source->header.HasEveryBaseRow()) continue;
      const auto stream = [&table, source](const RowSink& sink) {
        table.StreamPool(*source, sink);
      };
      streams_.push_back({Level::kBase, {name}, stream});
    }
  }
}

// Reads a saved table as the tensor that a static variable would have saved.
void TableRestore::PlanByPosition(const std::string& name,
                                  const std::vector<RestoreTarget>& targets) {
  const SavedTable& table = tables_.at(name);
  for (int shard = 0; shard < table.geometry().shards(); ++shard) {
    const SavedShard& source = ShardOf(name, shard);
    if (source.header.wide && source.header.own.rows > 0) {
      Fail(ErrorCode::kFailedPrecondition, name, " was trained without hash buckets, and this ",
           "graph does not look it up with the same partition_strategy. Use the same lookup, or ",
           "set TableOptions(reshard='mod') to give each key its own row");
    }
    const auto stream = [this, &table, &source](const RowSink& sink) {
      table.StreamAllLevels(source, [&](Keys keys, const std::vector<const char*>& values) {
        RefuseUndeclaredKeys(source.name, keys, shape_[0],
                             "a graph that does not look it up as it was trained");
        std::vector<int64_t> moved;
        for (const int64_t key : keys) {
          const Geometry::Location from = table.geometry().Locate(key);
          const Geometry::Location to =
              spec_.geometry.AtOffset(table.geometry().OffsetOf(from.shard) + from.index);
          moved.push_back(spec_.geometry.BaseRow(to.shard, to.index));
        }
        sink({moved.data(), moved.size()}, values);
      });
    };
    streams_.push_back({Level::kBase, {name}, stream});
  }
  for (const RestoreTarget& target : targets) {
    AddColumn(target, {target.column, ShardOf(name, 0).pool, true, false}).has_base_data = true;
  }
}

// The state of a policy goes with the variable that holds the keys, if they keep their meaning.
void TableRestore::PlanPolicy(const SavedShard& source, const RestoreTarget& target,
                              KeyGroup& group) {
  if (!spec_.policy.IsOn() || source.name != source.keys_from || source.header.wide != spec_.wide)
    return;
  if (!group.policy)
    group.policy = SavedPolicy::Find(file_, ShardPrefix(source.name, source.header.shard));
  if (group.policy) shards_[target.storage->spec().shard].policies.push_back(*group.policy);
}

// Each tensor is read through on its own. An object store reads far ahead at every jump.
void TableRestore::PlanLargeTensor(const SavedTable& table, const SavedShard& saved) {
  const std::vector<std::string> names = {goes_by_.at(saved.name)};
  const auto stream = [&table, &saved](bool own) {
    return [&table, &saved, own](const RowSink& sink) { table.Stream({&saved}, own, sink); };
  };
  streams_.push_back({Level::kBase, names, stream(false)});
  if (saved.header.base.chunks == 0 && table.geometry().RoutesLike(spec_.geometry)) {
    streams_.back().shard = saved.header.shard;
    streams_.back().read = [this, &saved](const RowSink& sink) {
      for (StockRows rows(file_, {&saved}, spec_.row_bytes(), false, false); rows.Next(sink);) {
        continue;
      }
    };
  }
  AddIdRows(names, spec_.wide, stream(true));
}

void TableRestore::PlanRows(const KeyGroup& group) {
  const ShardHeader& header = group.shards.front()->header;
  // Such a shard has neither initial rows nor their usage.
  if (group.shards.front()->is_stock && !header.base_rows_are_initial &&
      header.geometry.RowsIn(header.shard) > RowsPerChunk(spec_.row_bytes())) {
    for (const SavedShard* shard : group.shards) PlanLargeTensor(*group.table, *shard);
    return;
  }
  std::vector<std::string> names;
  for (const SavedShard* shard : group.shards) names.push_back(goes_by_.at(shard->name));
  const auto base = [&group](const RowSink& sink) {
    group.table->Stream(group.shards, false, sink);
  };
  if (header.base_rows_are_initial && header.geometry.declared_rows() != shape_[0]) {
    PlanInitialRowsAsData(group, names);
  } else {
    streams_.push_back(
        {header.base_rows_are_initial ? Level::kInitial : Level::kBase, names, base});
  }

  const bool usage = spec_.policy.RanksRows() && group.policy && group.policy->has_usage();
  AddIdRows(names, spec_.wide && !header.wide, [&group, usage](const RowSink& sink) {
    group.table->Stream(group.shards, true, sink, usage);
  });
  if (usage) streams_.back().policy = group.policy;
}

void TableRestore::AddIdRows(const std::vector<std::string>& names, bool are_buckets,
                             const std::function<void(const RowSink&)>& stream) {
  const auto checked = [this, name = names.front(), are_buckets, stream](const RowSink& sink) {
    stream([&](Keys keys, const std::vector<const char*>& values) {
      if (are_buckets) RefuseUndeclaredKeys(name, keys, shape_[0], "a table keyed by hashes");
      if (!spec_.negative_keys) RefuseNegativeKeys(name, keys);
      sink(keys, values);
    });
  };
  // The rows of buckets are what a widened hash starts from.
  streams_.push_back({are_buckets ? Level::kBase : Level::kOwn, names, checked});
}

}  // namespace tfra_compat
