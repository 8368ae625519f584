"""Finds the binary operators of the kernels that are mutated, and rewrites each as a call into mutation.h.

The sources are formatted, so such an operator has space on both sides, and a template's brackets do not.
"""

import re
from collections import Counter
from dataclasses import dataclass

from patching import KERNELS, Edit, wrap_span

HOPPER_DIRECTORY = "paged_attention/hopper/"
FILE_PATTERNS = [
    "paged_attention/flash*",
    "paged_attention/paging.h",
    "paged_attention/softmax.h",
    "paged_attention/tile.h",
    HOPPER_DIRECTORY + "*",
    "paged_attention/xqa*",
    "common/cache_writer.h",
    "common/divisor.h",
    "common/heads.h",
    "common/indices.h",
    "common/channels.h",
    "common/rotary.h",
    "common/paged_cache.*",
    "rope_cache/*.cu",
    "rope_cache/steps.h",
    "qk_norm_cache/*",
]

FUNCTION_NAMES = {
    "+": "sum", "-": "difference", "*": "product", "/": "quotient", "%": "remainder",
    "<<": "left_shift", ">>": "right_shift", "^": "bitwise_xor", "&": "bitwise_and", "|": "bitwise_or",
    "<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal", "==": "equal", "!=": "not_equal",
}  # fmt: skip
LEVELS = ["||", "&&", "|", "^", "&", "== !=", "< <= > >=", "<< >>", "+ -", "* / %"]
PRECEDENCE = {operator: level for level, operators in enumerate(LEVELS) for operator in operators.split()}

TOKEN = re.compile(
    r'//.*|/\*.*?\*/|#.*|"[^"]*"|[\w.]+|::|->|\+\+|--|&&|\|\||<<=?|(?<=\s)>>=?|[-+*/%&|^<>=!]=|\S'
)
ENDS_EXPRESSION = re.compile(r"[;,?:]|return|else|([-+*/%&|^]|<<|>>)?=")
# Fixed at compile time, or a refusal of calls that no case makes.
SKIPPED_STATEMENT = re.compile(r"\b(constexpr|static_assert|using|require_supported)\b")
FLOATING = re.compile(
    r"\d\.\d*F|\bfmaf|\b(factor|scale|sin|cos|even|odd|sum|squares|amax|largest|logits)\b|\b[xys]\["
)


@dataclass(frozen=True)
class Token:
    text: str
    start: int
    end: int
    binary: bool


@dataclass(frozen=True)
class Mutant:
    number: int
    file: str
    line: int
    name: str  # stays the same when other lines change
    start: int
    operator: Token
    end: int

    @property
    def is_hopper(self) -> bool:
        return self.file.startswith(HOPPER_DIRECTORY)


def tokenize_source(text):
    return [
        Token(
            m[0],
            m.start(),
            m.end(),
            m[0] in PRECEDENCE and text[m.start() - 1].isspace() and text[m.end()].isspace(),
        )
        for m in TOKEN.finditer(text)
        if not m[0].startswith(("//", "/*", "#"))
    ]


def find_operand_end(tokens, index, step):
    """The last token of an operator's left (step -1) or right (+1) operand, and the token past it."""
    opening, closing = ("([{<", ")]}>") if step > 0 else (")]}>", "([{<")
    level = PRECEDENCE[tokens[index].text] + (1 if step > 0 else 0)
    depth = 0
    while True:
        token, previous = tokens[index + step], tokens[index]
        # As in `if (a) b + c` and `{ ... } b + c`.
        starts_statement = (
            step < 0 and token.text in ")}" and not previous.binary and token.end < previous.start
        )
        if depth == 0 and (
            starts_statement
            or ENDS_EXPRESSION.fullmatch(token.text)
            or (PRECEDENCE[token.text] < level if token.binary else token.text in closing)
        ):
            return index
        if not token.binary:
            depth += (token.text in opening) - (token.text in closing)
        index += step


def is_constant(tokens, unrolled_counters=()):
    names = [
        token.text for token in tokens if token.text[0].isalpha() and token.text not in unrolled_counters
    ]
    return all(re.fullmatch(r"k[A-Z]\w*|[A-Z]\w*|sizeof|device|uint4", name) for name in names)


def is_unrolled_counter(text_before, name):
    declarations = re.findall(rf"(#pragma unroll\n\s*for \()?\bint {name}\b", text_before)
    return bool(declarations and declarations[-1])


def find_mutations(text, keeps_unrolling):
    """The start, operator and end of each expression that is mutated, with its description."""
    tokens = tokenize_source(text)
    for index, token in enumerate(tokens):
        if not token.binary:
            continue
        before = re.sub(r"//.*|#.*|public:|private:|template <[^>]*>", "", text[: token.start])
        before = re.sub(r"(constexpr \w+ \w+\(.*\) \{)\n", r"\1", before)  # as if on one line
        if SKIPPED_STATEMENT.search(re.split(r";|[{}]\n", before)[-1]):
            continue
        if before.rfind("\nvoid require_supported") > before.rfind("\n}"):  # in a function of refusals
            continue
        first, last = find_operand_end(tokens, index, -1), find_operand_end(tokens, index, 1)
        start, end = tokens[first].start, tokens[last].end
        left, right = text[start : token.start].strip(), text[token.end : end].strip()
        # A loop that runs once more over an array of registers is undefined, and no index arithmetic.
        counts_registers = (
            tokens[last + 1].text == ";" and token.text == "<" and is_constant(tokens[index + 1 : last + 1])
        )
        unrolled_counters = [
            name
            for name in re.findall(r"\w+", text[start:end])
            if keeps_unrolling and is_unrolled_counter(text[:start], name)
        ]
        if (
            is_constant(tokens[first : last + 1], unrolled_counters)
            or counts_registers
            or FLOATING.search(text[start:end])
            or '"' in left + right
            and token.text == "+"
        ):
            continue
        yield start, token, end, " ".join(f"{left} [{token.text}] {right}".split())


def list_mutants() -> list[Mutant]:
    mutants: list[Mutant] = []
    for path in (path for pattern in FILE_PATTERNS for path in sorted(KERNELS.glob(pattern))):
        file, text = str(path.relative_to(KERNELS)), path.read_text()
        occurrence_counts: Counter[str] = Counter()
        # wgmma's fragments must stay in registers, which nvcc indexes only by constants.
        for start, operator, end, description in find_mutations(text, file.startswith(HOPPER_DIRECTORY)):
            occurrence_counts[description] += 1
            count = occurrence_counts[description]
            name = f"{file}: {description}" + (f" #{count}" if count > 1 else "")
            line = text.count("\n", 0, start) + 1
            mutants.append(Mutant(len(mutants) + 1, file, line, name, start, operator, end))
    return mutants


def list_edits(mutant: Mutant) -> list[Edit]:
    operator = mutant.operator
    if operator.text in FUNCTION_NAMES:
        prefix, infix, suffix = f"mutate_{FUNCTION_NAMES[operator.text]}({mutant.number}, ", ",", ")"
    else:
        arguments = f"{mutant.number}, {str(operator.text == '||').lower()}"
        short_circuit_value = f"::lanecheck::zoo::get_short_circuit_value({arguments})"
        prefix = f"probe_logical_result({arguments}, static_cast<bool>("
        infix = f") != {short_circuit_value} ? static_cast<bool>("
        suffix = f") : {short_circuit_value})"
    return [
        *wrap_span(mutant.file, mutant.start, mutant.end, " ::lanecheck::zoo::" + prefix, suffix),
        Edit(mutant.file, operator.start, (), infix, len(operator.text)),
    ]
