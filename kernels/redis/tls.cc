#include "kernels/redis/tls.h"

#include "kernels/table/error.h"

#ifdef TFRA_COMPAT_HAS_OPENSSL

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

namespace tfra_compat::redis {
namespace {

class OpenSsl final : public Tls {
 public:
  OpenSsl(const Url& url, const std::string& host) : host_(host) {
    ERR_clear_error();
    const std::unique_ptr<SSL_CTX, void (*)(SSL_CTX*)> owner(SSL_CTX_new(TLS_client_method()),
                                                             SSL_CTX_free);
    SSL_CTX* context = owner.get();
    Require(context && SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION), "starting");
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER, nullptr);
    // OpenSSL would otherwise ask the terminal for the passphrase of a key.
    SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void*) { return 0; });
    Require(url.ca_file.empty()
                ? SSL_CTX_set_default_verify_paths(context)
                : SSL_CTX_load_verify_locations(context, url.ca_file.c_str(), nullptr),
            "reading the file of ca=");
    if (!url.cert_file.empty()) {
      Require(SSL_CTX_use_certificate_chain_file(context, url.cert_file.c_str()) &&
                  SSL_CTX_use_PrivateKey_file(context, url.key_file.c_str(), SSL_FILETYPE_PEM),
              "reading the files of cert= and key=");
    }
    ssl_.reset(SSL_new(context));
    Require(ssl_ != nullptr, "starting");
    SSL* ssl = ssl_.get();
    SSL_set_bio(ssl, BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
    Require(SSL_get_rbio(ssl) && SSL_get_wbio(ssl), "starting");
    Require(X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(ssl), host.c_str()) ||
                (SSL_set1_host(ssl, host.c_str()) && SSL_set_tlsext_host_name(ssl, host.c_str())),
            "naming the server");
    SSL_set_connect_state(ssl);
  }

  void Received(std::string_view encrypted) override {
    size_t written = 0;
    Require(BIO_write_ex(SSL_get_rbio(ssl_.get()), encrypted.data(), encrypted.size(), &written),
            "receiving");
  }

  std::string TakeBytesToSend() override {
    std::string bytes(BIO_ctrl_pending(SSL_get_wbio(ssl_.get())), '\0');
    size_t count = 0;
    if (!bytes.empty()) BIO_read_ex(SSL_get_wbio(ssl_.get()), bytes.data(), bytes.size(), &count);
    bytes.resize(count);
    return bytes;
  }

  bool Handshake() override {
    ERR_clear_error();
    const int result = SSL_do_handshake(ssl_.get());
    Require(result == 1 || SSL_get_error(ssl_.get(), result) == SSL_ERROR_WANT_READ, "connecting");
    return result == 1;
  }

  void Write(std::string_view plain) override {
    ERR_clear_error();
    size_t written = 0;
    Require(SSL_write_ex(ssl_.get(), plain.data(), plain.size(), &written), "sending");
  }

  size_t Read(char* plain, size_t capacity) override {
    ERR_clear_error();
    size_t count = 0;
    if (SSL_read_ex(ssl_.get(), plain, capacity, &count)) return count;
    // After an orderly end the socket closes too, and the connection reports that.
    const int error = SSL_get_error(ssl_.get(), 0);
    Require(error == SSL_ERROR_WANT_READ || error == SSL_ERROR_ZERO_RETURN, "receiving");
    return 0;
  }

 private:
  void Require(bool holds, const char* doing) const {
    if (holds) return;
    const long verdict = ssl_ ? SSL_get_verify_result(ssl_.get()) : X509_V_OK;
    const char* cause = verdict != X509_V_OK ? X509_verify_cert_error_string(verdict)
                                             : ERR_reason_error_string(ERR_peek_last_error());
    Fail(ErrorCode::kPermissionDenied, "TLS to ", host_, " failed while ", doing, ": ",
         cause ? cause : "unknown cause");
  }

  const std::string host_;
  std::unique_ptr<SSL, void (*)(SSL*)> ssl_{nullptr, SSL_free};
};

}  // namespace

std::unique_ptr<Tls> Tls::Start(const Url& url, const std::string& host) {
  return std::make_unique<OpenSsl>(url, host);
}

}  // namespace tfra_compat::redis

#else

std::unique_ptr<tfra_compat::redis::Tls> tfra_compat::redis::Tls::Start(const Url&,
                                                                        const std::string&) {
  Fail(ErrorCode::kUnimplemented, "rediss:// needs TLS, and this package was built without it. ",
       "Install OpenSSL's headers (libssl-dev on Debian), and then run `tfra-compat doctor`");
}

#endif
