#pragma once

#include <histedit.h>

#include <memory>
#include <optional>
#include <string>

namespace quern::cli {

// Reads messages from the terminal, with Emacs keys and the earlier ones on the arrows. Nothing is saved to disk.
class LineEditor {
 public:
  LineEditor();

  // Nothing after Ctrl-D, and an empty text after Ctrl-C. A paste may have several lines.
  std::optional<std::string> read();

 private:
  std::unique_ptr<History, void (*)(History*)> history_{history_init(), history_end};
  std::unique_ptr<EditLine, void (*)(EditLine*)> editor_{nullptr, el_end};
};

}  // namespace quern::cli
