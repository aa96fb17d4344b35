#include "kernels/redis/connection.h"

#include <fcntl.h>
#include <hiredis/hiredis.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace tfra_compat::redis {
namespace {

#ifdef MSG_NOSIGNAL
constexpr int kSendFlags = MSG_NOSIGNAL;
#else
constexpr int kSendFlags = 0;  // macOS has SO_NOSIGPIPE instead.
#endif

// hiredis calls this, so it must not throw. Null tells hiredis that memory ran out.
void* AddValue(const redisReadTask* task, Reply::Type type, int64_t number,
               const char* text = nullptr) noexcept {
  auto* reply = static_cast<Reply*>(task->privdata);
  try {
    if (reply->values.size() > 8 && text &&
        reply->bytes.size() + number > reply->bytes.capacity()) {
      // The rows of an array are of one size, so one allocation serves for the rest of them.
      const int64_t rest = reply->values[0].number + 1 - static_cast<int64_t>(reply->values.size());
      reply->bytes.reserve(reply->bytes.size() + std::clamp<int64_t>(rest * number, 0, 1 << 22));
    }
    reply->values.push_back({type, reply->bytes.size(), number});
    if (text) reply->bytes.append(text, number);
    return reply;
  } catch (const std::exception&) {
    return nullptr;
  }
}

// The members, and the type of an array's length, differ between versions of hiredis.
redisReplyObjectFunctions ReplyFunctions() {
  using Type = Reply::Type;
  using Task = const redisReadTask*;
  redisReplyObjectFunctions functions{};
  functions.createString = [](Task task, char* text, size_t size) {
    return AddValue(task, task->type == REDIS_REPLY_ERROR ? Type::kError : Type::kText, size, text);
  };
  functions.createArray = [](Task task, auto size) { return AddValue(task, Type::kArray, size); };
  functions.createInteger = [](Task task, long long n) {
    return AddValue(task, Type::kInteger, n);
  };
  functions.createNil = [](Task task) { return AddValue(task, Type::kNil, 0); };
  functions.freeObject = [](void*) {};
  return functions;
}

redisReader* NewReader() {
  static redisReplyObjectFunctions functions = ReplyFunctions();
  return redisReaderCreateWithFunctions(&functions);
}

redisContext* Connect(const Address& address, Milliseconds patience) {
  timeval timeout{};
  timeout.tv_sec = patience.count() / 1000;
  timeout.tv_usec = patience.count() % 1000 * 1000;
  return redisConnectWithTimeout(address.host.c_str(), address.port, timeout);
}

}  // namespace

void ThrowIfError(const Reply& reply, const Address& from) {
  if (!reply.IsError()) return;
  const std::string text(reply.Text()), said = from.Text() + " says: " + text;
  // Before Redis 7, an error inside a script has its code in the middle.
  const auto is_any = [&](std::initializer_list<std::string> codes) {
    return std::any_of(codes.begin(), codes.end(), [&](const std::string& code) {
      return text.rfind(code, 0) == 0 || text.find(" -" + code) != std::string::npos;
    });
  };
  if (is_any({"BUSY ", "CLUSTERDOWN", "LOADING", "MASTERDOWN", "NOREPLICAS", "NOSCRIPT", "READONLY",
              "TRYAGAIN", "UNBLOCKED", "ERR max number of clients"})) {
    throw Interruption{said};
  }
  if (is_any({"OOM"})) Fail(ErrorCode::kResourceExhausted, "Redis is out of memory. ", said);
  if (is_any({"MOVED", "ASK"})) {
    Fail(ErrorCode::kInvalidArgument, from.Text(), " is in a Redis Cluster. Use redis+cluster://");
  }
  if (is_any({"NOAUTH"})) {
    Fail(ErrorCode::kPermissionDenied, "Redis at ", from.Text(),
         " needs a password. Put it in the ",
         "URL or in TFRA_COMPAT_REDIS_PASSWORD, in the process that holds the table");
  }
  Fail(is_any({"NOPERM"}) ? ErrorCode::kPermissionDenied : ErrorCode::kInternal, "Redis at ", said);
}

Connection::Connection(const Url& url, Address address, Patience patience)
    : address_(std::move(address)),
      patience_(std::move(patience)),
      context_(nullptr, redisFree),
      reader_(NewReader(), redisReaderFree),
      tls_(url.tls ? Tls::Start(url, address_.host) : nullptr),
      buffer_(1 << 16) {
  context_.reset(Connect(address_, patience_.at_first));
  if (!context_ || !reader_) throw std::bad_alloc();
  if (context_->err) Interrupt(context_->errstr);
  reader_->privdata = &reply_;
  reader_->maxbuf = 4 * buffer_.size();
  fcntl(context_->fd, F_SETFD, FD_CLOEXEC);
#ifndef MSG_NOSIGNAL
  const int on = 1;
  setsockopt(context_->fd, SOL_SOCKET, SO_NOSIGPIPE, &on, sizeof(on));
#endif
  last_active_ = Clock::now();
  while (tls_ && !tls_->Handshake()) {
    WriteSocket(tls_->TakeBytesToSend());
    tls_->Received(ReadSocket());
  }
}

void Connection::Send(const std::vector<const Command*>& commands) {
  last_active_ = Clock::now();
  // First, while no other reply is due.
  for (const Command* command : commands) {
    if (command->script()) DigestOf(*command->script());
  }
  std::string out;
  for (const Command* command : commands) {
    command->AppendTo(out, command->script() ? DigestOf(*command->script()) : "");
    if (out.size() >= buffer_.size()) Write(out), out.clear();
  }
  if (!out.empty()) Write(out);
}

Reply Connection::Receive() {
  for (void* complete = nullptr;;) {
    if (redisReaderGetReply(reader_.get(), &complete) != REDIS_OK) Interrupt(reader_->errstr);
    if (complete) return std::exchange(reply_, {});
    const std::string_view more = Read();
    if (redisReaderFeed(reader_.get(), more.data(), more.size()) != REDIS_OK) {
      Interrupt(reader_->errstr);
    }
  }
}

Reply Connection::Ask(const Command& command) {
  Send({&command});
  return Receive();
}

const std::string& Connection::DigestOf(const Script& script) {
  if (!digests_.count(&script)) {
    const Reply reply = Ask(Command("SCRIPT").Add("LOAD").Add(script.Source()));
    ThrowIfError(reply, address_);
    digests_[&script] = reply.Text();
  }
  return digests_.at(&script);
}

void Connection::Interrupt(const std::string& cause, bool was_silent) const {
  // Otherwise the system goes on sending what the closed socket holds, for minutes.
  const linger discard{1, 0};
  if (was_silent) setsockopt(context_->fd, SOL_SOCKET, SO_LINGER, &discard, sizeof(discard));
  throw Interruption{address_.Text() + ": " + cause, was_silent};
}

// After a call on the socket that failed.
void Connection::WaitFor(short event) const {
  if (errno != EAGAIN && errno != EWOULDBLOCK && errno != EINTR) {
    Interrupt(std::generic_category().message(errno));
  }
  std::optional<Clock::time_point> until = last_active_ + patience_.at_first;
  // It looks once more after `extend`, which takes time.
  while (!IsReadyBy(until.value_or(Clock::now()), event)) {
    if (!until) Interrupt("it did not answer", /*was_silent=*/true);
    until = patience_.extend ? patience_.extend() : std::nullopt;
  }
}

bool Connection::IsReadyBy(Clock::time_point time, short event) const {
  pollfd socket{context_->fd, event, 0};
  do {
    const int64_t left = std::chrono::ceil<Milliseconds>(time - Clock::now()).count();
    if (poll(&socket, 1, std::max<int64_t>(left, 0)) > 0) return true;
  } while (Clock::now() < time);
  return false;
}

void Connection::Write(std::string_view plain) {
  if (!tls_) return WriteSocket(plain);
  tls_->Write(plain);
  WriteSocket(tls_->TakeBytesToSend());
}

void Connection::WriteSocket(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t sent = send(context_->fd, bytes.data(), bytes.size(), kSendFlags | MSG_DONTWAIT);
    sent < 0 ? WaitFor(POLLOUT) : bytes.remove_prefix(sent);
    last_active_ = Clock::now();
  }
}

std::string_view Connection::Read() {
  if (!tls_) return ReadSocket();
  size_t count;
  while ((count = tls_->Read(buffer_.data(), buffer_.size())) == 0) tls_->Received(ReadSocket());
  return {buffer_.data(), count};
}

std::string_view Connection::ReadSocket() {
  ssize_t count;
  while ((count = recv(context_->fd, buffer_.data(), buffer_.size(), MSG_DONTWAIT)) < 0) {
    WaitFor(POLLIN);
  }
  if (count == 0) Interrupt("it closed the connection");
  last_active_ = Clock::now();
  return {buffer_.data(), static_cast<size_t>(count)};
}

}  // namespace tfra_compat::redis
