"""What a decorator's wrapper does with the function that it wraps, read from the wrapper's source.

`functools.wraps` gives a wrapper the signature of the wrapped function, even if the wrapper supplies some of
those arguments itself. Calling the wrapper to find out would have effects, so its source is read instead.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any, NamedTuple

# A wrapper that calls one of these runs a coroutine to its end, and so needs a thread.
_BLOCKING = {"run", "run_until_complete", "run_coroutine_threadsafe", "async_to_sync", "AsyncToSync"}
# These call a function with the arguments that follow it, or return one that does.
_RELAYS = {"to_thread", "run_in_executor", "submit", "partial", "async_to_sync", "sync_to_async"}
_Def = ast.FunctionDef | ast.AsyncFunctionDef


class Forward(NamedTuple):
    """One place where the wrapper calls the wrapped function."""

    call: ast.Call
    leading: list[ast.expr]  # the positional arguments before `*args`
    trailing: list[ast.expr]  # and those after it
    keywords: set[str]
    reworks_args: bool = False  # it passes on something that it has made from `*args`


@functools.lru_cache(maxsize=1024)
def _parse(code: CodeType, filename: str) -> _Def | None:
    """The file is part of the key, since code objects compare equal without regard to theirs."""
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
    """If the source cannot be read, `forwards` is empty, and the wrapper is taken to pass everything on."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapped = wrapper.__wrapped__
        self.function = wrapper if type(wrapper) is FunctionType else type(wrapper).__call__
        self._values = _closure(self.function)  # what the names in the source stand for
        self._nodes: list[ast.AST] = []
        self._tree = None
        self._args = self._kwargs = ""
        if type(self.function) is FunctionType:
            code = self.function.__code__
            self._tree = _parse(code, code.co_filename)
            if self.function is not wrapper and code.co_argcount:
                self._values[code.co_varnames[0]] = wrapper
        if self._tree:
            self._nodes = [node for statement in self._tree.body for node in ast.walk(statement)]
            self._args = getattr(self._tree.args.vararg, "arg", "")
            self._kwargs = getattr(self._tree.args.kwarg, "arg", "")
        self._calls = [node for node in self._nodes if isinstance(node, ast.Call)]
        self.forwards = [forward for call in self._calls if (forward := self._forward(call))]

    def _value(self, node: ast.AST | None) -> Any:
        """The value of a constant, a variable of the closure or an attribute of one; else None."""
        if isinstance(node, ast.Attribute) and (owner := self._value(node.value)) is not None:
            return inspect.getattr_static(owner, node.attr, None)
        if isinstance(node, ast.Name):
            return self._values.get(node.id)
        return node.value if isinstance(node, ast.Constant) else None

    def _forward(self, call: ast.Call) -> Forward | None:
        given = self._arguments_to_wrapped(call)
        if given is None:
            return None
        given = [item for node in given for item in self._spread(node)]
        stars = [i for i, node in enumerate(given) if isinstance(node, ast.Starred)]
        # An argument is the wrapper's own only if it goes beside the caller's, and not in place of one.
        if self._args:
            is_clear = [is_name(getattr(given[i], "value", given[i]), self._args) for i in stars] == [True]
        else:
            is_clear = not any(is_name(part, self._kwargs) for node in given for part in ast.walk(node))
        keywords = {keyword.arg for keyword in call.keywords if keyword.arg}
        if self._kwargs and not any(is_name(keyword.value, self._kwargs) for keyword in call.keywords):
            keywords = set()
        if not is_clear:
            return Forward(call, [], [], keywords, reworks_args=bool(stars and self._args))
        star = stars[0] if stars else len(given)
        return Forward(call, given[:star], given[star + 1 :], keywords)

    def _arguments_to_wrapped(self, call: ast.Call) -> list[ast.expr] | None:
        """The positional arguments, if this is `f(...)`, `relay(f, ...)` or `relay(f)(...)`."""
        if self._value(call.func) is self._wrapped:
            return call.args
        relay, given = call, call.args
        if isinstance(call.func, ast.Call):
            relay, given = call.func, [*call.func.args, *call.args]
        for index, node in enumerate(given if _called_name(relay) in _RELAYS else []):
            if self._value(node) is self._wrapped and (given[index + 1 :] or call.keywords):
                return given[index + 1 :]
        return None

    def _spread(self, argument: ast.expr) -> list[ast.expr]:
        """One argument of a call, with `*((a,) + b)` and the like written out as `a, *b`."""
        if not isinstance(argument, ast.Starred):
            return [argument]
        name = getattr(argument.value, "id", "")
        stores = [
            n for n in self._nodes if is_name(n, name) and isinstance(getattr(n, "ctx", None), ast.Store)
        ]
        if not stores:
            return _items(argument.value)
        assigned = self._assigned(name)
        return _items(assigned[0]) if len(assigned) == len(stores) == 1 else [ast.Starred(ast.Constant(None))]

    def _assigned(self, name: str) -> list[ast.expr]:
        return [n.value for n in self._nodes if isinstance(n, ast.Assign) and is_name(n.targets[0], name)]

    def annotation(self, name: str) -> Any:
        """The annotation of one of the wrapper's own parameters, which `functools.wraps` overwrites."""
        for node in ast.walk(self._tree.args) if self._tree else ():
            if isinstance(node, ast.arg) and node.arg == name and node.annotation:
                return ast.unparse(node.annotation)
        return inspect.Parameter.empty

    def _methods_of_kwargs(self, *names: str) -> Iterator[ast.Call]:
        for call in self._calls:
            method = call.func
            if (
                isinstance(method, ast.Attribute)
                and method.attr in names
                and is_name(method.value, self._kwargs)
            ):
                yield call

    def taken_keywords(self) -> dict[str, bool]:
        """The keywords that the wrapper pops for itself, and whether each has a default."""
        pops = [call.args for call in self._methods_of_kwargs("pop") if call.args]
        return {name: len(given) > 1 for given in pops if isinstance(name := self._value(given[0]), str)}

    def may_supply(self, name: str) -> bool:
        """Whether the wrapper may add this keyword argument. A key that cannot be read may be any name."""
        return any(key == name or not isinstance(key, str) for key in self._added_keys())

    def _added_keys(self) -> Iterator[Any]:
        for node in self._nodes:
            if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
                if is_name(node.value, self._kwargs):
                    yield self._value(node.slice)
            elif isinstance(node, ast.Assign | ast.AugAssign):
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                yield from self._keys(node.value) if is_name(target, self._kwargs) else ()
        for call in self._methods_of_kwargs("setdefault"):
            yield self._value(call.args[0])
        for call in self._methods_of_kwargs("update"):
            yield from self._keys_of_call(call, call.args)
        for forward in self.forwards:
            yield from self._keys_of_call(forward.call, [])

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
        elif (
            not is_name(mapping, self._kwargs) and getattr(mapping, "attr", "") != "kwargs"
        ):  # as Signature.bind gives
            yield None

    def reads_by_position(self) -> bool:
        """Whether the wrapper looks for arguments in `*args`, and never in `**kwargs`."""
        indexed = [node.value for node in self._nodes if isinstance(node, ast.Subscript)]
        unpacked = [
            node.value
            for node in self._nodes
            if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Tuple)
        ]
        by_name = any(is_name(node, self._kwargs) for node in indexed) or any(self._methods_of_kwargs("get"))
        by_position = any(is_name(node, self._args) for node in (*indexed, *unpacked))
        return not by_name and (by_position or any(forward.reworks_args for forward in self.forwards))

    def runs_coroutine(self) -> bool:
        """Whether the wrapper, or a helper that it calls, runs a coroutine to its end."""
        return self._blocks(self.function, self._values, depth=2)

    def _blocks(self, function: Any, closure: Mapping[str, Any], depth: int) -> bool:
        if type(function) is not FunctionType:
            return type(function).__name__ in _BLOCKING
        if inspect.iscoroutinefunction(function):
            return False
        code = function.__code__
        names = {name for one in (code, *code.co_consts) if type(one) is CodeType for name in one.co_names}
        if names & _BLOCKING:
            return True
        used = [
            *closure.values(),
            *(function.__globals__[name] for name in names & function.__globals__.keys()),
        ]
        used += [inspect.getattr_static(owner, name, None) for owner in used for name in names]
        helpers = (helper for helper in used if depth and helper is not self._wrapped)
        return any(self._blocks(helper, _closure(helper), depth - 1) for helper in helpers)

    def changes_result(self) -> bool:
        """Whether the wrapper may return something other than what the wrapped function did."""
        values = [value.value if isinstance(value, ast.Await) else value for value in self._returned()]
        return self._tree is not None and not (values and all(map(self._is_forward, values)))

    def _is_forward(self, node: ast.AST | None) -> bool:
        return isinstance(node, ast.Call) and self._value(node.func) is self._wrapped

    def _returned(self) -> Iterator[ast.AST | None]:
        """What the wrapper returns, with each variable replaced by the values that are assigned to it."""
        todo: list[ast.AST] = list(self._tree.body) if self._tree else []
        for node in todo:
            if isinstance(node, ast.Return):
                yield from self._assigned(getattr(node.value, "id", "")) or (node.value,)
            elif not isinstance(node, _Def):
                todo += ast.iter_child_nodes(node)


def _closure(function: Any) -> dict[str, Any]:
    values = {}
    if type(function) is FunctionType:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the variable has no value yet
                values[name] = cell.cell_contents
    return values


def _items(sequence: ast.expr) -> list[ast.expr]:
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
