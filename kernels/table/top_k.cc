// Sums are grouped in one fixed way, so a score is the same in any batch and on any CPU.

#include "kernels/table/top_k.h"

#include <algorithm>
#include <cmath>

#include "kernels/table/row_kernels.h"

namespace tfra_compat {
namespace {

constexpr size_t kLanes = 8;
using Vector = float __attribute__((vector_size(kLanes * sizeof(float)), aligned(4), may_alias));

const Vector& VectorAt(const float* values) { return *reinterpret_cast<const Vector*>(values); }

// Leaves in `a` the sums of neighbouring lanes of both, within each half.
void AddPairs(Vector& a, const Vector& b) {
  a = Vector{a[0], a[2], b[0], b[2], a[4], a[6], b[4], b[6]} +
      Vector{a[1], a[3], b[1], b[3], a[5], a[7], b[5], b[7]};
}

// Lane r of `dots` becomes the product of rows[r] and other(r).
template <typename Other>
void Dots(const float* const* rows, Other&& other, size_t width, Vector& dots) {
  Vector sums[kLanes] = {};
  size_t j = 0;
  for (; j + kLanes <= width; j += kLanes) {
#pragma GCC unroll 8
    for (size_t r = 0; r < kLanes; ++r) sums[r] += VectorAt(rows[r] + j) * VectorAt(other(r) + j);
  }
#pragma GCC unroll 4
  for (size_t r = 0; r < kLanes; r += 2) AddPairs(sums[r], sums[r + 1]);
  AddPairs(sums[0], sums[2]);
  AddPairs(sums[4], sums[6]);
  const Vector a = sums[0], b = sums[4];
  dots = Vector{a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]} +
         Vector{a[4], a[5], a[6], a[7], b[4], b[5], b[6], b[7]};
  for (; j < width; ++j) {
    for (size_t r = 0; r < kLanes; ++r) dots[r] += rows[r][j] * other(r)[j];
  }
}

float InverseNorm(double square) { return square == 0 ? 0 : 1 / std::sqrt(square); }

bool IsBetter(const Match& a, const Match& b) {
  if (a.score > b.score || a.score < b.score) return a.score > b.score;
  if (std::isnan(a.score) != std::isnan(b.score)) return std::isnan(b.score);
  return a.index < b.index;
}

// The best rows among those of one stream. The index of a match is its tag.
class Ranking {
 public:
  Ranking(const TopKRequest& request, size_t width)
      : request_(request), width_(width), heaps_(request.count), bars_(request.count, -INFINITY) {}

  const std::vector<Match>& best(size_t query) const { return heaps_[query]; }

  void Add(Keys tags, const char* const* rows) {
    // Each lane reads a run of its own. Memory delivers several runs faster than it does one.
    const size_t run = (tags.size + kLanes - 1) / kLanes;
    for (size_t step = 0; step < run; ++step) {
      const float* block[kLanes];
      int64_t block_tags[kLanes];
      size_t count = 0;
      for (size_t r = 0; r < kLanes; ++r) {
        const size_t i = r * run + step, at = std::min(i, tags.size - 1);
        block[r] = reinterpret_cast<const float*>(rows[at]);
        block_tags[r] = tags.data[at];
        count += i == at;
      }
      Score(block, {block_tags, count});
    }
  }

 private:
  void Score(const float* const* rows, Keys tags) {
    Vector scales = Vector{} + 1;
    if (request_.cosine) {
      Dots(rows, [&](size_t r) { return rows[r]; }, width_, scales);
      for (size_t r = 0; r < kLanes; ++r) scales[r] = InverseNorm(scales[r]);
    }
    for (size_t q = 0; q < request_.count; ++q) {
      const float* query = request_.queries + q * width_;
      Vector scores;
      Dots(rows, [query](size_t) { return query; }, width_, scores);
      scores *= scales;
      const auto below = scores < bars_[q];
      int all_below = -1;
      for (size_t r = 0; r < kLanes; ++r) all_below &= below[r];
      for (size_t r = 0; !all_below && r < tags.size; ++r) Offer(q, {scores[r], tags.data[r]});
    }
  }

  void Offer(size_t query, Match match) {
    std::vector<Match>& heap = heaps_[query];  // The worst is on top.
    if (heap.size() == request_.k) {
      if (!IsBetter(match, heap.front())) return;
      std::pop_heap(heap.begin(), heap.end(), IsBetter);
      heap.pop_back();
    }
    heap.push_back(match);
    std::push_heap(heap.begin(), heap.end(), IsBetter);
    if (heap.size() == request_.k) bars_[query] = heap.front().score;
  }

  const TopKRequest request_;
  const size_t width_;
  std::vector<std::vector<Match>> heaps_;
  std::vector<float> bars_;  // A score below its query's bar cannot be among the best.
};

TFRA_COMPAT_AVX2 void AddWithAvx2(Ranking& ranking, Keys tags, const char* const* rows) {
  ranking.Add(tags, rows);
}

class BestRows final : public RowPicker {
 public:
  BestRows(const TopKRequest& request, size_t width)
      : best(request.count), k_(request.k), rankings_(kStreams, Ranking(request, width)) {}

  void Show(size_t stream, Keys tags, const char* const* rows) override {
    if (is_plain_) return rankings_[stream].Add(tags, rows);
    AddWithAvx2(rankings_[stream], tags, rows);
  }

  std::vector<int64_t> Pick() override {
    std::vector<int64_t> tags;
    for (size_t q = 0; q < best.size(); ++q) {
      std::vector<Match> all;
      for (const Ranking& ranking : rankings_) {
        all.insert(all.end(), ranking.best(q).begin(), ranking.best(q).end());
      }
      best[q].resize(std::min(k_, all.size()));
      std::partial_sort_copy(all.begin(), all.end(), best[q].begin(), best[q].end(), IsBetter);
      for (const Match& match : best[q]) tags.push_back(match.index);
    }
    return tags;
  }

  std::vector<std::vector<Match>> best;

 private:
  const size_t k_;
  const bool is_plain_ = BestInstructionSet() == InstructionSet::kBaseline;
  std::vector<Ranking> rankings_;
};

std::vector<float> Normalized(const float* vectors, size_t count, size_t width) {
  std::vector<float> units(vectors, vectors + count * width);
  for (float* unit = units.data(); unit != units.data() + units.size(); unit += width) {
    double square = 0;
    for (size_t j = 0; j < width; ++j) square += static_cast<double>(unit[j]) * unit[j];
    for (size_t j = 0; j < width; ++j) unit[j] *= InverseNorm(square);
  }
  return units;
}

}  // namespace

std::vector<std::vector<Match>> TopK(const Storage& storage, ColumnId column, TopKRequest request,
                                     const ParallelFor& parallel) {
  const ShardSpec& spec = storage.spec();
  if (spec.type != ValueType::kFloat32 || request.k < 1) {
    Fail(ErrorCode::kInvalidArgument, "top_k needs float32 rows and k above 0");
  }
  std::vector<float> units;
  if (request.cosine) {
    units = Normalized(request.queries, request.count, spec.width);
    request.queries = units.data();
  }
  BestRows picker(request, spec.width);
  const std::vector<int64_t> indices = storage.PickRows(column, picker, parallel);
  auto index = indices.begin();
  for (std::vector<Match>& matches : picker.best) {
    for (Match& match : matches) match.index = *index++;
  }
  return std::move(picker.best);
}

}  // namespace tfra_compat
