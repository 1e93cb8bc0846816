#pragma once

#include "cli/commands.h"
#include "cli/console.h"

namespace quern::cli {

// Starts a session on the device and threads that the arguments name.
inline Session start_session(const Model& model, const ModelArguments& arguments, SessionOptions options) {
  options.device = arguments.device;
  options.threads = arguments.threads;
  Session session(model, options);
  tell_passed_over(session.gpu_passed_over());
  return session;
}

}  // namespace quern::cli
