// Sends writes to pages, so that each takes effect at most once however often it is sent.

#ifndef KERNELS_REDIS_PAGE_WRITER_H_
#define KERNELS_REDIS_PAGE_WRITER_H_

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "kernels/redis/generation.h"

namespace tfra_compat::redis {

// Lua passes at most 8,000 values to a command, and Redis does nothing else during a script.
constexpr size_t kRowsPerCommand = 2048;

class PageWriter {
 public:
  // The first byte of a script's answer.
  enum Answer : char {
    kUndisturbed = 'U',  // Done, and nobody else has written since the version that was named.
    kDone = 'D',         // But for the rows whose positions follow, two bytes each.
    kGone = 'G',
    kFrozen = 'F',
    kLost = 'L',  // The page has lost a write that it once answered.
  };

  // The arguments of scripts::kWriteRows.
  struct RowWrite {
    int page;
    std::string trusted;
    Command rows;  // HSET of the keys and records.
    std::string headers = {};
    int64_t new_rows = 0, most_rows = 0;
    bool is_full = false;  // At the trusted version.
  };

  explicit PageWriter(const Generation& generation)
      : generation_(generation), state_(generation.BorrowWriter()) {}
  ~PageWriter();

  // Both for the caller to fill. A page takes one command in each Send.
  Command& Begin(const Script& script, int page);
  RowWrite& BeginRows(int page, std::string trusted);
  // The version that the last Send gave its pages.
  const std::string& version() const { return version_; }

  // Calls `done(page, answer)` for each command that took effect. Then throws if one did not.
  void Send(const std::function<void(int page, std::string_view answer)>& done = nullptr);

 private:
  void NumberOnce();
  void NoteAnswered(int page);
  Client::Outcome TryWithoutScript(const std::vector<RowWrite>& writes) const;

  const Generation& generation_;
  std::unique_ptr<WriterState> state_;
  std::string version_;
  std::vector<Command> commands_;
  std::vector<int> pages_;
  std::vector<RowWrite> row_writes_;
  bool is_numbered_ = false;
};

}  // namespace tfra_compat::redis

#endif  // KERNELS_REDIS_PAGE_WRITER_H_
