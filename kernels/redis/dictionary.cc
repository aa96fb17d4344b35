// The string keys of a shard in Redis.
//
// They are spread over hashes by their base row, which a string and its index both give. So one
// hash has both directions, `t<text>` to index and `i<index>` to text, and one script changes both.
// Every hash also has the field `ready`. Without it, Redis has lost the hash. And it counts its
// `claims`, so that a writer notices when Redis goes back to before one of its own. Whatever
// replaces all rows moves that count beyond any that a writer may remember.

#include "kernels/table/dictionary.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <mutex>
#include <numeric>

#include "kernels/redis/head.h"
#include "kernels/redis/scripts.h"

namespace tfra_compat::redis {
namespace {

constexpr int kPages = 16;
constexpr size_t kKeysPerCommand = 512;
constexpr char kReady[] = "ready", kClaims[] = "claims";

// ARGV: the least that `claims` may be, whether to do without `ready`, and then pairs of a text and
// the index that it asks for. Answers as HMGET of `ready`, `claims` and the texts would afterwards,
// so a text whose index is taken gets nil.
constexpr Script kClaim{R"(
local answers = redis.call('HMGET', KEYS[1], 'ready', 'claims')
local is_ready = answers[1] or ARGV[2] == '1'
if not is_ready or tonumber(answers[2] or 0) < tonumber(ARGV[1]) then return answers end
redis.call('HINCRBY', KEYS[1], 'claims', 1)
answers[2] = redis.call('HGET', KEYS[1], 'claims')
for at = 3, #ARGV, 2 do
  local text, wanted = ARGV[at], ARGV[at + 1]
  local index = redis.call('HGET', KEYS[1], 't' .. text)
  if not index and redis.call('HEXISTS', KEYS[1], 'i' .. wanted) == 0 then
    redis.call('HSET', KEYS[1], 'i' .. wanted, text, 't' .. text, wanted)
    index = wanted
  end
  answers[#answers + 1] = index
end
return answers
)"};

constexpr Script kErase = Fenced({R"(
for _, text in ipairs(ARGV) do
  local index = redis.call('HGET', KEYS[1], 't' .. text)
  if index then redis.call('HDEL', KEYS[1], 't' .. text, 'i' .. index) end
end
return 1
)"});

// ARGV: if the page is to be emptied, a new value for `ready`.
constexpr Script kStartAnew = Fenced({scripts::kNow, R"(
local claims = math.max(tonumber(redis.call('HGET', KEYS[1], 'claims') or 0), now() * 1000)
if ARGV[1] then redis.call('UNLINK', KEYS[1]) end
redis.call('HSETNX', KEYS[1], 'ready', ARGV[1] or 1)
return redis.call('HSET', KEYS[1], 'claims', string.format('%.0f', claims))
)"});

std::string_view BytesOf(const int64_t& index) {
  return {reinterpret_cast<const char*>(&index), sizeof(index)};
}

std::string Field(char kind, std::string_view bytes) { return kind + std::string(bytes); }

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
    client().Write(
        OnEveryPage([](std::string page) { return Command("HSETNX", page).Add(kReady).Add(1); }));
  }

  void Find(const std::string_view* texts, std::vector<int64_t>& indices) const override {
    for (const size_t i : Resolve(texts, indices)) indices[i] %= stride_;
  }

  void Insert(const std::string_view* texts, std::vector<int64_t>& indices) override {
    if (client().url().mode == Mode::kRead) {
      Fail(ErrorCode::kPermissionDenied, "it cannot be written, because its URL has mode=read");
    }
    for (std::vector<size_t> unknown = Resolve(texts, indices); !unknown.empty();) {
      const Batches batches = Split(
          indices.data(), unknown,
          [&](std::string page, int64_t claims) {
            return Command(kClaim, page).Add(claims).Add(mends_);
          },
          [&](Command& command, size_t i) { command.Add(texts[i]).Add(BytesOf(indices[i])); });
      const std::vector<Reply> replies = client().Write(batches.commands);
      unknown = TakeIndices(batches, replies, indices);
      NoteClaims(batches, replies);
      for (const size_t i : unknown) indices[i] += stride_;
    }
  }

  void Erase(const std::string_view* texts, const std::vector<int64_t>& homes) override {
    const Batches batches = Split(
        homes.data(), Positions(homes.size()),
        [](std::string page, int64_t) { return Command(kErase, page); },
        [&](Command& command, size_t i) { command.Add(texts[i]); });
    client().Write(batches.commands);
  }

  std::vector<std::optional<std::string>> TextsOf(Keys indices) const override {
    const Batches batches = Split(
        indices.data, Positions(indices.size), Getter,
        [&](Command& command, size_t i) { command.Add(Field('i', BytesOf(indices.data[i]))); });
    std::vector<std::optional<std::string>> texts(indices.size);
    ForEachAnswer(batches, client().Read(batches.commands),
                  [&](size_t i, std::optional<std::string_view> text) { texts[i] = text; });
    return texts;
  }

  void Clear() override {
    client().Write(
        OnEveryPage([](std::string page) { return Command(kStartAnew, page).Add(RandomId()); }));
  }

  std::unique_ptr<Additions> BeginAdditions() override;

 private:
  class Restore;
  using Claims = std::array<int64_t, kPages>;

  struct Batches {
    std::vector<Command> commands;
    std::vector<int> pages;
    std::vector<std::vector<size_t>> positions;  // That each command is about.
    Claims claims;                               // Confirmed before any command was sent.
  };

  static Command Getter(std::string page, int64_t = 0) {
    return Command("HMGET", page).Add(kReady).Add(kClaims);
  }
  static int64_t ClaimsIn(const Reply& reply) {
    return std::atoll(std::string(reply.Text(2)).c_str());
  }

  Client& client() const { return *head_.client(); }
  std::string PageKey(int page) const { return head_.key() + ":texts:" + std::to_string(page); }

  template <typename Make>
  std::vector<Command> OnEveryPage(Make&& make) const {
    std::vector<Command> commands;
    for (int page = 0; page < kPages; ++page) commands.push_back(make(PageKey(page)));
    return commands;
  }

  Claims confirmed() const {
    const std::lock_guard lock(mutex_);
    return confirmed_;
  }

  void NoteClaims(const Batches& batches, const std::vector<Reply>& replies) {
    const std::lock_guard lock(mutex_);
    for (size_t c = 0; c < replies.size(); ++c) {
      int64_t& claims = confirmed_[batches.pages[c]];
      claims = std::max(claims, ClaimsIn(replies[c]));
    }
  }

  void CheckPage(const Reply& reply, int64_t claims) const {
    if (reply.IsNil(1) && !mends_) FailLost(head_);
    if (ClaimsIn(reply) >= claims) return;
    const Head::State state = head_.Read();
    if (state.live().empty()) FailLost(head_);
    const GenerationName live{head_.key(), state.live()};
    // The holder of the lock may be about to mend the pages for these rows.
    if (!mends_ && !state.fields.count("lock")) live.NoteLoss(client());
    live.FailLostWrites();
  }

  // Deals the positions out to commands that `start(page, claims)` makes and `add(command, i)`
  // extends.
  template <typename Start, typename Add>
  Batches Split(const int64_t* indices, const std::vector<size_t>& positions, Start&& start,
                Add&& add) const {
    Batches batches{{}, {}, {}, confirmed()};
    std::map<int, size_t> open;
    for (const size_t i : positions) {
      const int page = FloorMod(indices[i], stride_) % kPages;
      if (!open.count(page) || batches.positions[open[page]].size() == kKeysPerCommand) {
        open[page] = batches.commands.size();
        batches.commands.push_back(start(PageKey(page), batches.claims[page]));
        batches.pages.push_back(page);
        batches.positions.emplace_back();
      }
      add(batches.commands[open[page]], i);
      batches.positions[open[page]].push_back(i);
    }
    return batches;
  }

  // A reply is an array: `ready`, `claims`, and then a text or nil for each position.
  template <typename Visit>
  void ForEachAnswer(const Batches& batches, const std::vector<Reply>& replies,
                     Visit&& visit) const {
    for (size_t c = 0; c < replies.size(); ++c) {
      CheckPage(replies[c], batches.claims[batches.pages[c]]);
      size_t at = 3;
      for (const size_t i : batches.positions[c]) {
        visit(i, replies[c].IsNil(at) ? std::nullopt : std::optional(replies[c].Text(at)));
        ++at;
      }
    }
  }

  // These two return the positions that got no index.
  std::vector<size_t> TakeIndices(const Batches& batches, const std::vector<Reply>& replies,
                                  std::vector<int64_t>& indices) const {
    std::vector<size_t> unknown;
    ForEachAnswer(batches, replies, [&](size_t i, std::optional<std::string_view> bytes) {
      if (!bytes) return unknown.push_back(i);
      if (bytes->size() != sizeof(int64_t)) Fail(ErrorCode::kDataLoss, "a key in Redis is damaged");
      std::memcpy(&indices[i], bytes->data(), sizeof(int64_t));
    });
    return unknown;
  }

  std::vector<size_t> Resolve(const std::string_view* texts, std::vector<int64_t>& indices) const {
    const Batches batches =
        Split(indices.data(), Positions(indices.size()), Getter,
              [&](Command& command, size_t i) { command.Add(Field('t', texts[i])); });
    return TakeIndices(batches, client().Read(batches.commands), indices);
  }

  const StorageRequest request_;
  const bool mends_;
  const int64_t stride_;
  const Head head_;
  mutable std::mutex mutex_;
  Claims confirmed_{};
};

class RedisDictionary::Restore final : public Additions {
 public:
  explicit Restore(const StorageRequest& request) : texts_(request, true), before_(ReadPages()) {}

  void Insert(const std::string_view* texts, std::vector<int64_t>& indices) override {
    texts_.Insert(texts, indices);
  }

  void Check() const override {
    const Claims claims = texts_.confirmed();
    const std::vector<Reply> pages = ReadPages();
    for (int page = 0; page < kPages; ++page) {
      texts_.CheckPage(pages[page], claims[page]);
      if (LastClear(pages[page]) == LastClear(before_[page])) continue;
      Fail(ErrorCode::kFailedPrecondition, "another job cleared it while it was being restored");
    }
  }

  void Finish() override {
    texts_.client().Write(
        texts_.OnEveryPage([](std::string page) { return Command(kStartAnew, page); }));
  }

 private:
  static std::string_view LastClear(const Reply& page) {
    return page.IsNil(1) ? "1" : page.Text(1);
  }

  std::vector<Reply> ReadPages() const {
    return texts_.client().Read(texts_.OnEveryPage([](std::string page) { return Getter(page); }));
  }

  RedisDictionary texts_;
  const std::vector<Reply> before_;
};

std::unique_ptr<Dictionary::Additions> RedisDictionary::BeginAdditions() {
  return std::make_unique<Restore>(request_);
}

}  // namespace
}  // namespace tfra_compat::redis

tfra_compat::Dictionary* TfraCompatOpenDictionary(const tfra_compat::StorageRequest& request) {
  return new tfra_compat::redis::RedisDictionary(request);
}
