"""The choice between an op's plain definition and a backend's kernel."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol


class Backend(Protocol):
    def run(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """The result of the named op, or NotImplemented to leave it to the plain definition."""


_backend: ContextVar[Backend | None] = ContextVar("regard_backend", default=None)
_inside = ContextVar("regard_inside_op", default=False)


class MethodBackend:
    """A backend with a method for each op that it covers."""

    def run(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        token = _inside.set(True)
        try:
            return getattr(self, name)(*arguments, **keywords) if hasattr(self, name) else NotImplemented
        finally:
            _inside.reset(token)


def is_inside_op() -> bool:
    """Whether tensor work is now a backend's own, and not the model's."""
    return _inside.get()


@contextlib.contextmanager
def using(backend: Backend | None) -> Iterator[None]:
    """Sends this thread's ops to a backend, in the way that `torch.no_grad` switches gradients off."""
    token = _backend.set(backend)
    try:
        yield
    finally:
        _backend.reset(token)


def has_backend() -> bool:
    return _backend.get() is not None


def op[**Arguments, Result](plain: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(plain)
    def dispatch(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        backend = _backend.get()
        result: Result = NotImplemented if backend is None else backend.run(plain.__name__, arguments, keywords)
        return plain(*arguments, **keywords) if result is NotImplemented else result

    return dispatch


def plain[**Arguments, Result](operation: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """An op's definition, whatever the backend."""
    definition: Callable[Arguments, Result] = inspect.unwrap(operation)
    return definition
