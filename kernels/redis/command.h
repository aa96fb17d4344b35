// What is sent to Redis, and what comes back.

#ifndef KERNELS_REDIS_COMMAND_H_
#define KERNELS_REDIS_COMMAND_H_

#include <cstdint>
#include <cstring>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kernels/table/error.h"

namespace tfra_compat::redis {

// Unrelated to those of any other thread or process.
uint64_t RandomBits();

// Lua, on the one key KEYS[1]. Connections know a script by its address, so make it a constant.
struct Script {
  std::string Source() const {
    constexpr char kFence[] =
        "local void = redis.call('HGET', KEYS[1], 'void')\n"
        "if string.find(void or '', table.remove(ARGV, 1), 1, true) then return end\n";
    return std::string(is_fenced ? kFence : "").append(parts[0]).append(parts[1]).append(parts[2]);
  }

  std::string_view parts[3];
  bool is_fenced = false;
};

// A script that does nothing if it arrives after the call that sent it has returned. Each command
// has a number, which the client adds to the key's field `void` if it had to send the command
// again.
constexpr Script Fenced(Script script) {
  script.is_fenced = true;
  return script;
}

// Arguments are counted bytes, so no text can become part of another.
class Command {
 public:
  explicit Command(std::string_view name) { Add(name); }
  Command(std::string_view name, std::string key) : key_(std::move(key)) {
    operands_from_ = Add(name).Add(key_).arguments_.size();
  }
  Command(const Script& script, std::string key) : script_(&script), key_(std::move(key)) {
    Add(1).Add(key_);
    // Its top bit keeps the number too long to be part of a time.
    if (script.is_fenced) Add(fence_ = std::to_string(RandomBits() | uint64_t{1} << 63));
  }

  Command& Add(std::string_view argument) {
    AppendArgument(arguments_, argument);
    ++count_;
    return *this;
  }
  Command& Add(int64_t number) { return Add(std::to_string(number)); }

  // Adds the eight bytes of `key`. A lookup does little else, so this is one append.
  void AddBytesOf(int64_t key) {
    char text[] = "$8\r\n........\r\n";
    std::memcpy(text + 4, &key, sizeof(key));
    arguments_.append(text, sizeof(text) - 1);
    ++count_;
  }

  // Makes room for `count` more arguments, with so many bytes in all.
  void Reserve(size_t count, size_t bytes) {
    arguments_.reserve(arguments_.size() + bytes + count * sizeof("$1000\r\n\r\n"));
  }

  // Adds all that follows the key in `other`, which is no script.
  Command& AddOperandsOf(const Command& other) {
    arguments_.append(other.arguments_, other.operands_from_);
    count_ += other.count_ - 2;
    return *this;
  }

  // For a command with no key, in a cluster.
  void SendToSlot(int slot) { slot_ = slot; }

  std::optional<int> slot() const { return slot_; }
  const Script* script() const { return script_; }
  const std::string& key() const { return key_; }
  const std::string& fence() const { return fence_; }

  // `digest` is what the server calls the script.
  void AppendTo(std::string& out, std::string_view digest) const {
    out.append("*").append(std::to_string(count_ + (script_ ? 2 : 0))).append("\r\n");
    if (script_) AppendArgument(out, "EVALSHA"), AppendArgument(out, digest);
    out += arguments_;
  }

 private:
  static void AppendArgument(std::string& out, std::string_view argument) {
    out.append("$").append(std::to_string(argument.size())).append("\r\n");
    out.append(argument).append("\r\n");
  }

  const Script* script_ = nullptr;
  std::string key_, fence_;
  std::optional<int> slot_;
  std::string arguments_;
  size_t count_ = 0, operands_from_ = 0;
};

// The values of a reply in the order of their arrival, so an array comes before its elements.
// All their text shares one buffer: an allocation per row would cost as much as the lookup.
struct Reply {
  enum class Type { kText, kArray, kInteger, kNil, kError };
  struct Value {
    Type type;
    size_t offset;
    int64_t number;  // The integer, or the length of the text or of the array.
  };

  const Value& At(size_t i) const {
    if (i >= values.size()) Fail(ErrorCode::kDataLoss, "Redis gave an answer of the wrong form");
    return values[i];
  }
  bool IsNil(size_t i = 0) const { return At(i).type == Type::kNil; }
  bool IsError() const { return At(0).type == Type::kError; }
  int64_t Number(size_t i = 0) const { return At(i).number; }
  // Empty for a value that is not text.
  std::string_view Text(size_t i = 0) const {
    const Value& value = At(i);
    const bool has_text = value.type == Type::kText || value.type == Type::kError;
    return {bytes.data() + value.offset, has_text ? static_cast<size_t>(value.number) : 0};
  }
  // The position after value `i` and its elements.
  size_t After(size_t i) const {
    for (int64_t left = 1; left > 0; ++i) left += (At(i).type == Type::kArray ? Number(i) : 0) - 1;
    return i;
  }

  // Of an array of names and values.
  std::map<std::string, std::string> Fields() const {
    std::map<std::string, std::string> fields;
    for (size_t i = 1; i < values.size(); i += 2) fields.emplace(Text(i), Text(i + 1));
    return fields;
  }

  std::vector<Value> values;
  std::string bytes;
  // Equal for two replies only if, as far as the client can tell, one process gave both.
  uint64_t server = 0;
  bool resent = false;  // The server may have run the command once before.
};

}  // namespace tfra_compat::redis

#endif  // KERNELS_REDIS_COMMAND_H_
