#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>

namespace quern {

struct HttpRequest {
  std::string url;
  std::string token;  // sent to the URL's own host and port only
};

struct HttpHead {
  long status = 0;
  std::map<std::string, std::string> headers;  // by lower-case name
  std::string redirect;                        // a whole URL, or empty
};

// Follows no redirect. Throws if there is no reply.
HttpHead http_head(const HttpRequest& request);

// `total` is 0 if unknown.
using HttpProgress = std::function<void(uint64_t done, uint64_t total)>;

// Follows redirects, and returns once the whole body is on disk. Throws otherwise.
void http_download(const HttpRequest& request, const std::filesystem::path& destination, const HttpProgress& progress);

// Empty if it is unset.
std::string environment_variable(const char* name);

}  // namespace quern
