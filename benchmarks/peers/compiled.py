"""Times the PyTorch references under torch.compile, at sizes of the bench matrix."""

import functools
from collections.abc import Callable

import references
import torch
from timing import Launch, measure_launch_seconds, print_result

# The bytes that a token moves, tables and scales aside.
OPERATORS = (
    (references.make_rope_cache, 6 * 32 * 96 * 2, (128, 4096)),
    (references.make_qk_norm_cache, (68 * 4 + 9 * 3) * 128, (128, 16384)),
)


def make_launch(reference: Callable[[int], references.Reference], tokens: int) -> Launch:
    with torch.device("cuda"):
        run = reference(tokens)
    launch: Launch = torch.compile(run, fullgraph=True, dynamic=False)
    return launch


def main() -> None:
    for reference, token_bytes, sizes in OPERATORS:
        for tokens in sizes:
            moved_bytes = tokens * token_bytes
            seconds = measure_launch_seconds(functools.partial(make_launch, reference, tokens), moved_bytes)
            print_result(
                reference.__name__.removeprefix("make_"),
                "torch.compile",
                f"tokens={tokens}",
                moved_bytes,
                seconds,
            )


if __name__ == "__main__":
    main()
