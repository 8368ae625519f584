#include "reference/emulator/ptx/syntax/lexer.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <utility>

#include "reference/error.h"

namespace lanecheck::emulator::ptx {
namespace {

bool is_digit(char character) { return character >= '0' && character <= '9'; }

bool is_word_character(char character) {
  return is_digit(character) || ((character | 0x20) >= 'a' && (character | 0x20) <= 'z') ||
         character == '_' || character == '$';
}

}  // namespace

Lexer::Lexer(std::string_view text, size_t offset, int line) : text_(text), offset_(offset), line_(line) {
  scan_token();
}

void Lexer::skip_whitespace() {
  while (offset_ < text_.size()) {
    const char character = get_character();
    if (character == ' ' || (character >= '\t' && character <= '\r') || character == '\0') {
      line_ += character == '\n';
      ++offset_;
    } else if (character == '/' && get_character(1) == '/') {
      offset_ = std::min(text_.find('\n', offset_), text_.size());
    } else if (character == '/' && get_character(1) == '*') {
      const size_t end = text_.find("*/", offset_ + 2);
      require(end != std::string_view::npos, "PTX line {}: unterminated comment", line_);
      line_ += static_cast<int>(std::ranges::count(text_.substr(offset_, end - offset_), '\n'));
      offset_ = end + 2;
    } else {
      return;
    }
  }
}

void Lexer::skip_string() {
  const size_t end = text_.find_first_of("\"\n", offset_ + 1);
  require(end != std::string_view::npos && text_[end] == '"', "PTX line {}: unterminated string", line_);
  offset_ = end + 1;
}

void Lexer::skip_word() {
  for (++offset_;; offset_ += 2) {
    while (is_word_character(get_character())) ++offset_;
    if (get_character() != ':' || get_character(1) != ':') return;
  }
}

void Lexer::scan_token() {
  using enum Token::Kind;
  skip_whitespace();
  const size_t begin = offset_;
  const char first = get_character();
  const auto set_token = [&](Token::Kind kind, size_t prefix_length = 0, size_t suffix_length = 0) {
    next_ = {kind, text_.substr(begin + prefix_length, offset_ - begin - prefix_length - suffix_length),
             begin, line_};
  };
  if (offset_ >= text_.size()) return set_token(end);
  if (first == '"') {
    skip_string();
    return set_token(string, 1, 1);
  }
  if (is_digit(first)) {
    skip_word();
    if (get_character() != '.') return set_token(number);
    skip_word();
    if ((text_[offset_ - 1] | 0x20) == 'e' && (get_character() == '-' || get_character() == '+')) skip_word();
    return set_token(number);
  }
  if (first == '.' || first == '%' || is_word_character(first)) {
    skip_word();
    return first == '.' ? set_token(directive, 1) : set_token(identifier);
  }
  ++offset_;
  set_token(punctuation);
}

Token Lexer::take_token() {
  const Token token = next_;
  scan_token();
  return token;
}

bool Lexer::accept_token(char punctuation) {
  if (!is_next(punctuation)) return false;
  scan_token();
  return true;
}

bool Lexer::accept_token(Token::Kind kind, std::string_view text) {
  if (next_.kind != kind || next_.text != text) return false;
  scan_token();
  return true;
}

void Lexer::expect_token(char punctuation) {
  if (!accept_token(punctuation)) throw_syntax_error(fmt::format("'{}'", punctuation));
}

std::string_view Lexer::expect_token(Token::Kind kind) {
  constexpr std::array kDescriptions{"the end",  "a name",   "a directive",
                                     "a number", "a string", "punctuation"};
  if (next_.kind != kind) throw_syntax_error(kDescriptions.at(std::to_underlying(kind)));
  return take_token().text;
}

size_t Lexer::skip_braces() {
  if (!is_next('{')) throw_syntax_error("'{'");
  for (size_t depth = 1; depth > 0;) {
    require(offset_ < text_.size(), "PTX line {}: '{{' is never closed", next_.line);
    const char character = text_[offset_];
    if (character == '"') {
      skip_string();
    } else if (character == '/' && (get_character(1) == '/' || get_character(1) == '*')) {
      skip_whitespace();
    } else {
      line_ += character == '\n';
      depth += character == '{';
      depth -= character == '}';
      ++offset_;
    }
  }
  const size_t end = offset_;
  scan_token();
  return end;
}

void Lexer::throw_syntax_error(std::string_view expected) const {
  if (next_.kind == Token::Kind::end)
    throw_invalid_input("PTX line {}: expected {}, but the text ends", next_.line, expected);
  std::string found(text_.substr(next_.offset, std::min<size_t>(offset_ - next_.offset, 40)));
  std::ranges::replace_if(found, [](unsigned char character) { return std::isprint(character) == 0; }, '?');
  throw_invalid_input("PTX line {}: expected {}, not '{}'", next_.line, expected, found);
}

}  // namespace lanecheck::emulator::ptx
