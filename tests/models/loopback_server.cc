#include "models/loopback_server.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <utility>

#include "quern/error.h"

namespace quern {

LoopbackServer::LoopbackServer(Handler handler)
    : handler_(std::move(handler)), listener_(socket(AF_INET, SOCK_STREAM, 0)) {
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  if (bind(listener_, generic, size) != 0 || listen(listener_, 8) != 0 || getsockname(listener_, generic, &size) != 0) {
    throw Error("can't listen on a loopback port");
  }
  url_ = "http://127.0.0.1:" + std::to_string(ntohs(address.sin_port));
  thread_ = std::thread([this] {
    for (int connection = 0; (connection = accept(listener_, nullptr, nullptr)) >= 0; close(connection))
      answer(connection);
  });
}

LoopbackServer::~LoopbackServer() {
  shutdown(listener_, SHUT_RDWR);
  thread_.join();
  close(listener_);
}

std::vector<std::string> LoopbackServer::take_requests() {
  const std::lock_guard lock(mutex_);
  return std::exchange(requests_, {});
}

void LoopbackServer::answer(int connection) {
  std::string head;
  for (char next = 0; !head.ends_with("\r\n\r\n"); head += next) {
    if (recv(connection, &next, 1, 0) != 1) return;
  }
  const std::lock_guard lock(mutex_);
  requests_.push_back(head);
  const size_t start = head.find(' ') + 1;
  std::string reply = handler_(head.substr(start, head.find(' ', start) - start), head);
  if (head.starts_with("HEAD")) reply.resize(reply.find("\r\n\r\n") + 4);
  send(connection, reply.data(), reply.size(), MSG_NOSIGNAL);
}

}  // namespace quern
