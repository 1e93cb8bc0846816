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
  std::filesystem::path destination;
  std::function<void(uint64_t done, uint64_t total)> progress;  // of a successful reply's body; total is 0 if unknown
};

struct HttpReply {
  long status = 0;
  std::map<std::string, std::string> headers;  // by lower-case name; along redirects, the last value of each
};

// Follows redirects. If the status is 200, the whole body is on disk at the destination. Throws if the transfer fails.
HttpReply http_get(const HttpRequest& request);

// Empty if it is unset.
std::string environment_variable(const char* name);

}  // namespace quern
