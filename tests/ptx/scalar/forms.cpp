#include "forms.h"

#include <initializer_list>
#include <sstream>
#include <string_view>

namespace lanecheck::scalar_tests {
namespace {

std::string replace_all(std::string text, std::string_view pattern, std::string_view replacement) {
  for (size_t index = text.find(pattern); index != std::string::npos;
       index = text.find(pattern, index + replacement.size())) {
    text.replace(index, pattern.size(), replacement);
  }
  return text;
}

std::vector<std::string> split_words(const std::string& text) {
  std::vector<std::string> words;
  std::istringstream stream(text);
  for (std::string word; stream >> word;) words.push_back(word);
  return words;
}

int get_type_bits(const std::string& type) { return std::stoi(type.substr(type.find_first_of("1368"))); }

struct FormList {
  // Expands each "(a/b/)" to its alternatives, and "T" to each of `types`. "W" is T at twice the width.
  void add(const std::string& pattern, const std::string& types = "b32") {
    for (const std::string& type : split_words(types)) {
      const std::string wide_type = type[0] + std::string(type.ends_with("16") ? "32" : "64");
      expand_alternatives(replace_all(replace_all(pattern, "T", type), "W", wide_type));
    }
  }

  void expand_alternatives(const std::string& pattern) {
    const size_t open = pattern.find('(');
    if (open == std::string::npos) {
      forms.push_back(pattern);
      return;
    }
    const size_t close = pattern.find(')', open);
    for (size_t begin = open + 1; begin <= close;) {
      const size_t end = pattern.find_first_of("/)", begin);
      expand_alternatives(pattern.substr(0, open) + pattern.substr(begin, end - begin) +
                          pattern.substr(close + 1));
      begin = end + 1;
    }
  }

  std::vector<std::string> forms;
};

const char* const kIntegerTypes = "u16 u32 u64 s16 s32 s64";
const char* const kUntypedTypes = "b16 b32 b64";

void add_integer_forms(FormList& list) {
  list.add("(add/sub/mul.lo/mul.hi/div/rem/min/max).T >T, <T, <T", kIntegerTypes);
  list.add("(mad.lo/mad.hi/sad).T >T, <T, <T, <T", kIntegerTypes);
  list.add("(div/rem/mul.hi).T >T, <T, (7/96/-3)", kIntegerTypes);
  list.add("mul.wide.T >W, <T, <T", "u16 u32 s16 s32");
  list.add("mad.wide.T >W, <T, <T, <W", "u16 u32 s16 s32");
  list.add("(add.sat/sub.sat/min.relu/max.relu).T >T, <T, <T", "s32");
  list.add("(mad/mad24).hi.sat.T >T, <T, <T, <T", "s32");
  list.add("(add/min/max).T >T, <T, <T", "u16x2 s16x2");
  list.add("(min/max).relu.T >T, <T, <T", "s16x2");
  list.add("mul24.(lo/hi).T >T, <T, <T", "u32 s32");
  list.add("mad24.(lo/hi).T >T, <T, <T, <T", "u32 s32");
  list.add("(abs/neg).T >T, <T", "s16 s32 s64");
  list.add("(dp4a/dp2a.lo/dp2a.hi).(u32/s32).(u32/s32) >T, <T, <T, <T");

  const char* const carry_types = "u32 s32 u64 s64";
  list.add("add.cc.T >T, <T, <T; addc.cc.T >T, <T, <T; addc.T >T, 0, 0", carry_types);
  list.add("sub.cc.T >T, <T, <T; subc.cc.T >T, <T, <T; subc.T >T, 0, 0", carry_types);
  list.add("add.cc.T >T, <T, <T; subc.T >T, <T, <T", carry_types);
  list.add("sub.cc.T >T, <T, <T; addc.T >T, <T, <T", carry_types);
  list.add("mad.(lo/hi).cc.T >T, <T, <T, <T; addc.T >T, <T, 0", carry_types);
  list.add("add.cc.T >T, <T, -9; madc.(lo/hi)(.cc/).T >T, <T, <T, <T; addc.T >T, 0, 0", carry_types);
}

void add_bit_forms(FormList& list) {
  list.add("(and/or/xor).T >T, <T, <T", "pred b16 b32 b64");
  list.add("(not/mov).T >T, <T", "pred b16 b32 b64");
  list.add("mov.T >T, <T", "f32 f64 s16 u32 s64");
  list.add("cnot.T >T, <T", kUntypedTypes);
  list.add("mov.W >W, {<T, <T}", "b16 b32");
  list.add("mov.W {>T, >T}, <W", "b16 b32");
  list.add("mov.W {_, >T}, <W", "b16 b32");
  list.add("mov.b64 >b64, {<T, <T, <T, <T}", "b16");
  list.add("mov.b64 {>T, _, >T, >T}, <b64", "b16");
  list.add("shl.T >T, <T, <count", kUntypedTypes);
  list.add("shr.T >T, <T, (<count/5)", "b16 b32 b64 u16 u32 u64 s16 s32 s64");
  list.add("shf.(l/r).(clamp/wrap).T >T, <T, <T, <count");
  list.add("(popc/clz).T >u32, <T", "b32 b64");
  list.add("brev.T >T, <T", "b32 b64");
  list.add("bfind(.shiftamt/).T >u32, <T", "u32 u64 s32 s64");
  list.add("bfe.T >T, <T, (<count, <count/8, 8/0, 20/30, 7)", "u32 u64 s32 s64");
  list.add("bfi.T >T, <T, <T, (<count, <count/8, 8/30, 7)", "b32 b64");
  list.add("bmsk.(clamp/wrap).T >T, <count, <count");
  list.add("szext.(clamp/wrap).T >T, <T, <count", "u32 s32");
  list.add("fns.T >T, <T, <bit_index, <bit_offset");
  list.add("prmt.T(/.f4e/.b4e/.rc8/.ecl/.ecr/.rc16) >T, <T, <T, <T");
  list.add("prmt.T >T, <T, <T, (0x5410/0x7632/0xba98/0x0123/0x4c80)");
  list.add("lop3.T >T, <T, <T, <T, (0/1/0x1b/0x6a/0x80/0x96/0xca/0xe8/0xea/0xfe/0xff)");
  list.add("lop3.(or/and).T >T|>pred, <T, <T, <T, (0x80/0x28), <pred");
}

void add_comparison_forms(FormList& list) {
  const std::string ordered = "eq/ne/lt/le/gt/ge";
  const std::string all = "(" + ordered + "/equ/neu/ltu/leu/gtu/geu/num/nan)";
  list.add("setp.(eq/ne).T >pred, <T, <T", kUntypedTypes);
  list.add("setp.(" + ordered + ").T >pred, <T, <T", kIntegerTypes);
  list.add("setp.(lo/ls/hi/hs).T >pred, <T, <T", "u16 u32 u64");
  list.add("setp." + all + ".T >pred, <T, <T", "f16 bf16 f32 f64");
  list.add("setp." + all + ".T >pred|>pred, <T, <T", "f16x2 bf16x2");
  list.add("setp.(eq/lt/geu).ftz.T >pred, <T, <T", "f16 f32");
  list.add("setp.lt.T >pred|>pred, <T, <T", "s32 f32");
  list.add("setp.lt.(and/or/xor).T >pred|>pred, <T, <T, (!/)<pred", "s32 u64 f32 f16x2 bf16x2");
  list.add("setp.gt.(and/or/xor).T >pred, <T, <T, <pred", "s16 f16 bf16 f64");
  list.add("set.(lt/ne).(u32/s32/f32).T >b32, <T, <T", "u16 s32 u64 f32 f64");
  list.add("set.(lt/ne).(f16/bf16).T >b16, <T, <T", "u16 s32 f16 f32 f64");
  list.add("set.(lt/neu).(u16/s16).T >b16, <T, <T", "f16 bf16");
  list.add("set.(lt/neu).(u32/s32).T >b32, <T, <T", "f16 bf16 f16x2 bf16x2");
  list.add("set.(eq/lt/geu).T.T >T, <T, <T", "f16x2 bf16x2");
  list.add("set.le.ftz.u32.T >b32, <T, <T", "f16 f16x2 f32");
  list.add("set.le.(and/or/xor).u32.T >b32, <T, <T, (!/)<pred", "s32 f32 f16x2");
  list.add("selp.T >T, <T, <T, <pred", "b16 b32 b64 s16 u32 f32 f64");
  list.add("slct.T.s32 >T, <T, <T, <s32", "b16 f32 s64");
  list.add("slct(.ftz/).T.f32 >T, <T, <T, <f32", "b16 f32 s64");
  list.add("testp.(finite/infinite/number/notanumber/normal/subnormal).T >pred, <T", "f32 f64");
}

void add_float_forms(FormList& list) {
  list.add("(add/sub/mul)(/.rn/.rz/.rm/.rp)(/.ftz)(/.sat).T >T, <T, <T", "f32");
  list.add("(add/sub/mul)(/.rn/.rz/.rm/.rp).T >T, <T, <T", "f64");
  list.add("(add/sub/mul)(/.rn)(/.ftz)(/.sat).T >T, <T, <T", "f16 f16x2");
  list.add("(add/sub/mul)(/.rn).T >T, <T, <T", "bf16 bf16x2");
  list.add("fma(.rn/.rz/.rm/.rp)(/.ftz)(/.sat).T >T, <T, <T, <T", "f32");
  list.add("fma(.rn/.rz/.rm/.rp).T >T, <T, <T, <T", "f64");
  list.add("mad(.rn/.rz).T >T, <T, <T, <T", "f32 f64");
  list.add("fma.rn(/.ftz)(/.sat/.relu).T >T, <T, <T, <T", "f16 f16x2");
  list.add("fma.rn(/.relu).T >T, <T, <T, <T", "bf16 bf16x2");
  list.add("div(.rn/.rz/.rm/.rp)(/.ftz).T >T, <T, <T", "f32");
  list.add("div(.rn/.rz/.rm/.rp).T >T, <T, <T", "f64");
  list.add("(rcp/sqrt)(.rn/.rz/.rm/.rp)(/.ftz).T >T, <T", "f32");
  list.add("(rcp/sqrt)(.rn/.rz/.rm/.rp).T >T, <T", "f64");
  list.add("(abs/neg)(/.ftz).T >T, <T", "f16 f16x2 f32");
  list.add("(abs/neg).T >T, <T", "bf16 bf16x2 f64");
  list.add("(min/max)(/.ftz)(/.NaN)(/.xorsign.abs).T >T, <T, <T", "f16 f16x2 f32");
  list.add("(min/max)(/.NaN)(/.xorsign.abs).T >T, <T, <T", "bf16 bf16x2");
  list.add("(min/max).T >T, <T, <T", "f64");
  list.add("copysign.T >T, <T, <T", "f32 f64");
  // With the edge value above the least normal one, these round up to the normal range.
  list.add("mul(.rn/.rz/.rp).ftz.T >T, <T, 0f3F7FFFFE", "f32");
  list.add("fma(.rn/.rp).ftz.T >T, <T, 0f3F7FFFFE, 0f80000000", "f32");
  list.add("{.reg .b16 factor; mov.b16 factor, 0x3bfe; mul.rn.ftz.T >T, <T, factor;} mov.b32 %word, 0",
           "f16");
}

void add_approximate_forms(FormList& list) {
  const std::string functions = "(rcp/sqrt/rsqrt/sin/cos/lg2/ex2).approx(/.ftz).T >T, ";
  const std::string constants =
      "(0f40400000/0f42C00000/0f45A00000/0f43E00000/0f42FE0000/0f3FB8AA3B/0fBE99999A/0f461C4000/0f43000000/"
      "0f00000000/0f00012345/0f7F123456/0f7F800000/0fC3020000)";
  list.add(functions + "<T", "f32");
  list.add(functions + constants, "f32");
  list.add("div(.approx/.full)(/.ftz).T >T, <T, <T", "f32");
  list.add("div(.approx/.full)(/.ftz).T >T, <T, " + constants, "f32");
  list.add("div(.approx/.full)(/.ftz).T >T, (0f3F800000/0f40400000), (<T/0f42FE0000/0f40E00000)", "f32");
  list.add("tanh.approx.T >T, <T", "f16 f16x2 bf16 bf16x2 f32");
  list.add("tanh.approx.T >T, " + constants, "f32");
  list.add("ex2.approx.T >T, <T", "f16 f16x2");
  list.add("ex2.approx.ftz.T >T, <T", "bf16 bf16x2");
  list.add("(rcp.approx.ftz/rsqrt.approx.ftz/rsqrt.approx).T >T, <T", "f64");
}

// 8-bit values are held in 16-bit registers.
std::string get_register_type(const std::string& type) {
  return get_type_bits(type) == 8 ? type[0] + std::string("16") : type;
}

void add_conversion_forms(FormList& list) {
  const auto add_conversion = [&](const std::string& modifiers, const std::string& to,
                                  const std::string& from) {
    list.add("cvt" + modifiers + "." + to + "." + from + " >" + get_register_type(to) + ", <" +
             get_register_type(from));
  };
  const std::string float_rounding = "(.rn/.rz/.rm/.rp)";
  const std::string integer_rounding = "(.rni/.rzi/.rmi/.rpi)";
  const std::vector<std::string> integers = split_words("u8 u16 u32 u64 s8 s16 s32 s64");
  for (const std::string& integer : integers) {
    for (const std::string& source : integers) {
      const int extra_bits = get_type_bits(integer) - get_type_bits(source);
      const bool is_lossless =
          integer[0] == source[0] ? extra_bits >= 0 : integer[0] == 's' && extra_bits > 0;
      add_conversion(is_lossless ? "" : "(/.sat)", integer, source);
    }
    for (const std::string real : {"f16", "bf16", "f32", "f64"}) {
      if (real == "bf16" && get_type_bits(integer) == 8) continue;
      add_conversion(float_rounding, real, integer);
      add_conversion(integer_rounding, integer, real);
    }
    add_conversion("(.rpi.ftz/.rmi.ftz/.rni.sat)", integer, "f32");
    add_conversion("(.rn.sat/.rn.ftz)", "f32", integer);
  }
  // Registers wider than the types.
  list.add("cvt.(u8/s8/u16/s16).(u8/s8/s16/u32) >T, <T", "b32 b64");
  list.add("cvt.(u32/s32).(s32/u64) >T, <T", "b64");
  list.add("cvt.rzi.(u8/s8/u16/s16).f32 >T, <f32", "b32 b64");

  add_conversion(float_rounding + "(/.ftz)(/.sat)", "f16", "f32");
  add_conversion(float_rounding + "(/.ftz)(/.sat)", "f32", "f64");
  add_conversion(float_rounding + "(/.sat)", "f16", "f64");
  add_conversion(float_rounding + "(/.ftz)", "bf16", "f32");
  add_conversion(float_rounding, "bf16", "f64");
  add_conversion("(/.rn/.rz/.rm/.rp)", "bf16", "f16");
  add_conversion("(/.rn/.rz/.rm/.rp)", "f16", "bf16");
  add_conversion("(/.ftz)(/.sat)", "f32", "f16");
  add_conversion("(/.ftz)(/.sat)", "f64", "f32");
  add_conversion("(/.sat)", "f64", "f16");
  add_conversion("(/.ftz)", "f32", "bf16");
  add_conversion("", "f64", "bf16");
  list.add("cvt(/.rni/.rzi/.rmi/.rpi)(/.ftz)(/.sat).T.T >T, <T", "f32");
  list.add("cvt(/.rni/.rzi/.rmi/.rpi)(/.sat).T.T >T, <T", "f16 f64");
  list.add("cvt(/.rni/.rzi/.rmi/.rpi).T.T >T, <T", "bf16");
  list.add("cvt(.rn/.rz)(.relu/.satfinite/.relu.satfinite).T.f32 >T, <f32", "f16 bf16");
  list.add("cvt(.rn/.rz)(/.relu)(/.satfinite).T.f32 >T, <f32, <f32", "f16x2 bf16x2");
  list.add("cvt(.rna/.rna.satfinite/.rn/.rz/.rn.relu/.rz.relu).tf32.f32 >b32, <f32");
  list.add("cvt.rn.satfinite(/.relu).T.f32 >b16, <f32, <f32", "e4m3x2 e5m2x2");
  list.add("cvt.rn.satfinite(/.relu).T.f16x2 >b16, <f16x2", "e4m3x2 e5m2x2");
  list.add("cvt.rn(/.relu).f16x2.T >f16x2, <b16", "e4m3x2 e5m2x2");
  list.add("cvt.pack.sat.(u16/s16).s32 >T, <s32, <s32");
  list.add("cvt.pack.sat.(u2/s2/u4/s4/u8/s8).s32.b32 >T, <s32, <s32, <T");
}

}  // namespace

std::vector<std::string> list_forms() {
  FormList list;
  add_integer_forms(list);
  add_bit_forms(list);
  add_comparison_forms(list);
  add_float_forms(list);
  add_approximate_forms(list);
  add_conversion_forms(list);
  return list.forms;
}

}  // namespace lanecheck::scalar_tests
