#include "models/huggingface/http.h"

#include <curl/curl.h>
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>
#include <memory>

namespace quern {
namespace {

class Transfer {
 public:
  explicit Transfer(const HttpRequest& request) : request_(request) {
    if (!curl_) throw Error("libcurl failed to start");
    set(CURLOPT_URL, request.url.c_str());
    set(CURLOPT_USERAGENT, "quern");
    set(CURLOPT_ERRORBUFFER, message_.data());
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_CONNECTTIMEOUT, 30L);
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set(CURLOPT_LOW_SPEED_TIME, 300L);
    set(CURLOPT_PROTOCOLS_STR, request.url.starts_with("http://") ? "http,https" : "https");
    if (!request.token.empty()) {
      // libcurl drops credentials when a redirect changes the host, port or protocol.
      set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
      set(CURLOPT_XOAUTH2_BEARER, request.token.c_str());
    }
    // Later ones win.
    set_from_environment(CURLOPT_CAINFO, {"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"});
    set_from_environment(CURLOPT_CAPATH, {"SSL_CERT_DIR"});
  }

  HttpHead head() {
    set(CURLOPT_NOBODY, 1L);
    perform();
    const char* redirect = info<const char*>(CURLINFO_REDIRECT_URL);
    HttpHead reply{.status = info<long>(CURLINFO_RESPONSE_CODE), .redirect = redirect != nullptr ? redirect : ""};
    curl_header* header = nullptr;
    while ((header = curl_easy_nextheader(curl_.get(), CURLH_HEADER, -1, header)) != nullptr) {
      std::string name = header->name;
      std::ranges::transform(name, name.begin(), [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
      reply.headers[name] = header->value;
    }
    return reply;
  }

  void get(uint64_t offset, const HttpReceiver& receive) {
    constexpr long kPartialContent = 206;
    uint64_t received = 0;
    receive_ = [&](std::string_view part) {
      receive(received + (info<long>(CURLINFO_RESPONSE_CODE) == kPartialContent ? offset : 0), part);
      received += part.size();
    };
    if (offset > 0) set(CURLOPT_RANGE, fmt::format("{}-", offset).c_str());
    set(CURLOPT_FOLLOWLOCATION, 1L);
    set(CURLOPT_MAXREDIRS, 10L);
    set(CURLOPT_FAILONERROR, 1L);
    set(CURLOPT_BUFFERSIZE, 512L << 10);
    set(CURLOPT_WRITEFUNCTION, &Transfer::on_body);
    set(CURLOPT_WRITEDATA, this);
    perform();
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

  template <class Value>
  [[nodiscard]] Value info(CURLINFO which) const {
    Value value{};
    curl_easy_getinfo(curl_.get(), which, &value);
    return value;
  }

  void perform() {
    const CURLcode result = curl_easy_perform(curl_.get());
    if (failure_) std::rethrow_exception(failure_);
    if (result != CURLE_OK) {
      const char* cause = message_[0] != 0 ? message_.data() : curl_easy_strerror(result);
      throw HttpError(fmt::format("can't download {}: {}", request_.url, cause), info<long>(CURLINFO_RESPONSE_CODE));
    }
  }

  // No exception may pass through libcurl, so one waits in failure_.
  static size_t on_body(const char* data, size_t /*one*/, size_t bytes, void* context) {
    auto& self = *static_cast<Transfer*>(context);
    try {
      self.receive_({data, bytes});
      return bytes;
    } catch (...) {
      self.failure_ = std::current_exception();
      return 0;
    }
  }

  const HttpRequest& request_;
  std::array<char, CURL_ERROR_SIZE> message_{};
  std::unique_ptr<CURL, void (*)(CURL*)> curl_{curl_easy_init(), curl_easy_cleanup};
  std::function<void(std::string_view)> receive_;
  std::exception_ptr failure_;
};

}  // namespace

HttpHead http_head(const HttpRequest& request) { return Transfer(request).head(); }

void http_get(const HttpRequest& request, uint64_t offset, const HttpReceiver& receive) {
  Transfer(request).get(offset, receive);
}

std::string url_escaped(std::string_view path) {
  std::string escaped;
  for (const unsigned char c : path) {
    const bool is_safe = std::isalnum(c) != 0 || std::string_view("/-_.~").find(c) != std::string_view::npos;
    escaped += is_safe ? std::string(1, c) : fmt::format("%{:02X}", c);
  }
  return escaped;
}

std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace quern
