// The string keys of a shard in Redis. text_pages.h says how they are stored.

#include "kernels/table/dictionary.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <numeric>
#include <utility>

#include "kernels/redis/head.h"
#include "kernels/redis/text_pages.h"

namespace tfra_compat::redis {
namespace {

constexpr int kTextRoots = 16;
constexpr size_t kKeysPerCommand = 512;
// The indices that one string may get have one base row, and lie in one run of so many laps.
constexpr int64_t kLapsPerRun = 1 << 20;

std::string_view BytesOf(const int64_t& index) {
  return {reinterpret_cast<const char*>(&index), sizeof(index)};
}

int64_t IndexIn(std::string_view bytes) {
  int64_t index;
  if (bytes.size() != sizeof(index)) Fail(ErrorCode::kDataLoss, "a key in Redis is damaged");
  std::memcpy(&index, bytes.data(), sizeof(index));
  return index;
}

std::string Field(char kind, std::string_view bytes) { return kind + std::string(bytes); }

std::string PathBelow(const std::string& path, int branch) {
  return path + "." + std::to_string(branch);
}

std::vector<size_t> Positions(size_t count) {
  std::vector<size_t> positions(count);
  std::iota(positions.begin(), positions.end(), 0);
  return positions;
}

class RedisDictionary final : public Dictionary {
 public:
  // With `mends`, it takes a page that Redis has lost for an empty one.
  explicit RedisDictionary(const StorageRequest& request, bool mends = false)
      : request_(request),
        mends_(mends),
        stride_(request.spec.rows()),
        head_(Client::For(Url::Parse(request.location)), request.table_name, request.spec.shard) {
    // The table is made afterwards, so whoever finds it can count on the pages.
    if (mends || client().url().mode == Mode::kRead || !head_.Read().live().empty()) return;
    std::vector<Command> commands;
    for (int root = 0; root < kTextRoots; ++root) {
      commands.emplace_back("HSETNX", KeyOf(std::to_string(root)));
      commands.back().Add("ready").Add(TextFields::kNeverCleared);
    }
    client().Write(commands);
  }

  void Find(const std::string_view* texts, std::vector<int64_t>& indices) const override {
    for (const size_t i : Resolve(texts, indices)) indices[i] %= stride_;
  }

  void Insert(const std::string_view* texts, std::vector<int64_t>& indices) override {
    if (client().url().mode == Mode::kRead) {
      Fail(ErrorCode::kPermissionDenied, "it cannot be written, because its URL has mode=read");
    }
    const int64_t most_bytes = MostPageBytes();
    for (std::vector<size_t> unknown = Resolve(texts, indices); !unknown.empty();) {
      const Groups without_room = Descend(
          indices.data(), std::exchange(unknown, {}), Access::kClaim,
          [&](std::string key, int64_t claims) {
            return Command(scripts::kClaimTexts, key).Add(claims).Add(mends_).Add(most_bytes);
          },
          [&](Command& command, size_t i) { command.Add(texts[i]).Add(BytesOf(indices[i])); },
          [&](size_t i, std::string_view index) {
            indices[i] = index.empty() ? IndexAfter(indices[i]) : IndexIn(index);
            if (index.empty()) unknown.push_back(i);
          });
      for (const auto& [path, positions] : without_room) {
        GiveBranches(path);
        unknown.insert(unknown.end(), positions.begin(), positions.end());
      }
    }
  }

  void Erase(const std::string_view* texts, const std::vector<int64_t>& homes) override {
    Descend(
        homes.data(), Positions(homes.size()), Access::kErase,
        [](std::string key, int64_t) { return Command(scripts::kEraseTexts, key); },
        [&](Command& command, size_t i) { command.Add(texts[i]); },
        [](size_t, std::string_view) {});
  }

  std::vector<std::optional<std::string>> TextsOf(Keys indices) const override {
    std::vector<std::optional<std::string>> texts(indices.size);
    Descend(
        indices.data, Positions(indices.size), Access::kRead, Getter,
        [&](Command& command, size_t i) { command.Add(Field('i', BytesOf(indices.data[i]))); },
        [&](size_t i, std::string_view text) { texts[i] = text; });
    return texts;
  }

  void Clear() override {
    OnEveryPage(Access::kErase, [](std::string key) {
      return Command(scripts::kStartTextsAnew, key).Add(RandomId());
    });
  }

  std::unique_ptr<Additions> BeginAdditions() override;

 private:
  class Restore;
  enum class Access { kRead, kClaim, kErase };
  using Groups = std::map<std::string, std::vector<size_t>>;  // Positions, by the path of a page.

  static Command Getter(std::string key, int64_t) { return TextFields::Ask(std::move(key)); }

  Client& client() const { return *head_.client(); }
  std::string KeyOf(const std::string& path) const { return head_.key() + ":texts:" + path; }
  std::vector<Reply> Send(Access access, const std::vector<Command>& commands) const {
    return access == Access::kRead ? client().Read(commands) : client().Write(commands);
  }

  int64_t IndexAfter(int64_t index) const {
    const int64_t lap = index / stride_, next = lap - lap % kLapsPerRun + (lap + 1) % kLapsPerRun;
    return index + (std::max<int64_t>(next, 1) - lap) * stride_;
  }

  // A table may have few base rows, so they alone would not fill the branches evenly.
  int BranchFor(int64_t index, int depth) const {
    return BranchOf(index / stride_ / kLapsPerRun * stride_ + index % stride_, depth);
  }

  void GiveBranches(const std::string& path) const {
    client().Write(Command(scripts::kRaiseFormat, head_.key()).Add(""));
    std::vector<Command> commands;
    for (int branch = 0; branch < kBranches; ++branch) {
      commands.emplace_back(scripts::kStartTextsAnew, KeyOf(PathBelow(path, branch)));
    }
    client().Write(commands);
    client().Write(Command(scripts::kMakeTextsFull, KeyOf(path)));
  }

  template <typename Make>
  std::map<std::string, TextFields> OnEveryPage(Access access, Make&& make) const {
    std::map<std::string, TextFields> pages;
    std::vector<std::string> next;
    for (int root = 0; root < kTextRoots; ++root) next.push_back(std::to_string(root));
    while (!next.empty()) {
      const std::vector<std::string> paths = std::exchange(next, {});
      std::vector<Command> commands;
      for (const std::string& path : paths) commands.push_back(make(KeyOf(path)));
      const std::vector<Reply> replies = Send(access, commands);
      for (size_t i = 0; i < paths.size(); ++i) {
        const bool is_full = pages.emplace(paths[i], replies[i]).first->second.is_full;
        for (int b = 0; is_full && b < kBranches; ++b) next.push_back(PathBelow(paths[i], b));
      }
    }
    return pages;
  }

  // Raises the claims that Redis has confirmed to this Session to `least`, and returns them.
  int64_t Confirmed(const std::string& path, int64_t least = 0) const {
    const std::lock_guard lock(mutex_);
    int64_t& claims = confirmed_[path];
    return claims = std::max(claims, least);
  }

  void CheckPage(const TextFields& page, int64_t claims) const {
    if (page.is_lost && !mends_) FailLost(head_);
    if (page.claims >= claims) return;
    const Head::State state = head_.Read();
    if (state.live().empty()) FailLost(head_);
    const GenerationName live{head_.key(), state.live()};
    // The holder of the lock may be about to mend the pages for these rows.
    if (!mends_ && !state.fields.count("lock")) live.NoteLoss(client());
    live.FailLostWrites();
  }

  // Takes each position down its path, with commands that `start(key, claims)` makes and
  // `add(command, i)` extends, until a page has something for `take(i, answer)`. Returns the
  // others, by their last page.
  template <typename Start, typename Add, typename Take>
  Groups Descend(const int64_t* indices, const std::vector<size_t>& positions, Access access,
                 Start&& start, Add&& add, Take&& take) const {
    struct Batch {
      const std::string& path;
      int64_t claims;  // Confirmed before it was sent.
      const size_t *first, *end;
    };
    Groups next, unanswered;
    std::vector<size_t> by_root[kTextRoots];
    for (const size_t i : positions)
      by_root[FloorMod(indices[i], stride_) % kTextRoots].push_back(i);
    for (int root = 0; root < kTextRoots; ++root) next[std::to_string(root)].swap(by_root[root]);
    for (int depth = 0; !next.empty(); ++depth) {
      const Groups groups = std::exchange(next, {});
      std::vector<Batch> batches;
      std::vector<Command> commands;
      for (const auto& [path, group] : groups) {
        for (size_t at = 0; at < group.size(); at += kKeysPerCommand) {
          const size_t* end = group.data() + std::min(at + kKeysPerCommand, group.size());
          batches.push_back({path, Confirmed(path), &group[at], end});
          commands.push_back(start(KeyOf(path), batches.back().claims));
          std::for_each(&group[at], end, [&](size_t i) { add(commands.back(), i); });
        }
      }
      const std::vector<Reply> replies = Send(access, commands);
      for (size_t b = 0; b < batches.size(); ++b) {
        const Batch& batch = batches[b];
        const TextFields page(replies[b]);
        CheckPage(page, batch.claims);
        if (access == Access::kClaim) Confirmed(batch.path, page.claims);
        size_t at = TextFields::kEnd;
        for (const size_t* i = batch.first; i != batch.end; ++i, ++at) {
          if (!replies[b].IsNil(at)) {
            take(*i, replies[b].Text(at));
          } else if (page.is_full) {
            next[PathBelow(batch.path, BranchFor(indices[*i], depth))].push_back(*i);
          } else {
            unanswered[batch.path].push_back(*i);
          }
        }
      }
    }
    return unanswered;
  }

  // Returns the positions that got no index.
  std::vector<size_t> Resolve(const std::string_view* texts, std::vector<int64_t>& indices) const {
    const Groups groups = Descend(
        indices.data(), Positions(indices.size()), Access::kRead, Getter,
        [&](Command& command, size_t i) { command.Add(Field('t', texts[i])); },
        [&](size_t i, std::string_view index) { indices[i] = IndexIn(index); });
    std::vector<size_t> unknown;
    for (const auto& [path, group] : groups)
      unknown.insert(unknown.end(), group.begin(), group.end());
    return unknown;
  }

  const StorageRequest request_;
  const bool mends_;
  const int64_t stride_;
  const Head head_;
  mutable std::mutex mutex_;
  mutable std::map<std::string, int64_t> confirmed_;  // By path.
};

class RedisDictionary::Restore final : public Additions {
 public:
  explicit Restore(const StorageRequest& request) : texts_(request, true), before_(ReadPages()) {}

  void Insert(const std::string_view* texts, std::vector<int64_t>& indices) override {
    texts_.Insert(texts, indices);
  }

  void Check() const override {
    for (const auto& [path, page] : ReadPages()) {
      texts_.CheckPage(page, texts_.Confirmed(path));
      const auto was = before_.find(path);
      if (was == before_.end() || was->second.last_clear == page.last_clear) continue;
      Fail(ErrorCode::kFailedPrecondition, "another job cleared it while it was being restored");
    }
  }

  void Finish() override {
    texts_.OnEveryPage(Access::kClaim,
                       [](std::string key) { return Command(scripts::kStartTextsAnew, key); });
  }

 private:
  std::map<std::string, TextFields> ReadPages() const {
    return texts_.OnEveryPage(Access::kRead, TextFields::Ask);
  }

  RedisDictionary texts_;
  const std::map<std::string, TextFields> before_;
};

std::unique_ptr<Dictionary::Additions> RedisDictionary::BeginAdditions() {
  return std::make_unique<Restore>(request_);
}

}  // namespace
}  // namespace tfra_compat::redis

tfra_compat::Dictionary* TfraCompatOpenDictionary(const tfra_compat::StorageRequest& request) {
  return new tfra_compat::redis::RedisDictionary(request);
}
