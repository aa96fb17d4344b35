// The hashes that hold the string keys of a shard, and all that runs on them inside Redis.
//
// A string and its index lead along the same path. So one hash has both directions, `t<text>` to
// index and `i<index>` to text, and one script changes both. The hashes branch out as page.h says,
// but their names are their paths, such as `3.12`: they outlast restores and are never deleted.
//
// Every hash has the field `ready`, or `full_ready` once it is full. With neither, Redis has lost
// it. And it counts its `claims`, so that a writer notices when Redis goes back to before one of
// its own. Whatever replaces all rows moves that count beyond any that a writer may remember.

#ifndef KERNELS_REDIS_TEXT_PAGES_H_
#define KERNELS_REDIS_TEXT_PAGES_H_

#include <string>
#include <string_view>

#include "kernels/redis/page.h"
#include "kernels/redis/scripts.h"

namespace tfra_compat::redis {

// How every reply of such a hash begins.
struct TextFields {
  static constexpr size_t kEnd = 5;

  static Command Ask(std::string key) {
    return Command("HMGET", std::move(key))
        .Add("ready")
        .Add("full_ready")
        .Add("full")
        .Add("claims");
  }
  explicit TextFields(const Reply& reply)
      : is_lost(reply.IsNil(1) && reply.IsNil(2)),
        last_clear(is_lost ? kNeverCleared : reply.Text(reply.IsNil(2) ? 1 : 2)),
        is_full(!reply.IsNil(3)),
        claims(NumberIn(reply.Text(4))) {}

  static constexpr char kNeverCleared[] = "1";

  bool is_lost;
  std::string last_clear;
  bool is_full;
  int64_t claims;
};

namespace scripts {

inline constexpr char kTextPage[] = R"(
local page = KEYS[1]
local function fields() return redis.call('HMGET', page, 'ready', 'full_ready', 'full', 'claims') end
local ready, full_ready, full, claims = unpack(fields())
claims = tonumber(claims or 0)
local function bytes_of(text) return 2 * #text + 28 end
)";

// ARGV: the least that `claims` may be, whether to do without `ready`, the most bytes, and then
// pairs of a text and the index that it asks for. Each text gets its index, an empty answer if the
// index is another's, or nil if the hash has no room.
inline constexpr Script kClaimTexts{kTextPage, R"(
if not (ready or full_ready or ARGV[2] == '1') or claims < tonumber(ARGV[1]) then return fields() end
redis.call('HINCRBY', page, 'claims', 1)
local answers, bytes = fields(), tonumber(redis.call('HGET', page, 'bytes'))
if not bytes then  -- The hash is new, or from format 1, which did not count.
  local some = redis.call('HSCAN', page, 0, 'COUNT', 200)[2]
  bytes = math.floor((#table.concat(some) * 2 / math.max(#some, 1) + 5) * redis.call('HLEN', page))
end
for at = 4, #ARGV, 2 do
  local text, wanted = ARGV[at], ARGV[at + 1]
  local index = redis.call('HGET', page, 't' .. text)
  if not index and redis.call('HEXISTS', page, 'i' .. wanted) == 1 then index = '' end
  if not index and not full and bytes < tonumber(ARGV[3]) then
    redis.call('HSET', page, 'i' .. wanted, text, 't' .. text, wanted)
    index, bytes = wanted, bytes + bytes_of(text)
  end
  answers[#answers + 1] = index
end
redis.call('HSET', page, 'bytes', string.format('%.0f', bytes))
return answers
)"};

// ARGV: texts. Each gets nil.
inline constexpr Script kEraseTexts = Fenced({kTextPage, R"(
local answers, freed = fields(), 0
for _, text in ipairs(ARGV) do
  local index = redis.call('HGET', page, 't' .. text)
  if index then
    redis.call('HDEL', page, 't' .. text, 'i' .. index)
    freed = freed + bytes_of(text)
  end
  answers[#answers + 1] = false
end
if freed > 0 and redis.call('HEXISTS', page, 'bytes') == 1 then
  redis.call('HINCRBY', page, 'bytes', string.format('%.0f', -freed))
end
return answers
)"});

// Makes the hash if it is missing. ARGV: if it is to be emptied, a new value for `ready`.
inline constexpr Script kStartTextsAnew = Fenced({kNow, kTextPage, R"(
if ARGV[1] then redis.call('UNLINK', page) end
if void then redis.call('HSET', page, 'void', void) end
if full then redis.call('HSET', page, 'full', 1) end
redis.call('HSETNX', page, full and 'full_ready' or 'ready', ARGV[1] or 1)
redis.call('HSET', page, 'claims', string.format('%.0f', math.max(claims, now() * 1000)))
return fields()
)"});

inline constexpr Script kMakeTextsFull{kTextPage, R"(
if full or redis.call('EXISTS', page) == 0 then return 0 end
redis.call('HSET', page, 'full', 1)
if ready then redis.call('HSET', page, 'full_ready', ready) end
return redis.call('HDEL', page, 'ready')
)"};

}  // namespace scripts
}  // namespace tfra_compat::redis

#endif  // KERNELS_REDIS_TEXT_PAGES_H_
