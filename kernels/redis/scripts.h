// All that runs inside Redis. Every script touches one key, and is safe to send twice.

#ifndef KERNELS_REDIS_SCRIPTS_H_
#define KERNELS_REDIS_SCRIPTS_H_

#include "kernels/redis/command.h"

namespace tfra_compat::redis::scripts {

inline constexpr char kNow[] = R"(
local function now()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end
)";

// The start of every write to a page. The page keeps a receipt for each writer's last command, and
// answers a repeat of that command from the receipt. The answers are listed in page_writer.h.
//
// ARGV: the writer, the number of this command, the number of its last that this page answered,
// and the page's next version.
inline constexpr char kOnce[] = R"(
local page, writer, number = KEYS[1], ARGV[1], tonumber(ARGV[2])
local version, full_version, below, receipt, frozen =
  unpack(redis.call('HMGET', page, 'version', 'full_version', 'below', writer, 'frozen'))
version = full_version or version
if not version then return 'G' end
local last = receipt and struct.unpack('<d', receipt) or 0
if last >= number then
  redis.call('HSET', page, writer, receipt)  -- Gives WAIT something to wait for.
  return string.sub(receipt, 9)
end
if last < tonumber(ARGV[3]) then return 'L' end
if frozen and tonumber(frozen) > now() then
  -- With a receipt, or a late copy of this command would take effect after the thaw.
  redis.call('HSET', page, writer, struct.pack('<d', number) .. 'F')
  return 'F'
end
local function finish(answer, added)
  redis.call('HSET', page, below and 'full_version' or 'version', ARGV[4],
             writer, struct.pack('<d', number) .. answer)
  if added ~= 0 then redis.call('HINCRBY', page, 'rows', added) end
  return answer
end
)";

// Compare and set. ARGV goes on: the page's version when the rows were read, the keys and their new
// records, in one text the header that each record had when it was read (zeros for none), and how
// many rows the page may hold.
inline constexpr Script kWriteRows{kNow, kOnce, R"(
if version == ARGV[5] then
  return finish('U', redis.call('HSET', page, unpack(ARGV, 6, #ARGV - 2)))
end
local headers, none = ARGV[#ARGV - 1], string.rep('\0', 8)
local room = below and 0 or ARGV[#ARGV] - (redis.call('HGET', page, 'rows') or 0)
local keys, writes, conflicts = {}, {}, {'D'}
for i = 1, #headers / 8 do keys[i] = ARGV[4 + i * 2] end
-- Records without stamps were read before the page was first scaled, which may be long ago.
local in_time = string.byte(ARGV[7], 8) >= 128 or redis.call('HEXISTS', page, 'clocks') == 0
for i, record in ipairs(redis.call('HMGET', page, unpack(keys))) do
  local is_same = string.sub(record or none, 1, 8) == string.sub(headers, i * 8 - 7, i * 8)
  if in_time and is_same and (record or room > 0) then
    if not record then room = room - 1 end
    writes[#writes + 1] = keys[i]
    writes[#writes + 1] = ARGV[5 + i * 2]
  else
    conflicts[#conflicts + 1] = struct.pack('<I2', i - 1)
  end
end
return finish(table.concat(conflicts), writes[1] and redis.call('HSET', page, unpack(writes)) or 0)
)"};

// ARGV goes on: the page's version before the rows were read, their keys, and in one text their
// headers. The answer ends in how many it removed.
inline constexpr Script kRemoveUnchanged{kNow, kOnce, R"(
local headers, keys = ARGV[#ARGV], {unpack(ARGV, 6, #ARGV - 1)}
if version ~= ARGV[5] then
  local records = redis.call('HMGET', page, unpack(keys))
  keys = {}
  for i, record in ipairs(records) do
    if record and string.sub(record, 1, 8) == string.sub(headers, i * 8 - 7, i * 8) then
      keys[#keys + 1] = ARGV[5 + i]
    end
  end
end
local removed = keys[1] and redis.call('HDEL', page, unpack(keys)) or 0
return finish((version == ARGV[5] and 'U' or 'D') .. removed, 0 - removed)
)"};

// The next three answer with the field `below` too. ARGV goes on: keys.
inline constexpr Script kRemoveRows{kNow, kOnce, R"(
return finish('D' .. (below or ''), 0 - redis.call('HDEL', page, unpack(ARGV, 5)))
)"};

// ARGV goes on: what to add to the clock of each column, as doubles.
inline constexpr Script kAdvanceClocks{kNow, kOnce, R"(
local clocks, steps, sums = redis.call('HGET', page, 'clocks') or '', ARGV[5], {}
local function at(doubles, i) return i < #doubles and struct.unpack('<d', doubles, i) or 0 end
for i = 1, math.max(#clocks, #steps), 8 do
  sums[#sums + 1] = struct.pack('<d', at(clocks, i) + at(steps, i))
end
redis.call('HSET', page, 'clocks', table.concat(sums))
return finish('D' .. (below or ''), 0)
)"};

// ARGV may go on: the first of the branches that the page is to take, unless it has some.
inline constexpr Script kBranch{kNow, kOnce, R"(
if ARGV[5] and not below then
  below = struct.pack('<i4', ARGV[5]) .. (redis.call('HGET', page, 'clocks') or '')
  redis.call('HSET', page, 'below', below)
  redis.call('HDEL', page, 'version')
end
return finish('D' .. (below or ''), 0)
)"};

// Hands out the numbers of pages, on a generation's own key. ARGV: the number of roots, and how
// many. Returns the end of them.
inline constexpr Script kTakePages{R"(
if redis.call('EXISTS', KEYS[1]) == 0 then return false end
redis.call('HSETNX', KEYS[1], 'pages', ARGV[1])
return redis.call('HINCRBY', KEYS[1], 'pages', ARGV[2])
)"};

// On a generation's own key. ARGV: the least that `now` is to be, and what to add to `tick`. It
// begins by deleting, so that a full Redis still runs it for a save.
inline constexpr Script kAdvancePolicy{R"(
local now = redis.call('HGET', KEYS[1], 'now')
if not now then return false end
redis.call('HDEL', KEYS[1], 'now')
redis.call('HSET', KEYS[1], 'now', tonumber(ARGV[1]) > tonumber(now) and ARGV[1] or now)
redis.call('HINCRBY', KEYS[1], 'tick', ARGV[2])
return redis.call('HMGET', KEYS[1], 'tick', 'now', 'epoch')
)"};

// ARGV: a version that nobody else uses. Returns whether the page has it.
inline constexpr Script kMakePage{R"(
if redis.call('EXISTS', KEYS[1]) == 0 then redis.call('HSET', KEYS[1], 'version', ARGV[1]) end
return redis.call('HGET', KEYS[1], 'version') == ARGV[1]
)"};

// On a head. ARGV: the generation that must be the live one, or an empty text for any.
inline constexpr Script kRaiseFormat{R"(
local format, live = unpack(redis.call('HMGET', KEYS[1], 'format', 'live'))
if format ~= '1' or (ARGV[1] ~= '' and ARGV[1] ~= live) then return 0 end
return redis.call('HSET', KEYS[1], 'format', 2)
)"};

// Keeps writers off a page for ARGV[1] milliseconds, and returns its PageFields.
inline constexpr Script kFreeze{kNow, R"(
local fields = redis.call('HMGET', KEYS[1], 'version', 'full_version', 'clocks', 'rows', 'below')
if fields[1] or fields[2] then redis.call('HSET', KEYS[1], 'frozen', now() + ARGV[1]) end
return fields
)"};

inline constexpr Script kSetFields = Fenced({R"(
return redis.call('HSET', KEYS[1], unpack(ARGV))
)"});

inline constexpr Script kSetIfPresent{R"(
return redis.call('EXISTS', KEYS[1]) == 1 and redis.call('HSET', KEYS[1], unpack(ARGV))
)"};

// The rest write to a full Redis too, which lets a script go on once it has deleted anything. They
// add a few bytes, and without them a job could neither read its draft nor save its rows.

// ARGV: the number of a Fenced command. It is kept for an hour. TCP gives up far sooner.
inline constexpr Script kVoid{R"(
if redis.call('EXISTS', KEYS[1]) == 0 then return 0 end
local seconds = redis.call('TIME')[1]
local kept = {ARGV[1] .. '@' .. seconds}
for note, made in string.gmatch(redis.call('HGET', KEYS[1], 'void') or '', '(%d+@(%d+))') do
  if seconds - made < 3600 then kept[#kept + 1] = note end
end
redis.call('HDEL', KEYS[1], 'void')
return redis.call('HSET', KEYS[1], 'void', table.concat(kept, ' '))
)"};

// On a head. ARGV: a field, its value, and perhaps the Session that must be the owner.
inline constexpr Script kNote{R"(
if ARGV[3] and redis.call('HGET', KEYS[1], 'owner') ~= ARGV[3] then return 0 end
redis.call('HDEL', KEYS[1], ARGV[1])
return redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
)"};

// Takes or renews the lock of a head. ARGV: the Session, a token for this hold, milliseconds.
inline constexpr Script kLock = Fenced({kNow, R"(
local holder, ends = unpack(redis.call('HMGET', KEYS[1], 'lock', 'lock_ends'))
if holder and holder ~= ARGV[1] and tonumber(ends) > now() then return 0 end
redis.call('HDEL', KEYS[1], 'lock_token')
redis.call('HSET', KEYS[1], 'lock', ARGV[1], 'lock_token', ARGV[2], 'lock_ends', now() + ARGV[3])
return 1
)"});

// Edits a head under its lock. ARGV: the token, then fields and values. An empty value deletes.
inline constexpr Script kEditLocked = Fenced({R"(
if redis.call('HGET', KEYS[1], 'lock_token') ~= ARGV[1] then return 0 end
for i = 2, #ARGV, 2 do
  redis.call('HDEL', KEYS[1], ARGV[i])
  if ARGV[i + 1] ~= '' then redis.call('HSET', KEYS[1], ARGV[i], ARGV[i + 1]) end
end
return 1
)"});

}  // namespace tfra_compat::redis::scripts

#endif  // KERNELS_REDIS_SCRIPTS_H_
