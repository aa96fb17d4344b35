#include "kernels/redis/page_writer.h"

#include <optional>
#include <utility>

#include "kernels/redis/scripts.h"

namespace tfra_compat::redis {

PageWriter::~PageWriter() {
  try {
    if (state_) generation_.GiveBack(std::move(state_));
  } catch (const std::bad_alloc&) {
    // The next thread makes a new one.
  }
}

void PageWriter::NumberOnce() {
  if (generation_.history->is_broken) generation_.FailLostOwnWrite();
  if (std::exchange(is_numbered_, true)) return;
  version_ = PageWrite{state_->field, ++state_->commands}.Version();
}

void PageWriter::NoteAnswered(int page) {
  state_->last_answered[page] = state_->commands;
  generation_.history->Wrote(page, {state_->field, state_->commands, true});
}

PageWriter::RowWrite& PageWriter::BeginRows(int page, std::string trusted) {
  NumberOnce();
  return row_writes_.emplace_back(
      RowWrite{page, std::move(trusted), Command("HSET", generation_.name.PageKey(page))});
}

// Passing rows through Lua more than doubles the work of Redis. Where nobody else has written, a
// transaction does what the script would, and leaves the same receipt for the script to find.
Client::Outcome PageWriter::TryWithoutScript(const std::vector<RowWrite>& writes) const {
  const double number = state_->commands;
  const std::string receipt =
      std::string(reinterpret_cast<const char*>(&number), sizeof(number)) + char{kUndisturbed};
  std::vector<Command> reads, notes;
  std::vector<const Command*> commands;
  for (const RowWrite& write : writes) {
    if (write.trusted.empty()) return Client::Outcome::kNotDone;
    const std::string& key = write.rows.key();
    const char* version = write.is_full ? "full_version" : "version";
    reads.emplace_back("HMGET", key).Add(version).Add("frozen").Add(state_->field);
    notes.emplace_back("HSET", key).Add(version).Add(version_).Add(state_->field).Add(receipt);
    if (write.new_rows > 0) notes.emplace_back("HINCRBY", key).Add("rows").Add(write.new_rows);
    commands.push_back(&write.rows);
  }
  for (const Command& note : notes) commands.push_back(&note);
  const auto is_undisturbed = [&](size_t i, const Reply& page) {
    const PageWrite last{state_->field, state_->last_answered[writes[i].page]};
    return page.Text(1) == writes[i].trusted && page.IsNil(2) && last.IsCoveredBy(page.Text(3));
  };
  return generation_.client().TryTransaction(reads, is_undisturbed, commands);
}

Command& PageWriter::Begin(const Script& script, int page) {
  NumberOnce();
  pages_.push_back(page);
  return commands_.emplace_back(script, generation_.name.PageKey(page))
      .Add(state_->field)
      .Add(state_->commands)
      .Add(state_->last_answered[page])
      .Add(version_);
}

void PageWriter::Send(const std::function<void(int, std::string_view)>& done) {
  const Clock::time_point began = Clock::now();
  const std::vector<RowWrite> writes = std::exchange(row_writes_, {});
  const auto outcome = writes.empty() ? Client::Outcome::kNotDone : TryWithoutScript(writes);
  for (const RowWrite& write : writes) {
    if (outcome == Client::Outcome::kDone) {
      NoteAnswered(write.page);
      done(write.page, std::string{kUndisturbed});
    } else {
      Begin(scripts::kWriteRows, write.page)
          .Add(write.trusted)
          .AddOperandsOf(write.rows)
          .Add(write.headers)
          .Add(write.most_rows);
    }
  }
  is_numbered_ = false;
  const std::vector<int> pages = std::exchange(pages_, {});
  const std::vector<Reply> replies =
      generation_.client().Write(std::exchange(commands_, {}), began);
  std::optional<Stale> stale;
  for (size_t i = 0; i < replies.size(); ++i) {
    const std::string_view answer = replies[i].Text();
    switch (answer.at(0)) {
      case kLost:
        generation_.FailLostOwnWrite();
      case kGone:
        // The receipt went with the page, and the next generation may hold the update already.
        if (replies[i].resent || outcome == Client::Outcome::kUnknown) {
          Fail(ErrorCode::kDataLoss, "Redis lost or replaced the table during an update");
        }
        stale = Stale::kGone;
        break;
      case kFrozen:
        stale = stale.value_or(Stale::kFrozen);
        break;
      default:
        NoteAnswered(pages[i]);
        if (done) done(pages[i], answer);
    }
  }
  if (stale) throw *stale;
}

}  // namespace tfra_compat::redis
