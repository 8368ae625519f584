#pragma once

#include <cstdint>
#include <string_view>

namespace lanecheck::emulator::ptx {

struct Token {
  enum class Kind : uint8_t { end, identifier, directive, number, string, punctuation };

  Kind kind = Kind::end;
  std::string_view text{};  // Without a directive's dot or a string's quotes.
  size_t offset = 0;
  int line = 0;
};

// Splits PTX into tokens, with one token of lookahead. Errors are InvalidInputError.
class Lexer {
 public:
  Lexer(std::string_view text, size_t offset, int line);

  const Token& peek_token() const { return next_; }
  bool is_next(char punctuation) const {
    return next_.kind == Token::Kind::punctuation && next_.text[0] == punctuation;
  }
  bool is_next(Token::Kind kind) const { return next_.kind == kind; }

  Token take_token();
  bool accept_token(char punctuation);
  bool accept_token(Token::Kind kind, std::string_view text);
  void expect_token(char punctuation);
  std::string_view expect_token(Token::Kind kind);
  // The next token is '{'. Returns the offset after its matching '}'.
  size_t skip_braces();

  [[noreturn]] void throw_syntax_error(std::string_view expected) const;

 private:
  void skip_whitespace();
  void skip_string();
  void skip_word();
  void scan_token();
  char get_character(size_t lookahead = 0) const {
    return offset_ + lookahead < text_.size() ? text_[offset_ + lookahead] : '\0';
  }

  std::string_view text_;
  size_t offset_;
  int line_;
  Token next_;
};

}  // namespace lanecheck::emulator::ptx
