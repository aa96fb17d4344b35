// The keys of a generation, and what can be done with its name alone.

#ifndef KERNELS_REDIS_GENERATION_NAME_H_
#define KERNELS_REDIS_GENERATION_NAME_H_

#include <functional>
#include <string>
#include <vector>

#include "kernels/redis/client.h"

namespace tfra_compat::redis {

// Its head's key, and what follows it.
struct GenerationName {
  using MakeCommand = std::function<Command(std::string page_key)>;

  // With at least as many buckets as suit the servers.
  static GenerationName New(const Client& client, const std::string& head, int64_t buckets);

  std::string Key() const { return head + ":" + id; }
  int buckets() const;
  // Base rows, then the own rows of declared ids, then other own rows, `buckets` pages each. The
  // pages below these take the numbers that follow.
  int roots() const { return 3 * buckets(); }
  std::string PageKey(int page) const { return Key() + ":" + std::to_string(page); }
  std::vector<Command> ForPages(int first, int end, const MakeCommand& make) const;

  void Delete(Client& client) const;
  // For cleaning up, as Client::Try. Nobody else may be adding pages.
  bool TryToDelete(Client& client) const noexcept;
  bool TryOnEveryPage(Client& client, const MakeCommand& make) const noexcept;

  // Before the first page of a live generation becomes full: it may date from format 1.
  void RaiseFormat(Client& client) const;

  // The field of the head which says that Redis has lost writes to this generation.
  static constexpr char kLoss[] = "lost:";
  std::string LossField() const { return kLoss + id; }
  void NoteLoss(Client& client) const noexcept;
  [[noreturn]] void FailLostWrites() const;

  std::string head, id;
};

// Sixteen hexadecimal digits.
std::string RandomId();

}  // namespace tfra_compat::redis

#endif  // KERNELS_REDIS_GENERATION_NAME_H_
