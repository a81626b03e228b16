"""What a decorator's wrapper does with the function that it wraps, read from the wrapper's source.

`functools.wraps` gives a wrapper the signature of the wrapped function, even if the wrapper supplies some of
those arguments itself, as in `return f(connect(), *args, **kwargs)`. dibs checks a task's arguments when it
is enqueued, so it needs to know which ones the caller really passes. Calling the wrapper to find out would
have effects, so `Wrapper` looks for the usual patterns in its syntax tree instead. `callables.py` combines
the answers, and tests/app/handler_styles.py has an example of each pattern.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeVar

# A wrapper that calls one of these runs a coroutine to its end, and so needs a thread.
_COROUTINE_RUNNERS = {"run", "run_until_complete", "run_coroutine_threadsafe", "async_to_sync", "AsyncToSync"}
# These call a function with the arguments that follow it, or return one that does.
_INDIRECT_CALLERS = {"to_thread", "run_in_executor", "submit", "partial", "async_to_sync", "sync_to_async"}
_Def = ast.FunctionDef | ast.AsyncFunctionDef
Node = TypeVar("Node", bound=ast.AST)


class InnerCall(NamedTuple):
    """One place where the wrapper calls the wrapped function, with the arguments that it adds there."""

    node: ast.Call
    leading: list[ast.expr]  # These positional arguments come before `*args`.
    trailing: list[ast.expr]  # These come after it.
    keywords: set[str]
    changes_args: bool = False  # It passes on something that it has made from `*args`, such as `*args[1:]`.

    def supplies(self, positional: list[str]) -> set[str]:
        """Return the parameters that the wrapper fills, given the wrapped function's positional ones."""
        last = positional[len(positional) - len(self.trailing) :]
        return {*positional[: len(self.leading)], *last, *self.keywords}


@functools.lru_cache(maxsize=1024)
def _parse(code: CodeType, filename: str) -> _Def | None:
    """Return the function's syntax tree, or None if it has no source.

    `filename` is only part of the cache key, because code objects from different files can compare equal.
    """
    try:
        source = inspect.getsource(code)
        tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, SyntaxError, IndexError):
        return None
    for node in ast.walk(tree):
        if isinstance(node, _Def) and node.name == code.co_name:
            return node
        if isinstance(node, ast.Lambda) and code.co_name == "<lambda>":
            return ast.FunctionDef("<lambda>", node.args, [ast.Return(node.body)], [], None, None)  # type: ignore[call-overload,unused-ignore]
    return None


class Wrapper:
    """Answers questions about one wrapper. One that has no source is assumed to pass everything on."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapped = wrapper.__wrapped__
        self.function = wrapper if type(wrapper) is FunctionType else type(wrapper).__call__
        self._values = _closure(self.function)  # These are the values of the names in the source.
        self._nodes: list[ast.AST] = []
        self._tree = None
        self._args = self._kwargs = ""
        if type(self.function) is FunctionType:
            code = self.function.__code__
            self._tree = _parse(code, code.co_filename)
            if self.function is not wrapper and code.co_argcount:
                self._values[code.co_varnames[0]] = wrapper  # This is the `self` of a `__call__` method.
        if self._tree:
            self._nodes = [node for statement in self._tree.body for node in ast.walk(statement)]
            self._args = getattr(self._tree.args.vararg, "arg", "")
            self._kwargs = getattr(self._tree.args.kwarg, "arg", "")
        self.inner_calls = list(filter(None, map(self._inner_call, self._all(ast.Call))))

    def _all(self, kind: type[Node]) -> list[Node]:
        return [node for node in self._nodes if isinstance(node, kind)]

    def _value(self, node: ast.AST | None) -> Any:
        """Return the value of a constant, a closure variable or an attribute of one, and otherwise None."""
        if isinstance(node, ast.Attribute) and (owner := self._value(node.value)) is not None:
            return inspect.getattr_static(owner, node.attr, None)
        if isinstance(node, ast.Name):
            return self._values.get(node.id)
        return node.value if isinstance(node, ast.Constant) else None

    def _inner_call(self, call: ast.Call) -> InnerCall | None:
        given = self._arguments_to_wrapped(call)
        if given is None:
            return None
        given = [item for node in given for item in self._spread(node)]
        stars = [i for i, node in enumerate(given) if isinstance(node, ast.Starred)]
        # An argument counts as supplied by the wrapper only if it is passed beside the caller's arguments.
        # One that is passed in place of them, as in `f(args[0] + 1)`, still has to come from the caller.
        if self._args:
            only_adds = [is_name(getattr(given[i], "value", given[i]), self._args) for i in stars] == [True]
        else:
            only_adds = not any(is_name(part, self._kwargs) for node in given for part in ast.walk(node))
        keywords = {keyword.arg for keyword in call.keywords if keyword.arg}
        if self._kwargs and not any(is_name(keyword.value, self._kwargs) for keyword in call.keywords):
            keywords = set()
        if not only_adds:
            return InnerCall(
                call, leading=[], trailing=[], keywords=keywords, changes_args=bool(stars and self._args)
            )
        star = stars[0] if stars else len(given)
        return InnerCall(call, leading=given[:star], trailing=given[star + 1 :], keywords=keywords)

    def _arguments_to_wrapped(self, call: ast.Call) -> list[ast.expr] | None:
        """Return the positional arguments if this is `f(...)`, `caller(f, ...)` or `caller(f)(...)`."""
        if self._value(call.func) is self._wrapped:
            return call.args
        caller, given = call, call.args
        if isinstance(call.func, ast.Call):
            caller, given = call.func, [*call.func.args, *call.args]
        for index, node in enumerate(given if _called_name(caller) in _INDIRECT_CALLERS else []):
            if self._value(node) is self._wrapped and (given[index + 1 :] or call.keywords):
                return given[index + 1 :]
        return None

    def _spread(self, argument: ast.expr) -> list[ast.expr]:
        """Expand one argument of a call, so that `*((a,) + b)` and the like become `a, *b`."""
        if not isinstance(argument, ast.Starred):
            return [argument]
        name = getattr(argument.value, "id", "")
        stores = [n for n in self._all(ast.Name) if n.id == name and isinstance(n.ctx, ast.Store)]
        if not stores:
            return _items(argument.value)
        assigned = self._assigned(name)
        # A variable that is assigned more than once could hold anything.
        return _items(assigned[0]) if len(assigned) == len(stores) == 1 else [ast.Starred(ast.Constant(None))]

    def _assigned(self, name: str) -> list[ast.expr]:
        return [n.value for n in self._all(ast.Assign) if is_name(n.targets[0], name)]

    def annotation(self, name: str) -> Any:
        """Return the annotation of a parameter of the wrapper itself, which `functools.wraps` overwrites."""
        for node in ast.walk(self._tree.args) if self._tree else ():
            if isinstance(node, ast.arg) and node.arg == name and node.annotation:
                return ast.unparse(node.annotation)
        return inspect.Parameter.empty

    def _kwargs_calls(self, method: str) -> list[ast.Call]:
        """Return the calls of `kwargs.<method>(...)`."""
        calls = (call for call in self._all(ast.Call) if getattr(call.func, "attr", "") == method)
        return [call for call in calls if is_name(getattr(call.func, "value", call), self._kwargs)]

    def popped_keywords(self) -> dict[str, bool]:
        """Return the keywords that the wrapper pops from `kwargs`, and whether each has a default."""
        pops = [call.args for call in self._kwargs_calls("pop") if call.args]
        return {name: len(given) > 1 for given in pops if isinstance(name := self._value(given[0]), str)}

    def may_supply(self, name: str) -> bool:
        """Whether the wrapper may add this keyword argument. A key that cannot be read may be any name."""
        return any(key == name or not isinstance(key, str) for key in self._added_keys())

    def _added_keys(self) -> Iterator[Any]:
        """Yield each key that the wrapper may add to the caller's keywords, or None for an unknown one."""
        for item in self._all(ast.Subscript):
            if isinstance(item.ctx, ast.Store) and is_name(item.value, self._kwargs):
                yield self._value(item.slice)
        merged = [node.value for node in self._all(ast.AugAssign) if is_name(node.target, self._kwargs)]
        for mapping in (*self._assigned(self._kwargs), *merged):
            yield from self._keys(mapping)
        for call in self._kwargs_calls("setdefault"):
            yield self._value(call.args[0])
        for call in self._kwargs_calls("update"):
            yield from self._keys_of_call(call, call.args)
        for inner in self.inner_calls:
            yield from self._keys_of_call(inner.node, [])

    def _keys_of_call(self, call: ast.Call, mappings: list[ast.expr]) -> Iterator[Any]:
        for mapping in mappings:
            yield from self._keys(mapping)
        for keyword in call.keywords:
            yield from [keyword.arg] if keyword.arg else self._keys(keyword.value)

    def _keys(self, mapping: ast.expr) -> Iterator[Any]:
        if isinstance(mapping, ast.Dict):
            for key, value in zip(mapping.keys, mapping.values, strict=True):
                yield from [self._value(key)] if key else self._keys(value)
        elif isinstance(mapping, ast.BinOp):
            yield from (*self._keys(mapping.left), *self._keys(mapping.right))
        elif isinstance(known := self._value(mapping), Mapping) and known:
            yield from known
        # The caller's own keywords add nothing, whether as `kwargs` or as `signature.bind(...).kwargs`.
        elif not is_name(mapping, self._kwargs) and getattr(mapping, "attr", "") != "kwargs":
            yield None

    def reads_by_position(self) -> bool:
        """Whether the wrapper looks for arguments in `*args`, and never in `**kwargs`."""
        indexed = [node.value for node in self._all(ast.Subscript)]
        unpacked = [node.value for node in self._all(ast.Assign) if isinstance(node.targets[0], ast.Tuple)]
        by_name = any(is_name(node, self._kwargs) for node in indexed) or any(self._kwargs_calls("get"))
        by_position = any(is_name(node, self._args) for node in (*indexed, *unpacked))
        return not by_name and (by_position or any(call.changes_args for call in self.inner_calls))

    def runs_coroutine(self) -> bool:
        """Whether the wrapper, or a helper up to two calls below it, runs a coroutine to its end."""
        return _runs_coroutine(self.function, self._values, skip=self._wrapped, depth=2)

    def changes_result(self) -> bool:
        """Whether the wrapper may return something other than what the wrapped function did."""
        values = [value.value if isinstance(value, ast.Await) else value for value in self._returned()]
        unchanged = (isinstance(one, ast.Call) and self._value(one.func) is self._wrapped for one in values)
        return self._tree is not None and not (values and all(unchanged))

    def _returned(self) -> Iterator[ast.AST | None]:
        """Yield what the wrapper returns, with each variable replaced by the values assigned to it."""
        todo: list[ast.AST] = list(self._tree.body) if self._tree else []
        for node in todo:
            if isinstance(node, ast.Return):
                yield from self._assigned(getattr(node.value, "id", "")) or (node.value,)
            elif not isinstance(node, _Def):
                todo += ast.iter_child_nodes(node)


def _runs_coroutine(function: Any, closure: Mapping[str, Any], *, skip: Any, depth: int) -> bool:
    """This goes by the names in the compiled code, so it also works for a function that has no source."""
    if type(function) is not FunctionType:
        return type(function).__name__ in _COROUTINE_RUNNERS
    if inspect.iscoroutinefunction(function):
        return False
    code = function.__code__
    names = {name for one in (code, *code.co_consts) if type(one) is CodeType for name in one.co_names}
    if names & _COROUTINE_RUNNERS:
        return True
    used = [*closure.values(), *(function.__globals__[name] for name in names & function.__globals__.keys())]
    used += [inspect.getattr_static(owner, name, None) for owner in used for name in names]
    helpers = (helper for helper in used if depth and helper is not skip)
    return any(_runs_coroutine(helper, _closure(helper), skip=skip, depth=depth - 1) for helper in helpers)


def _closure(function: Any) -> dict[str, Any]:
    values = {}
    if type(function) is FunctionType:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the variable has no value yet
                values[name] = cell.cell_contents
    return values


def _items(sequence: ast.expr) -> list[ast.expr]:
    """Return the items of a sequence expression. A part whose items are unknown is given starred."""
    if isinstance(sequence, ast.Tuple | ast.List):
        return sequence.elts
    if isinstance(sequence, ast.BinOp):
        return _items(sequence.left) + _items(sequence.right)
    if isinstance(sequence, ast.Call) and _called_name(sequence) in ("tuple", "list") and sequence.args:
        return _items(sequence.args[0])
    return [ast.Starred(sequence)]


def is_name(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _called_name(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")
