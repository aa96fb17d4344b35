// Eviction sorts a sample of the rows, and frees the lowest. The sample is 16 times what has to go,
// so the work follows the size of a batch and not of the table. A small table is sampled whole.

#include <utility>

#include "gpu/table/rows.h"
#include "kernels/table/policy.h"

namespace tfra_compat::gpu {
namespace {

constexpr size_t kLeastSample = 4096;
constexpr size_t kSampledPerVictim = 16;

}  // namespace

void Rows::NoteUse(const Runs& runs, uint64_t step) {
  if (std::exchange(last_step_, step) != step || step == 0 || clock.now.order == 0) {
    constexpr int kShift = UsageView::kStepShift;
    clock.now.order = ((clock.now.order >> kShift) + 1) << kShift;
    // All counts fall by one whenever the table has turned over, so that old favourites can leave.
    if (++clock.steps_since_aging >= kLeastStepsPerAging &&
        clock.evictions_since_aging >= counts_.own_rows) {
      clock = {{clock.now.order, 0, clock.now.level + 1}, 0, 0};
    }
  }
  device_.Launch(runs.size, gpu::NoteUse{{}, usage(), runs});
}

size_t Rows::SampleSize(size_t limit, size_t added) const {
  const size_t own = counts_.own_rows + added, rows = EndAfter(added);
  if (own <= limit) return 0;
  // Base rows and free ones are drawn too, in vain.
  const double wanted =
      1.0 * std::max((own - limit) * kSampledPerVictim, kLeastSample) * rows / own;
  return std::min<double>(wanted, std::min(rows, Workspace::kMaxItems));
}

void Rows::EvictDownTo(size_t limit) {
  for (uint64_t round = 0; counts_.own_rows > limit; ++round) {
    const size_t samples = std::min(SampleSize(limit, 0), work_.capacity());
    const uint64_t seed = clock.now.order + round;
    Row* drawn = work_.rows.data();
    uint32_t* const ranks = work_.ranks.data();
    ResetFlags();
    device_.Launch(samples, RankByAge{{}, view(), usage(), end_, samples, seed, drawn, ranks});
    work_.Sort(ranks, samples, 32);
    if (spec_.policy.evict == Eviction::kLfu) {
      Row* const listed = work_.spare.data();
      device_.Launch(
          samples, RankByCount{{}, view(), usage(), drawn, work_.positions.data(), listed, ranks});
      work_.Sort(ranks, samples, HighestBit(UsageView::kMaxCount) + 2);
      drawn = listed;
    }
    const size_t own = ReadSelectedCount();
    // A sample that turned out short gives only its worst, and another is drawn.
    const size_t most =
        samples == end_ ? own : (2 * own + kSampledPerVictim - 1) / kSampledPerVictim;
    const size_t victims = std::min(counts_.own_rows - limit, most);
    Free({drawn, 0}, victims);
    evicted_ += victims;
    clock.evictions_since_aging += victims;
  }
}

}  // namespace tfra_compat::gpu
