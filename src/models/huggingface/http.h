#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "quern/error.h"

namespace quern {

// A server can't be reached, refuses, or breaks off.
class HttpError : public Error {
 public:
  HttpError(const std::string& message, long reply_status) : Error(message), status(reply_status) {}

  long status;  // 0 without a reply
};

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

// Takes a part of the body, and its offset in the whole.
using HttpReceiver = std::function<void(uint64_t offset, std::string_view part)>;

// Follows redirects. It asks for the body from `offset` on, but a server may send all of it.
void http_get(const HttpRequest& request, uint64_t offset, const HttpReceiver& receive);

// A path as part of a URL.
std::string url_escaped(std::string_view path);

// Empty if it is unset.
std::string environment_variable(const char* name);

}  // namespace quern
