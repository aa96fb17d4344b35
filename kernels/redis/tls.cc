#include "kernels/redis/tls.h"

#include "kernels/table/error.h"

#ifdef TFRA_COMPAT_HAS_OPENSSL

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include <algorithm>
#include <vector>

namespace tfra_compat::redis {
namespace {

bool IsAddress(const std::string& name) {
  ASN1_OCTET_STRING* address = a2i_IPADDRESS(name.c_str());
  const bool is_address = address != nullptr;
  ASN1_OCTET_STRING_free(address);
  return is_address;
}

// OpenSSL calls this for each certificate of the chain. By itself it can require an address and a
// host name, but not one or the other.
int CheckName(int is_valid, X509_STORE_CTX* store) {
  if (!is_valid || X509_STORE_CTX_get_error_depth(store) > 0) return is_valid;
  const auto* ssl =
      static_cast<SSL*>(X509_STORE_CTX_get_ex_data(store, SSL_get_ex_data_X509_STORE_CTX_idx()));
  X509* certificate = X509_STORE_CTX_get_current_cert(store);
  for (const std::string& name : *static_cast<std::vector<std::string>*>(SSL_get_app_data(ssl))) {
    const int found = IsAddress(name)
                          ? X509_check_ip_asc(certificate, name.c_str(), 0)
                          : X509_check_host(certificate, name.data(), name.size(), 0, nullptr);
    if (found == 1) return 1;
  }
  X509_STORE_CTX_set_error(store, X509_V_ERR_HOSTNAME_MISMATCH);
  return 0;
}

class OpenSsl final : public Tls {
 public:
  OpenSsl(const Url& url, const std::string& host) : names_(url.NamesOf(host)) {
    ERR_clear_error();
    const std::unique_ptr<SSL_CTX, void (*)(SSL_CTX*)> owner(SSL_CTX_new(TLS_client_method()),
                                                             SSL_CTX_free);
    SSL_CTX* context = owner.get();
    Require(context && SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION), "starting");
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER, CheckName);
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
    const auto name = std::find_if_not(names_.begin(), names_.end(), IsAddress);
    Require(SSL_set_app_data(ssl, &names_) &&
                (name == names_.end() || SSL_set_tlsext_host_name(ssl, name->c_str())),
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
    std::string wanted;
    for (const std::string& name : names_) {
      if (verdict != X509_V_ERR_HOSTNAME_MISMATCH) break;
      wanted += (wanted.empty() ? ". Its certificate must name " : " or ") + name;
    }
    Fail(ErrorCode::kPermissionDenied, "TLS to ", names_[0], " failed while ", doing, ": ",
         cause ? cause : "unknown cause", wanted);
  }

  std::vector<std::string> names_;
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
