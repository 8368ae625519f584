"""Temporary replacement of attributes and environment variables."""

import os
from contextlib import ExitStack


def patch_attributes(stack: ExitStack, owner: object, /, **values: object) -> None:
    """Sets attributes of a module, class or instance until `stack` closes.

    It takes the place of `unittest.mock.patch.object`, whose import loads asyncio.
    """
    for name, value in values.items():
        if name in vars(owner):
            stack.callback(setattr, owner, name, vars(owner)[name])
        else:
            stack.callback(delattr, owner, name)
        setattr(owner, name, value)


def patch_environment(stack: ExitStack, /, **values: str) -> None:
    for name, value in values.items():
        if name in os.environ:
            stack.callback(os.environ.update, {name: os.environ[name]})
        else:
            stack.callback(os.environ.pop, name, None)
        os.environ[name] = value
