#include "kernels/redis/tfra_rows.h"

#include <algorithm>

namespace tfra_compat::redis {

void RefuseIfTfraHasRows(Client& client, const std::string& table) {
  std::string flat = table, pattern;
  std::replace(flat.begin(), flat.end(), '/', '_');
  for (const char c : client.url().name_space + ":" + flat + "{") pattern += {'\\', c};
  for (const int slot : client.OneSlotOfEachServer()) {
    std::string cursor = "0";
    do {
      Command scan("SCAN");
      scan.Add(cursor).Add("MATCH").Add(pattern + "*").Add("COUNT").Add(10000).SendToSlot(slot);
      const Reply reply = client.Read(scan);
      if (reply.Number(2) > 0) {
        Fail(ErrorCode::kFailedPrecondition, "TFRA has rows for it in Redis, under ", reply.Text(3),
             ", and this package cannot read them there. Have TFRA save a checkpoint with ",
             "table_store_mode 0, and resume from that with the same mode. To start with no rows, ",
             "choose another model_tag_runtime");
      }
      cursor = reply.Text(1);
    } while (cursor != "0");
  }
}

}  // namespace tfra_compat::redis
