#include "kernels/device/emu/rewrite/rewrite.h"

#include <algorithm>
#include <cctype>
#include <span>
#include <vector>

namespace lanecheck {
namespace {

struct Token {
  std::string_view leading_space;  // The white space and directives before it.
  std::string text;
};

bool is_identifier_character(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; }

size_t find_delimiter_end(std::string_view source, std::string_view delimiter, size_t from) {
  const size_t found = source.find(delimiter, from);
  return found == std::string_view::npos ? source.size() : found + delimiter.size();
}

size_t find_token_end(std::string_view source, size_t begin) {
  const char first = source[begin];
  size_t end = begin + 1;
  if (first == '"' || first == '\'') {
    while (end < source.size() && source[end] != first) end += source[end] == '\\' ? 2 : 1;
    return std::min(end + 1, source.size());
  }
  if (!is_identifier_character(first)) {
    const std::string_view pair = source.substr(begin, 2);
    return pair == "::" || pair == "->" ? end + 1 : end;
  }
  const bool is_number = std::isdigit(static_cast<unsigned char>(first)) != 0;
  while (end < source.size() && (is_identifier_character(source[end]) || (is_number && source[end] == '\'')))
    ++end;
  if (source.substr(end - 1, 2) != "R\"") return end;
  const size_t body = find_delimiter_end(source, "(", end);
  return find_delimiter_end(source, ")" + std::string(source.substr(end + 1, body - end - 2)) + "\"", body);
}

// The last token is empty.
std::vector<Token> tokenize(std::string_view source) {
  std::vector<Token> tokens;
  for (size_t leading_space = 0, position = 0;;) {
    if (position == source.size()) {
      tokens.push_back({source.substr(leading_space), ""});
      return tokens;
    }
    if (source[position] == '#') {
      position = find_delimiter_end(source, "\n", position);
    } else if (std::isspace(static_cast<unsigned char>(source[position])) != 0) {
      ++position;
    } else {
      const size_t end = find_token_end(source, position);
      tokens.push_back({source.substr(leading_space, position - leading_space),
                        std::string(source.substr(position, end - position))});
      leading_space = position = end;
    }
  }
}

class Rewriter {
 public:
  explicit Rewriter(std::string_view source) : tokens_(tokenize(source)) {}

  std::string rewrite_tokens() {
    std::vector<bool> scope_is_namespace{true};
    int statement_begin = 0;
    for (int i = 0; i < std::ssize(tokens_); ++i) {
      if (has_text(i, "__noinline__") && !is_attribute_name(i)) tokens_[i].text.clear();
      if (is_triple(i, "<") && !has_text(i - 1, "operator")) rewrite_launch(i);
      if (has_text(i, ";") && find_token(statement_begin, i, "thread_local") < i)
        rewrite_shared_declaration(statement_begin, i, scope_is_namespace.back());
      if (has_text(i, "{"))
        scope_is_namespace.push_back(find_token(statement_begin, i, "namespace") < i ||
                                     has_text(i - 2, "extern"));
      if (has_text(i, "}") && scope_is_namespace.size() > 1) scope_is_namespace.pop_back();
      if (has_text(i, ";") || has_text(i, "{") || has_text(i, "}")) statement_begin = i + 1;
    }
    std::string text;
    for (const Token& token : tokens_) text.append(token.leading_space).append(token.text);
    return text;
  }

 private:
  bool is_in_range(int i) const { return i >= 0 && i < std::ssize(tokens_); }
  bool has_text(int i, std::string_view text) const { return is_in_range(i) && tokens_[i].text == text; }
  bool is_identifier(int i) const {
    return is_in_range(i) && is_identifier_character(tokens_[i].text[0]) && !has_text(i, "return") &&
           !has_text(i, "else") && !has_text(i, "do");
  }
  bool is_attribute_name(int i) const {
    return has_text(i - 1, "(") || has_text(i - 1, ",") || has_text(i - 1, "::") || has_text(i - 1, "[");
  }
  bool is_triple(int i, std::string_view text) const {
    return has_text(i, text) && has_text(i + 1, text) && has_text(i + 2, text) &&
           tokens_[i + 1].leading_space.empty() && tokens_[i + 2].leading_space.empty();
  }
  int find_token(int begin, int end, std::string_view text) const {
    while (begin < end && !has_text(begin, text)) ++begin;
    return begin;
  }

  // The bracket that matches the one at i, or an index out of range. Angle brackets inside parentheses are
  // ignored.
  int find_matching_bracket(int i) const {
    constexpr std::string_view kBrackets = "()[]<>";
    const size_t kind = kBrackets.find(tokens_[i].text);
    const int step = kind % 2 == 0 ? 1 : -1;
    const std::string_view bracket = kBrackets.substr(kind, 1);
    const std::string_view matching_bracket = kBrackets.substr(kind ^ 1, 1);
    for (i += step; is_in_range(i) && !has_text(i, matching_bracket); i += step) {
      if (has_text(i, bracket) || has_text(i, step > 0 ? "(" : ")")) i = find_matching_bracket(i);
    }
    return i;
  }

  // The first token of the expression that ends before `end`, such as `ns::kernel<T>`, `table[i]` or
  // `(*pointer)`.
  int find_callee_begin(int end) const {
    int i = end - 1;
    while (has_text(i, ">") || has_text(i, "]")) i = find_matching_bracket(i) - 1;
    if (has_text(i, ")")) {
      i = find_matching_bracket(i);
      const bool is_call = has_text(i - 1, ">") || is_identifier(i - 1);
      return is_call ? find_callee_begin(i) : i;
    }
    if (has_text(i - 1, "template")) --i;
    if (has_text(i - 1, "::"))
      return is_identifier(i - 2) || has_text(i - 2, ">") ? find_callee_begin(i - 1) : i - 1;
    return has_text(i - 1, ".") || has_text(i - 1, "->") ? find_callee_begin(i - 1) : i;
  }

  // kernel<<<shape>>>(arguments) becomes
  // ExecutionConfig(shape).bind_kernel([=](auto... a) { kernel(a...); })(arguments).
  void rewrite_launch(int open) {
    const int start = find_callee_begin(open);
    int close = open + 3;
    while (is_in_range(close) && !(is_triple(close, ">") && has_text(close + 3, "(")))
      close = (has_text(close, "(") ? find_matching_bracket(close) : close) + 1;
    if (!is_in_range(start) || !is_in_range(close)) return;

    std::string callee;
    for (Token& token : std::span(tokens_).subspan(start, open - start)) {
      callee += (token.leading_space.empty() ? "" : " ") + token.text;
      token.text.clear();
    }
    for (const int i : {open + 1, open + 2, close + 1, close + 2}) tokens_[i].text.clear();
    tokens_[open].text = "::lanecheck::device::ExecutionConfig(";
    tokens_[close].text =
        ").bind_kernel([=](auto... lanecheck_arguments) { " + callee + "(lanecheck_arguments...); })";
    // A copy of NULL would be an integer.
    for (int i = close + 3, end = find_matching_bracket(i); i < end; ++i) {
      if (has_text(i, "__null")) tokens_[i].text = "nullptr";
    }
  }

  // The preprocessor has expanded __shared__ to thread_local.
  void rewrite_shared_declaration(int begin, int end, bool in_namespace) {
    const int keyword = find_token(begin, end, "extern");
    const int name = find_token(begin, end, "[") - 1;
    if (keyword < end && has_text(name + 2, "]")) {
      rewrite_extern_shared(begin, name, end, in_namespace);
      tokens_[keyword].text = in_namespace ? "static" : "";
    } else if (const int align = find_token(begin, end, "alignas"); align < end && has_text(align + 1, "(")) {
      // C++ allows alignas only at the start of a declaration.
      tokens_[align].text = "__attribute__((aligned";
      tokens_.at(find_matching_bracket(align + 1)).text += "))";
    }
  }

  // The array becomes a reference, which must not have an alignment attribute.
  void rewrite_extern_shared(int begin, int name, int end, bool in_namespace) {
    for (int i = begin; i < name; ++i) {
      if (has_text(i, "thread_local")) tokens_[i].text.clear();
      if (!has_text(i + 1, "(") || !(has_text(i, "__attribute__") || has_text(i, "alignas"))) continue;
      for (int j = std::min(find_matching_bracket(i + 1), name - 1); j >= i; --j) tokens_[j].text.clear();
    }
    tokens_[end].text = std::string(" = ::lanecheck::device::") +
                        (in_namespace ? "bind_fixed_dynamic_shared" : "bind_dynamic_shared") + "<decltype(" +
                        tokens_[name].text + ")>();";
    tokens_[name].text = "(&" + tokens_[name].text + ")";
  }

  std::vector<Token> tokens_;
};

}  // namespace

std::string rewrite_for_emulator(std::string_view source) { return Rewriter(source).rewrite_tokens(); }

}  // namespace lanecheck
