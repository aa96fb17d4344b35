// TLS for one connection, between buffers. The connection alone touches the socket, so the same
// timeouts hold, and no write can raise SIGPIPE. hiredis has TLS of its own, but neither Debian 12
// nor conda-forge builds it.

#ifndef KERNELS_REDIS_TLS_H_
#define KERNELS_REDIS_TLS_H_

#include <memory>
#include <string>
#include <string_view>

#include "kernels/redis/url.h"

namespace tfra_compat::redis {

class Tls {
 public:
  // The server must show a certificate for one of url.NamesOf(host). Throws if the build has no
  // OpenSSL.
  static std::unique_ptr<Tls> Start(const Url& url, const std::string& host);
  virtual ~Tls() = default;

  virtual void Received(std::string_view encrypted) = 0;
  virtual std::string TakeBytesToSend() = 0;

  // Whether it is complete. If not, send and receive, and call again.
  virtual bool Handshake() = 0;
  virtual void Write(std::string_view plain) = 0;
  // Returns 0 if more must be received first.
  virtual size_t Read(char* plain, size_t capacity) = 0;
};

}  // namespace tfra_compat::redis

#endif  // KERNELS_REDIS_TLS_H_
