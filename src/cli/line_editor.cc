#include "cli/line_editor.h"

#include <clocale>
#include <cstdio>

#include "cli/interrupt.h"

namespace quern::cli {
namespace {

// A terminal that is asked to puts these around a paste, whose line endings then don't send the message.
constexpr const char *kMarkPastes = "\033[?2004h", *kStopMarking = "\033[?2004l", *kPasteStart = "\033[200~";
constexpr std::wstring_view kPasteEnd = L"\033[201~";

unsigned char insert_paste(EditLine* editor, int /*key*/) {
  std::wstring text;
  wchar_t ending = 0;  // the previous character, if it ended a line
  for (wchar_t next = 0; !text.ends_with(kPasteEnd);) {
    if (el_wgetc(editor, &next) != 1) return CC_ERROR;
    const bool ends_line = next == L'\r' || next == L'\n', completes_pair = ends_line && ending != 0 && ending != next;
    if (!completes_pair) text += ends_line ? L'\n' : next;
    ending = ends_line && !completes_pair ? next : 0;
  }
  text.resize(text.size() - kPasteEnd.size());
  el_winsertstr(editor, text.c_str());
  return CC_REFRESH;
}

unsigned char insert_newline(EditLine* editor, int /*key*/) {
  el_insertstr(editor, "\n");
  return CC_REFRESH;
}

const char* prompt(EditLine* /*editor*/) { return "> "; }

}  // namespace

LineEditor::LineEditor() {
  // Models read UTF-8, and in the C locale of a container libedit would drop all but ASCII. macOS has another name.
  if (std::setlocale(LC_CTYPE, "C.UTF-8") == nullptr) std::setlocale(LC_CTYPE, "UTF-8");
  editor_.reset(el_init("quern", stdin, stderr, stderr));
  if (!editor_ || !history_) throw std::bad_alloc();
  constexpr int kRemembered = 1000;
  HistEvent event{};
  history(history_.get(), &event, H_SETSIZE, kRemembered);
  EditLine* editor = editor_.get();
  el_set(editor, EL_EDITOR, "emacs");
  el_set(editor, EL_SIGNAL, 1);
  el_set(editor, EL_PROMPT, prompt);
  el_set(editor, EL_HIST, history, history_.get());
  el_wset(editor, EL_ADDFN, L"insert-paste", L"", insert_paste);
  el_wset(editor, EL_ADDFN, L"insert-newline", L"", insert_newline);
  for (const auto& [keys, action] : {std::pair(kPasteStart, "insert-paste"),
                                     {"\033\r", "insert-newline"},
                                     {"\033\n", "insert-newline"},
                                     {"\033[3~", "ed-delete-next-char"},
                                     {"\033[1;5C", "em-next-word"},
                                     {"\033[1;5D", "ed-prev-word"},
                                     {"^W", "ed-delete-prev-word"},
                                     {"^R", "em-inc-search-prev"}}) {
    el_set(editor, EL_BIND, keys, action, nullptr);
  }
  el_source(editor, nullptr);
}

std::optional<std::string> LineEditor::read() {
  const Interrupt interrupt(Interrupt::Calls::kFail);
  std::fputs(kMarkPastes, stderr);
  int length = 0;
  const char* line = el_gets(editor_.get(), &length);
  std::fputs(kStopMarking, stderr);
  if (line == nullptr) {
    std::fputs("\n", stderr);
    return interrupt.happened() ? std::optional<std::string>("") : std::nullopt;
  }
  std::string text = line;
  if (text.ends_with('\n')) text.pop_back();
  HistEvent event{};
  if (!text.empty()) history(history_.get(), &event, H_ENTER, text.c_str());
  return text;
}

}  // namespace quern::cli
