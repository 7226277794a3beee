"""How a row's tests and the model's program, which are two processes, call each other's functions.

Numbers, texts and containers cross as copies, and what a call does to its arguments is copied back. Any other object
stays where it is, and the other side gets a Handle of it. So no code of the program's ever runs beside the tests.

This runs inside the sandbox, so it imports nothing of ours.
"""

import builtins
import marshal
import operator
import os
import sys
from collections.abc import Callable, Collection
from importlib import import_module
from types import CodeType, FrameType, TracebackType
from typing import Any

SCALARS = {type(None), bool, int, float, complex, str, bytes}
MUTABLE = {"builtins.list", "builtins.set", "builtins.dict", "builtins.bytearray"}
MUTABLE |= {"collections.deque", "collections.Counter", "collections.OrderedDict", "collections.defaultdict"}
FROZEN = {"builtins.tuple", "builtins.frozenset"}
# These are made again from the arguments that their __reduce__ gives.
VALUES = {"builtins.range", "builtins.slice", "decimal.Decimal", "fractions.Fraction", "pathlib.PosixPath"}
VALUES |= {f"datetime.{name}" for name in ("date", "time", "datetime", "timedelta", "timezone")}
LAYOUT = {"deque": "maxlen", "defaultdict": "default_factory"}  # what they have beside their items


def name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def plain(value: Any) -> Any:
    """What an object is without its own methods: a namedtuple as a tuple, a subclass of int as an int."""
    kind: Any
    for kind in (int, float, bytes, list, tuple, set, frozenset, dict):
        if isinstance(value, kind):
            return kind(value)
    if isinstance(value, str):
        return "".join(value)
    if name_of(type(value)) in ("builtins.dict_keys", "builtins.dict_items"):
        return set(value)
    return plain(value.data) if hasattr(value, "data") and "collections.User" in str(type(value).__mro__) else None


# What one side may ask the other to do with one of its objects. The second kind takes two of them.
ALONE: dict[str, Callable] = dict(
    call=lambda function, *args, **keywords: function(*args, **keywords), getattr=getattr, setattr=setattr,
    delattr=delattr, getitem=operator.getitem, setitem=operator.setitem, delitem=operator.delitem, len=len, iter=iter,
    next=next, reversed=reversed, bool=bool, str=str, repr=repr, int=int, float=float, abs=abs, neg=operator.neg,
    enter=lambda value: value.__enter__(), exit=lambda value, kind, error, _: value.__exit__(kind, error, None),
    instancecheck=lambda kind, value: isinstance(value, kind),
)  # fmt: skip
PAIRED = "eq ne lt le gt ge add sub mul truediv floordiv mod pow matmul and or xor".split()  # noqa: SIM905
ACTIONS = ALONE | {name: getattr(operator, f"__{name}__") for name in PAIRED} | dict(plain=plain, hash=hash)
ACTIONS["await"] = lambda coroutine: import_module("asyncio").run(coroutine)


class Handle:
    """An object of the other process. Its methods are added below."""

    __slots__ = ("_ask",)

    def __hash__(self) -> int:
        value = self._ask("plain", self)  # type: ignore[attr-defined]
        return self._ask("hash", self) if value is None else hash(value)  # type: ignore[attr-defined]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For isinstance(result, tuple)."""
        value = self._ask("plain", self)  # type: ignore[attr-defined]
        return Handle if value is None else type(value)


def _alone(action: str) -> Callable:
    def method(self: Any, /, *args: Any, **keywords: Any) -> Any:
        return self._ask(action, self, *args, **keywords)

    return method


def _paired(action: str, reflected: bool) -> Callable:
    """An object is never told what it is compared with or taken from, so it cannot claim to be just that."""

    def method(self: Any, other: Any) -> Any:
        order = -1 if reflected else 1
        if type(other) is Handle or action == "mul":  # as in Vector(1, 2) * 3
            return self._ask(action, *(self, other)[::order])
        value = self._ask("plain", self)
        return NotImplemented if value is None else ACTIONS[action](*(value, other)[::order])

    return method


for _name in ALONE:
    setattr(Handle, f"__{_name}__", _alone(_name))
for _name in PAIRED:
    setattr(Handle, f"__{_name}__", _paired(_name, reflected=False))
    setattr(Handle, f"__r{_name}__", _paired(_name, reflected=True))


class Channel:
    """One end. `classes` gives the classes that both sides define, whose objects cross as copies too."""

    def __init__(self, fds: tuple[int, int], names: dict, classes: Collection[str], guarded: bool) -> None:
        self.incoming, self.outgoing = open(fds[0], "rb"), open(fds[1], "wb")  # noqa: SIM115
        self.names, self.classes = names, classes
        self.guarded = guarded  # the tests' end, which shows no insides of its objects: the answers are among them
        self.lock = import_module("_thread").RLock()
        self.mine: dict[int, Any] = {}  # the objects that the other side has handles of, by their ids
        self.theirs: dict[int, Any] = {}  # and what stands for its objects here
        self.numbers: dict[int, int] = {}  # from the id of such a stand-in to its number

    def ask(self, action: str, /, *args: Any, **keywords: Any) -> Any:
        """Have the other side do one of ACTIONS. Until it has, it may ask things of this side."""
        with self.lock:
            copied: list = []
            self.send(action, (args, keywords), copied)
            while (message := self.receive())[0] in ACTIONS:
                self.answer(message)
            result = self.unpack(message, copied)
        if message[0] == "raised":
            raise result
        return result

    def answer(self, message: tuple) -> None:
        action, copied = message[0], list[Any]()
        args, keywords = self.unpack(message, copied)
        try:
            if self.guarded and action.endswith("attr") and args[1].startswith("_") and args[1] != "__name__":
                raise AttributeError(args[1])
            word, result = "returned", ACTIONS[action](*args, **keywords)
        except Exception as error:
            word, result = "raised", error
        self.send(word, result, copied)

    def receive(self) -> tuple:
        size = int.from_bytes(self.incoming.read(8))
        if not size:  # the other side has ended, and no `except` of the tests may hide that
            os._exit(1)
        return marshal.loads(self.incoming.read(size))

    def send(self, word: str, value: Any, copied: list) -> None:
        """`copied` has the mutable objects of one call. The reply holds them again, as they have become."""
        known = len(copied)
        places = {id(item): place for place, item in enumerate(copied)}

        def pack(value: Any) -> Any:
            kind = type(value)
            if kind in SCALARS:
                return value
            if name_of(kind) in MUTABLE or self.is_shared(kind):
                if id(value) not in places:
                    places[id(value)] = len(copied)
                    copied.append(value)
                return "place", places[id(value)]
            tag, *parts = self.describe(value)
            return tag, *map(pack, parts)

        packed, contents, kinds = pack(value), [], []
        for place, item in enumerate(copied):  # it grows meanwhile, so a long linked list takes no recursion
            kind = type(item)
            items = vars(item) if self.is_shared(kind) else item
            flat = [part for pair in items.items() for part in pair] if isinstance(items, dict) else items
            contents.append([part if type(part) in SCALARS else pack(part) for part in flat])
            if place >= known:
                kinds.append((pack(kind), pack(getattr(item, LAYOUT.get(kind.__name__, ""), None))))
        data = marshal.dumps((word, packed, kinds, contents))
        self.outgoing.write(len(data).to_bytes(8) + data)
        self.outgoing.flush()

    def unpack(self, message: tuple, copied: list) -> Any:
        def read(packed: Any) -> Any:
            if type(packed) in SCALARS:
                return packed
            return copied[packed[1]] if packed[0] == "place" else self.build(packed[0], *map(read, packed[1:]))

        _, value, kinds, contents = message
        for packed, layout in kinds:
            kind = read(packed)
            assert name_of(kind) in MUTABLE or self.is_shared(kind)
            made = object.__new__(kind) if self.is_shared(kind) else kind()
            copied.append(kind((), read(layout)) if kind.__name__ == "deque" else made)
        for place in reversed(range(len(copied))):  # inner ones first, since a set hashes its members
            item, parts = copied[place], [read(part) for part in contents[place]]
            items = vars(item) if self.is_shared(type(item)) else item
            items.clear()
            if isinstance(items, dict):
                for key, entry in zip(parts[::2], parts[1::2]):
                    items[key] = entry
            else:
                (items.update if isinstance(items, set) else items.extend)(parts)
        for item, (_, layout) in zip(copied[len(copied) - len(kinds) :], kinds):
            if name_of(type(item)) == "collections.defaultdict":
                item.default_factory = read(layout)
        return read(value)

    def is_shared(self, kind: type) -> bool:
        is_simple = kind.__dictoffset__ and kind.__new__ is object.__new__  # all that it holds is in its __dict__
        return kind.__name__ in self.classes and self.names.get(kind.__name__) is kind and bool(is_simple)

    def describe(self, value: Any) -> tuple:
        """Any value but a scalar or a mutable container, as a tag and its parts. `build` is the way back."""
        kind, name = type(value), name_of(type(value))
        if id(value) in self.numbers:
            return "yours", self.numbers[id(value)]
        if name in FROZEN:
            return name, *value
        if name in VALUES:
            return name, *value.__reduce__()[1]
        if name == "numpy.ndarray":
            return "array", tuple(value.ravel().tolist()), str(value.dtype), value.shape
        if "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].generic):
            return "same", value.item()  # type: ignore[attr-defined]
        if issubclass(kind, BaseException):
            return "error", kind, value.args, tuple(vars(value).items())
        if kind in (FrameType, TracebackType, CodeType):  # these lead to all that a process holds
            return "same", None
        self.mine[id(value)] = value
        if not issubclass(kind, type):
            return "coroutine" if name == "builtins.coroutine" else "handle", id(value)
        if self.is_shared(value):
            return "shared class", value.__name__
        if issubclass(value, Exception):
            bases = [base for base in value.__bases__ if issubclass(base, Exception)]
            return "error class", id(value), value.__module__, value.__name__, *bases
        is_known = name_of(value) in MUTABLE | VALUES or getattr(builtins, value.__name__, None) is value
        return ("class", name_of(value)) if is_known else ("handle", id(value))

    def build(self, tag: str, *parts: Any) -> Any:
        """The other side is not trusted, so this makes only what `describe` could have meant."""
        if tag in FROZEN:
            return self.build("class", tag)(parts)
        if tag in VALUES:
            return self.build("class", tag)(*parts)
        if tag == "class":
            module, _, name = parts[0].partition(".")
            assert parts[0] in MUTABLE | VALUES or (module == "builtins" and isinstance(getattr(builtins, name), type))
            return getattr(import_module(module), name)
        if tag == "shared class":
            assert parts[0] in self.classes
            return self.names[parts[0]]
        if tag == "array":
            return import_module("numpy").fromiter(parts[0], parts[1]).reshape(parts[2])
        if tag == "error":
            assert issubclass(parts[0], Exception)
            error = parts[0].__new__(parts[0])
            error.args = parts[1]
            vars(error).update(parts[2])
            return error
        if tag == "coroutine":

            async def later() -> Any:
                return self.ask("await", self.build("handle", *parts))

            return later()
        if tag in ("handle", "error class"):
            if parts[0] not in self.theirs:
                self.theirs[parts[0]] = self.stand_in(*parts)
            return self.theirs[parts[0]]
        return self.mine[parts[0]] if tag == "yours" else parts[0]

    def stand_in(self, number: int, module: str = "", name: str = "", *bases: type) -> Any:
        """A Handle or, since `except` takes no handle, a class of exceptions: a library's own, or one like theirs."""
        if not name:
            made: Any = Handle()
            object.__setattr__(made, "_ask", self.ask)
        else:
            made = getattr(sys.modules.get(module), "__dict__", {}).get(name)
            if isinstance(made, type) and issubclass(made, Exception) and "unittest" not in made.__module__:  # SkipTest
                return made
            made = type(name, bases, {})
        self.numbers[id(made)] = number
        return made
