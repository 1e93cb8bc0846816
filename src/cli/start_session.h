#pragma once

#include "cli/commands.h"
#include "cli/console.h"

namespace quern::cli {

// Starts a session on the device, threads and cache that the arguments name.
inline Session start_session(const Model& model, const ModelArguments& arguments, SessionOptions options) {
  options.device = arguments.device;
  options.threads = arguments.threads;
  options.cache_type = arguments.cache_type;
  Session session(model, options);
  tell_passed_over(session.gpu_passed_over());
  return session;
}

}  // namespace quern::cli
