// A Redis URL, as tfra_compat/storage_location.py checks and writes it: with no password.

#ifndef KERNELS_REDIS_URL_H_
#define KERNELS_REDIS_URL_H_

#include <chrono>
#include <optional>
#include <string>
#include <vector>

namespace tfra_compat::redis {

struct Address {
  std::string host;
  int port = 0;

  // Takes `host`, `host:port` or `[host]:port`.
  static Address Parse(const std::string& text, int default_port);
  std::string Text() const;
  bool operator==(const Address& other) const { return port == other.port && host == other.host; }
  bool operator<(const Address& other) const {
    return port != other.port ? port < other.port : host < other.host;
  }
};

enum class Topology { kStandalone, kCluster, kSentinel };

// What a Session may do to a table that it did not make. See docs/redis.md.
enum class Mode { kOwn, kShare, kRead, kReplace };

struct Url {
  static Url Parse(const std::string& text);

  // The one given for these servers and this user in this process, or else the environment's.
  std::optional<std::string> Password() const;
  void SetPassword(std::string password) const;
  // What the certificate of a server may name, `host` first. A managed cluster announces addresses,
  // and has a certificate for the name in its URL.
  std::vector<std::string> NamesOf(const std::string& host) const;

  std::string text;
  std::string servers;  // The text up to the database.
  Topology topology = Topology::kStandalone;
  std::vector<Address> addresses;
  std::string user;
  std::string password_env;
  int database = 0;
  std::string master;  // Its name among sentinels.
  bool tls = false;
  std::string ca_file, cert_file, key_file;
  std::chrono::milliseconds timeout{10000};
  int replicas = 0;  // How many must have a write before it counts as done.
  size_t cache_bytes = size_t{256} << 20;
  std::string name_space;
  Mode mode = Mode::kOwn;
  bool after_tfra = false;
};

// Percent-encodes all that could mean something in a Redis key or pattern.
std::string Escape(const std::string& text);

}  // namespace tfra_compat::redis

#endif  // KERNELS_REDIS_URL_H_
