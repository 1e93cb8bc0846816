#pragma once

#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace quern {

// An HTTP server on a free loopback port, with one request to a connection.
class LoopbackServer {
 public:
  // From a request's path and head to the whole reply. A HEAD request gets it without the body.
  using Handler = std::function<std::string(const std::string& path, const std::string& head)>;

  explicit LoopbackServer(Handler handler);
  LoopbackServer(const LoopbackServer&) = delete;
  LoopbackServer& operator=(const LoopbackServer&) = delete;
  ~LoopbackServer();

  [[nodiscard]] const std::string& url() const { return url_; }
  // The heads of the requests since the last call.
  std::vector<std::string> take_requests();

 private:
  void answer(int connection);

  Handler handler_;
  int listener_;
  std::string url_;
  std::mutex mutex_;
  std::vector<std::string> requests_;
  std::thread thread_;
};

}  // namespace quern
