#include "kernels/checkpoint/reshard.h"

namespace tfra_compat {
namespace {

const char* NameOfStrategy(const Geometry& geometry) {
  return geometry.strategy() == Strategy::kMod ? "'mod'" : "'div'";
}

}  // namespace

std::optional<Strategy> StrategyOfTensor(Reshard reshard) {
  if (reshard == Reshard::kFromMod) return Strategy::kMod;
  if (reshard == Reshard::kFromDiv) return Strategy::kDiv;
  return std::nullopt;
}

bool InSameOrder(const Geometry& a, const Geometry& b) {
  const auto stride = [](const Geometry& each) {
    const bool interleaved = each.strategy() == Strategy::kMod;
    return interleaved && each.shards() < each.declared_rows() ? each.shards() : 1;
  };
  return stride(a) == stride(b);
}

bool GoesById(Reshard reshard, const Geometry& saved, const Geometry& reader) {
  if (reshard != Reshard::kIfAlike) return reshard != Reshard::kNever;
  if (saved.strategy() == reader.strategy() || InSameOrder(saved, reader)) return true;
  Fail(ErrorCode::kFailedPrecondition, "it was saved from ", saved.shards(), " ",
       NameOfStrategy(saved), " partitions, and this graph looks it up in ", reader.shards(), " ",
       NameOfStrategy(reader), " partitions, where stock TensorFlow gives ids each other's rows. ",
       "TableOptions(reshard=", NameOfStrategy(saved), ") gives each id its own row, and ",
       "reshard='never' does as stock does");
}

void RequireRowsToStay(Reshard reshard, const std::string& name, const Geometry& reader) {
  const std::optional<Strategy> saved = StrategyOfTensor(reshard);
  if (!saved || InSameOrder(Geometry(reader.declared_rows(), reader.shards(), *saved), reader)) {
    return;
  }
  Fail(ErrorCode::kFailedPrecondition, name, " was not saved in whole, even partitions, so its ",
       "rows cannot move to those of another strategy. Restore only the weights");
}

}  // namespace tfra_compat
