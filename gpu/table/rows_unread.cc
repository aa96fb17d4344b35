// Adds rows without waiting for the device to say how many.
//
// The host assumes that every key it has *offered* was new, and goes on for as long as there is
// room for that many. The device counts the rows that it really added, which are *unread*. After
// each batch it puts the offered keys less the unread rows in a mailbox in host memory, modulo
// 2^32. The host looks there without waiting. An old value only makes its estimate higher.

#include "gpu/table/rows.h"

namespace tfra_compat::gpu {

size_t Rows::MostUnreadRows() const {
  return mailbox_ ? static_cast<uint32_t>(offered_ - AtomicLoad(mailbox())) : 0;
}

bool Rows::HasRoomFor(size_t keys) const {
  // Only the host knows the free rows, and which to evict.
  if (ReusableOf(keys) > 0 || is_ranked()) return false;
  const size_t added = MostUnreadRows() + keys;
  const size_t capacity =
      std::min({keys_.capacity(), states_.capacity(), free_.capacity(), size_t{kNoRow} - 1});
  return end_ + added <= capacity && IndexHolds(used_entries_ + added);
}

void Rows::AddMissing(DeviceKeys keys) {
  if (keys.size == 0) return;
  Row* const added = work_.sorted.data();
  device_.Launch(keys.size, gpu::Probe{{}, view(), keys.data, false, work_.rows.data()});
  StartListingDistinct(keys, false, 0);
  offered_ += keys.size;
  device_.Launch(
      keys.size,
      AddRows{{}, view(), keys.data, work_.positions.data(), RowState::kOwn, nullptr, 0, added});
  device_.Launch(1, CountUnreadRows{{}, view(), offered_, mailbox()});
  device_.Launch(keys.size, IndexRows{{}, view(), {added, 0}});
  device_.Launch(keys.size, gpu::Probe{{}, view(), keys.data, false, work_.rows.data(), true});
}

void Rows::Settle() {
  if (MostUnreadRows() > 0) ReadCounters();
}

// The counters have just been read, so no kernel is running.
void Rows::TakeInUnreadRows() {
  if (counts_.unread_rows == 0) return;
  end_ += counts_.unread_rows;
  used_entries_ += counts_.unread_rows;
  added_unread_ += counts_.unread_rows;
  device_.Fill(&counters_.data()->unread_rows, 0, sizeof(uint32_t));
  AtomicStore(mailbox(), offered_);
}

}  // namespace tfra_compat::gpu
