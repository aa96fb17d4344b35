#include "kernels/redis/url.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <map>
#include <mutex>
#include <tuple>
#include <utility>

#include "kernels/table/error.h"

namespace tfra_compat::redis {
namespace {

// It does not repeat the text: one that Python did not write could hold a password.
[[noreturn]] void Refuse() { Fail(ErrorCode::kInvalidArgument, "the Redis URL is malformed"); }

std::pair<std::string, std::string> Cut(const std::string& text, const std::string& separator) {
  const size_t at = text.find(separator);
  if (at == std::string::npos) return {text, ""};
  return {text.substr(0, at), text.substr(at + separator.size())};
}

std::vector<std::string> Split(std::string text, const std::string& separator) {
  std::vector<std::string> parts;
  while (!text.empty()) std::tie(parts.emplace_back(), text) = Cut(text, separator);
  return parts;
}

int Number(const std::string& text, int base = 10) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, base);
  if (error != std::errc() || end != text.data() + text.size() || value < 0) Refuse();
  return value;
}

std::string Unescape(const std::string& text) {
  std::string plain;
  for (size_t i = 0; i < text.size(); i += text[i] == '%' ? 3 : 1) {
    plain += text[i] == '%' ? static_cast<char>(Number(text.substr(i + 1, 2), 16)) : text[i];
  }
  return plain;
}

Mode ModeNamed(const std::string& name) {
  if (name == "own") return Mode::kOwn;
  if (name == "share") return Mode::kShare;
  if (name == "read") return Mode::kRead;
  if (name == "replace") return Mode::kReplace;
  Refuse();
}

void Set(Url& url, const std::string& key, const std::string& value) {
  const std::map<std::string, std::string*> texts = {
      {"namespace", &url.name_space}, {"master", &url.master},  {"password_env", &url.password_env},
      {"ca", &url.ca_file},           {"cert", &url.cert_file}, {"key", &url.key_file}};
  if (texts.count(key)) {
    *texts.at(key) = value;
  } else if (key == "mode") {
    url.mode = ModeNamed(value);
  } else if (key == "timeout_ms") {
    url.timeout = std::chrono::milliseconds(Number(value));
  } else if (key == "replicas") {
    url.replicas = Number(value);
  } else if (key == "after_tfra") {
    url.after_tfra = Number(value) != 0;
  } else if (key == "cache_mb") {
    url.cache_bytes = static_cast<size_t>(Number(value)) << 20;
  } else {
    Refuse();
  }
}

struct Passwords {
  std::mutex mutex;
  std::map<std::string, std::string> by_servers;
};

Passwords& GivenPasswords() {
  static auto* passwords = new Passwords;
  return *passwords;
}

}  // namespace

Address Address::Parse(const std::string& text, int default_port) {
  const size_t colon = text.rfind(':');
  const bool has_port = colon != std::string::npos && text.back() != ']';
  std::string host = has_port ? text.substr(0, colon) : text;
  if (host.size() > 1 && host.front() == '[') host = host.substr(1, host.size() - 2);
  return {host, has_port ? Number(text.substr(colon + 1)) : default_port};
}

std::string Address::Text() const {
  return (host.find(':') == std::string::npos ? host : "[" + host + "]") + ":" +
         std::to_string(port);
}

Url Url::Parse(const std::string& text) {
  const auto [place, query] = Cut(text, "?");
  const auto [scheme, rest] = Cut(place, "://");
  const auto [protocol, kind] = Cut(scheme, "+");
  auto [hosts, database] = Cut(rest, "/");
  if (protocol != "redis" && protocol != "rediss") Refuse();
  if (kind != "" && kind != "cluster" && kind != "sentinel") Refuse();

  Url url;
  url.text = text;
  url.servers = scheme + "://" + hosts;
  url.tls = protocol == "rediss";
  if (kind != "") url.topology = kind == "cluster" ? Topology::kCluster : Topology::kSentinel;
  if (hosts.find('@') != std::string::npos) std::tie(url.user, hosts) = Cut(hosts, "@");
  if (url.user.find(':') != std::string::npos) Refuse();
  url.user = Unescape(url.user);
  for (const std::string& host : Split(hosts, ",")) {
    url.addresses.push_back(Address::Parse(host, kind == "sentinel" ? 26379 : 6379));
  }
  if (url.addresses.empty()) Refuse();
  if (!database.empty()) url.database = Number(database);
  for (const std::string& setting : Split(query, "&")) {
    const auto [key, value] = Cut(setting, "=");
    Set(url, key, Unescape(value));
  }
  return url;
}

std::optional<std::string> Url::Password() const {
  if (!password_env.empty()) {
    if (const char* value = std::getenv(password_env.c_str())) return value;
    Fail(ErrorCode::kPermissionDenied,
         "the environment variable that password_env names is not set");
  }
  Passwords& given = GivenPasswords();
  const std::lock_guard lock(given.mutex);
  if (given.by_servers.count(servers)) return given.by_servers.at(servers);
  const char* value = std::getenv("TFRA_COMPAT_REDIS_PASSWORD");
  return value && *value ? std::optional<std::string>(value) : std::nullopt;
}

void Url::SetPassword(std::string password) const {
  Passwords& given = GivenPasswords();
  const std::lock_guard lock(given.mutex);
  given.by_servers[servers] = std::move(password);
}

std::vector<std::string> Url::NamesOf(const std::string& host) const {
  std::vector<std::string> names = {host};
  for (const Address& address : addresses) {
    if (address.host == host) return {host};
    if (!std::count(names.begin(), names.end(), address.host)) names.push_back(address.host);
  }
  return names;
}

std::string Escape(const std::string& text) {
  constexpr char kDigits[] = "0123456789ABCDEF";
  std::string escaped;
  for (const unsigned char c : text) {
    const bool is_letter = (c | 0x20) >= 'a' && (c | 0x20) <= 'z';
    if (is_letter || (c >= '-' && c <= '9') || c == '_') {
      escaped += c;
    } else {
      escaped += {'%', kDigits[c >> 4], kDigits[c & 15]};
    }
  }
  return escaped;
}

}  // namespace tfra_compat::redis
