#include "models/huggingface/http.h"

#include <curl/curl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <system_error>

#include "quern/error.h"

namespace quern {
namespace {

constexpr long kOk = 200;

class Transfer {
 public:
  explicit Transfer(const HttpRequest& request) : request_(request) {
    if (!file_) throw_write_error();
    if (!curl_) throw Error("libcurl failed to start");
    set(CURLOPT_URL, request.url.c_str());
    set(CURLOPT_USERAGENT, "quern");
    set(CURLOPT_ERRORBUFFER, message_.data());
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_CONNECTTIMEOUT, 30L);
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set(CURLOPT_LOW_SPEED_TIME, 300L);
    set(CURLOPT_FOLLOWLOCATION, 1L);
    set(CURLOPT_MAXREDIRS, 10L);
    set(CURLOPT_PROTOCOLS_STR, request.url.starts_with("http://") ? "http,https" : "https");
    set(CURLOPT_WRITEFUNCTION, &Transfer::on_body);
    set(CURLOPT_WRITEDATA, this);
    if (!request.token.empty()) {
      // libcurl drops credentials when a redirect changes the host, port or protocol.
      set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
      set(CURLOPT_XOAUTH2_BEARER, request.token.c_str());
    }
    // Later ones win.
    set_from_environment(CURLOPT_CAINFO, {"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"});
    set_from_environment(CURLOPT_CAPATH, {"SSL_CERT_DIR"});
  }

  HttpReply run() {
    const CURLcode result = curl_easy_perform(curl_.get());
    if (failure_) std::rethrow_exception(failure_);
    if (result != CURLE_OK) {
      throw Error(fmt::format("can't download {}: {}", request_.url,
                              message_[0] != 0 ? message_.data() : curl_easy_strerror(result)));
    }
    if (std::fflush(file_.get()) != 0 || fsync(fileno(file_.get())) != 0) throw_write_error();
    if (status() == kOk && received_ != total()) request_.progress(received_, received_);
    return {status(), headers()};
  }

 private:
  template <class Value>
  void set(CURLoption option, Value value) {
    const CURLcode result = curl_easy_setopt(curl_.get(), option, value);
    if (result != CURLE_OK) throw Error(fmt::format("libcurl refused an option: {}", curl_easy_strerror(result)));
  }

  void set_from_environment(CURLoption option, std::initializer_list<const char*> names) {
    for (const char* name : names) {
      if (const std::string value = environment_variable(name); !value.empty()) set(option, value.c_str());
    }
  }

  [[noreturn]] void throw_write_error() const {
    throw Error(
        fmt::format("can't write {}: {}", request_.destination.string(), std::generic_category().message(errno)));
  }

  [[nodiscard]] long status() const {
    long code = 0;
    curl_easy_getinfo(curl_.get(), CURLINFO_RESPONSE_CODE, &code);
    return code;
  }

  [[nodiscard]] uint64_t total() const {
    curl_off_t length = 0;
    curl_easy_getinfo(curl_.get(), CURLINFO_CONTENT_LENGTH_DOWNLOAD_T, &length);
    return std::max<curl_off_t>(length, 0);
  }

  [[nodiscard]] std::map<std::string, std::string> headers() const {
    long redirects = 0;
    curl_easy_getinfo(curl_.get(), CURLINFO_REDIRECT_COUNT, &redirects);
    std::map<std::string, std::string> found;
    for (int reply = 0; reply <= redirects; ++reply) {
      curl_header* header = nullptr;
      while ((header = curl_easy_nextheader(curl_.get(), CURLH_HEADER, reply, header)) != nullptr) {
        std::string name = header->name;
        std::ranges::transform(name, name.begin(), [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
        found[name] = header->value;
      }
    }
    return found;
  }

  // No exception may pass through libcurl, so one from here or from the caller's progress waits in failure_.
  static size_t on_body(const char* data, size_t /*one*/, size_t bytes, void* context) {
    auto& self = *static_cast<Transfer*>(context);
    if (self.status() != kOk) return bytes;
    try {
      if (std::fwrite(data, 1, bytes, self.file_.get()) != bytes) self.throw_write_error();
      self.received_ += bytes;
      self.request_.progress(self.received_, self.total());
      return bytes;
    } catch (...) {
      self.failure_ = std::current_exception();
      return 0;
    }
  }

  const HttpRequest& request_;
  std::array<char, CURL_ERROR_SIZE> message_{};
  std::unique_ptr<CURL, void (*)(CURL*)> curl_{curl_easy_init(), curl_easy_cleanup};
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_{std::fopen(request_.destination.c_str(), "wbe"), std::fclose};
  uint64_t received_ = 0;
  std::exception_ptr failure_;
};

}  // namespace

HttpReply http_get(const HttpRequest& request) { return Transfer(request).run(); }

std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace quern
