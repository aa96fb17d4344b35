// Gives each string key of a shard an index of its own, so that no two ever share a row.
//
// A string's hash gives it a home: an index that is at least `stride`, the shard's number of base
// rows. It gets the first free one of home, home + stride, and so on. A string that was never
// inserted gets `home mod stride`, which no string is ever given. All of these have one base row,
// so a string's initial value does not depend on what else the dictionary holds.
//
// Every method is thread-safe.

#ifndef KERNELS_TABLE_DICTIONARY_H_
#define KERNELS_TABLE_DICTIONARY_H_

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/table/open_storage.h"

namespace tfra_compat {

class Dictionary {
 public:
  virtual ~Dictionary() = default;

  // In these three, `indices` holds the home of each of the `texts`. The first two replace it.
  virtual void Find(const std::string_view* texts, std::vector<int64_t>& indices) const = 0;
  virtual void Insert(const std::string_view* texts, std::vector<int64_t>& indices) = 0;
  virtual void Erase(const std::string_view* texts, const std::vector<int64_t>& indices) = 0;

  virtual std::vector<std::optional<std::string>> TextsOf(Keys indices) const = 0;
  virtual void Clear() = 0;

  // For a storage that has Replacement. The old rows and the new share the dictionary, so strings
  // are only added to it.
  class Additions {
   public:
    virtual ~Additions() = default;
    // As above, but also where the storage has lost strings.
    virtual void Insert(const std::string_view* texts, std::vector<int64_t>& indices) = 0;
    // Before the new rows are published: throws unless their strings are all still there.
    virtual void Check() const = 0;
    // Afterwards, when no loss from before matters any more.
    virtual void Finish() = 0;
  };
  virtual std::unique_ptr<Additions> BeginAdditions() { return nullptr; }
};

}  // namespace tfra_compat

// What the library of a storage defines, if it can hold string keys. As TfraCompatOpenStorage.
extern "C" tfra_compat::Dictionary* TfraCompatOpenDictionary(
    const tfra_compat::StorageRequest& request);

#endif  // KERNELS_TABLE_DICTIONARY_H_
