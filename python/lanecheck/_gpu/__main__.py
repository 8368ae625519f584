"""Runs a Python program inside `emulate_gpu` or `capture_launches`, for `lanecheck run`."""

import argparse
import os
import runpy
import sys
from typing import NoReturn

from .devices import DEVICES
from .results import KernelError
from .session import capture_launches, emulate_gpu, require_triton

_STATUS_FINDINGS = 1
_STATUS_INVALID_INPUT = 2
_STATUS_ENVIRONMENT_ERROR = 3


def _exit_with_error(message: object, status: int) -> NoReturn:
    print(f"lanecheck: {message}", file=sys.stderr)
    sys.exit(status)


def _run_program(arguments: list[str]) -> None:
    """`arguments` are those of the interpreter: a script, -m MODULE or -c CODE, and then the program's."""
    first, *rest = arguments
    if first == "-m" and rest:
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c" and rest:
        sys.argv = [first, *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    elif os.path.exists(first):
        sys.argv = arguments
        sys.path[0] = os.path.dirname(os.path.realpath(first))
        runpy.run_path(os.path.abspath(first), run_name="__main__")
    else:
        _exit_with_error(f"{first} is not a Python script, -m MODULE or -c CODE", _STATUS_INVALID_INPUT)


def _run_until_exit(arguments: list[str]) -> None:
    """Returns if the program succeeds."""
    try:
        _run_program(arguments)
    except SystemExit as request:
        if request.code not in (0, None):
            raise


def _emulate_program(arguments: list[str], target: str) -> None:
    messages: list[str] = []
    with emulate_gpu(target) as gpu:
        try:
            _run_until_exit(arguments)
        except KernelError as error:
            # Its launch is not in gpu.launches if the program has an emulate_gpu context of its own.
            messages.append(str(error))
        finally:
            # The program may have caught the errors.
            messages += [str(KernelError(launch)) for launch in gpu.launches if launch.findings]
            if messages or gpu.refusals:
                status = _STATUS_FINDINGS if messages else _STATUS_INVALID_INPUT
                _exit_with_error("\n".join(dict.fromkeys(messages + gpu.refusals)), status)
    if not gpu.launches:
        _exit_with_error("the program launched no Triton or FlyDSL kernel", _STATUS_INVALID_INPUT)


def _capture_program(arguments: list[str], path: str) -> None:
    is_program_running = False
    try:
        with capture_launches(path):
            is_program_running = True
            _run_until_exit(arguments)
            is_program_running = False
    except (ValueError, OSError, RuntimeError) as error:
        if is_program_running:
            raise
        _exit_with_error(
            error, _STATUS_ENVIRONMENT_ERROR if isinstance(error, RuntimeError) else _STATUS_INVALID_INPUT
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="lanecheck run")
    parser.add_argument("--target", default="sm90", choices=DEVICES)
    parser.add_argument("--capture")
    parser.add_argument("arguments", nargs="+")
    options = parser.parse_args()
    try:
        require_triton()
    except ModuleNotFoundError as error:
        _exit_with_error(error, _STATUS_ENVIRONMENT_ERROR)
    if options.capture:
        _capture_program(options.arguments, options.capture)
    else:
        _emulate_program(options.arguments, options.target)


if __name__ == "__main__":
    main()
