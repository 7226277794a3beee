"""Finding the program in a completion, as chat models write it. It is parsed here, and never run."""

import ast
import builtins
import re
import textwrap
import threading
from dataclasses import dataclass

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
PARSING = threading.Lock()  # Python's parser counts its depth in one variable for all threads
_OPENS_THINKING = (
    r"<(?:seed:)?think(?:ing)?>|<thought>|\[THINK\]|◁think▷|<\|START_THINKING\|>|<\|content_thinking\|>"
    r"|<\|channel>|<\|channel\|>(?:analysis|commentary)(?:<\|message\|>)?"  # Gemma 4's, and gpt-oss's
)
_ENDS_THINKING = re.compile(
    r"</(?:seed:)?think(?:ing)?>|</thought>|\[/THINK\]|◁/think▷|<\|END_THINKING\|>|<\|content_text\|>"
    r"|<channel\|>|<\|channel\|>final(?: ?<\|constrain\|>\w+)?<\|message\|>"
)
_THINKS_ON = re.compile(rf"(?:^[ \t]*|(?<=>)|(?<=assistant))(?:{_OPENS_THINKING})(?s:.*)", re.MULTILINE)
_PROMPT_THINKS = re.compile(rf"(?:{_OPENS_THINKING})(?:thought)?\Z")
_TAG = re.compile(r"^[ \t]*<(?:answer|code|solution)>|</(?:answer|code|solution)>[ \t]*$", re.MULTILINE)
_OPENING = re.compile(r"(?<![`~])(`{3,}+|~{3,}+)[ \t]*+([\w+#-]*+)[^`]*+$")
_PYTHON = ("", "py", "py3", "python", "python3")
_TOP_LEVEL = re.compile(r"[^\s#]")
_LIKE_CODE = re.compile(r"(?:def|async|class|import|from|for|while|if|try|with)\b|@|[\w.,*()\[\] ]+(?::.*)?=|[\w.]+\(")
_UNFENCED = re.compile(r"^(    (?:def|class|import|from) .*(?:\n(?:    .*|$))*)|`(def [^`\n]+)`", re.MULTILINE)
_MAX_PARSES = 200  # for one block, so that a degenerate text does not take quadratic time
_READS = {"input", "stdin", "open", "fileinput"}
_WRITES = {"print", "stdout"}
_OF_EXAMPLES = {"input", "stdin", "argv", "unittest", "doctest", "pytest"}


@dataclass
class Block:
    text: str
    language: str | None  # as its fence names it, or None for what stands between fences


def reply_in(completion: str, prompt: str = "") -> str:
    """What comes after the thinking. If that has not ended, there is none. The prompt may have opened it."""
    *thoughts, reply = _ENDS_THINKING.split(completion.replace("\r\n", "\n"))
    if not thoughts and _PROMPT_THINKS.search(prompt.rstrip()):
        return ""
    return _TAG.sub("", _THINKS_ON.sub("", reply))


def blocks(reply: str) -> list[Block]:
    """The fenced blocks and the text between them, in order. The last fence may be left open."""
    found, fence, margin = [Block("", None)], "", 0
    reply = re.sub(r"```(python|json) ([^`\n]+)```", r"\n```\1\n\2\n```\n", reply)  # a block on one line
    for line in reply.split("\n"):
        indent = len(line) - len(line.lstrip())
        if not fence and (opening := _OPENING.search(line)):
            found[-1].text += line[: opening.start()]
            found.append(Block("", opening[2].lower()))
            fence, margin = opening[1], indent
        elif fence and line.lstrip().startswith(fence) and indent < margin + 4:  # a deeper one is in a docstring
            found.append(Block("", None))
            fence = ""
        elif fence and line.rstrip().endswith(fence) and line.strip() != fence and not _OPENING.match(line.lstrip()):
            found[-1].text += line[min(margin, indent) :].rstrip().removesuffix(fence)
            found.append(Block("", None))
            fence = ""
        else:
            found[-1].text += line[min(margin, indent) if fence else 0 :] + "\n"
    return found


def parse(text: str) -> list[ast.stmt] | int:
    """Its statements or, if it is not Python, the index of the line at fault."""
    try:
        compile(text, "solution", "exec")  # which also refuses a `return` outside a function
        return ast.parse(text).body
    except SyntaxError as error:
        return (error.lineno or 1) - 1
    except (ValueError, RecursionError, MemoryError):
        return 0


def statements(text: str) -> list[ast.stmt]:
    """The top-level statements that are whole and valid. Prose before, between and behind them is left out."""
    lines = textwrap.dedent(text).split("\n")
    tops = [i for i, line in enumerate(lines) if _TOP_LEVEL.match(line)]
    found: list[ast.stmt] = []
    start, end = 0, len(lines)
    for _ in range(_MAX_PARSES):
        parsed = parse("\n".join(lines[start:end]))
        if isinstance(parsed, list):
            found += parsed
            start = end
        else:  # try again without the statement that holds the fault
            end = max((i for i in tops if i <= min(start + parsed, end - 1)), default=start)
            if end > start:
                continue
        start, end = next((i for i in tops if i > start and _LIKE_CODE.match(lines[i])), len(lines)), len(lines)
        if start == end:
            break
    return [statement for statement in found if not _does_nothing(statement)]


def _does_nothing(statement: ast.stmt) -> bool:
    """As a line of output or of prose that happens to be Python: `[1, 2]`, `Done`, `Output: 3`."""
    if isinstance(statement, ast.Expr):
        return not any(isinstance(node, ast.Call) for node in ast.walk(statement))
    return isinstance(statement, ast.Pass) or (isinstance(statement, ast.AnnAssign) and statement.value is None)


def python_blocks(reply: str) -> list[list[ast.stmt]]:
    """Beside fenced code, the text between the fences counts only where it defines something."""
    reply = re.sub(r"\A (?=\S)", "", reply)  # a first token often starts with a space
    if isinstance(parse(reply), list):
        return [statements(reply)]
    parsed = [(block, statements(block.text)) for block in blocks(reply) if block.language in (None, *_PYTHON)]
    fenced = any(body for block, body in parsed if block.language is not None)
    bodies = [body for block, body in parsed if block.language is not None or not fenced or defined(body)]
    if any(bodies):
        return bodies
    prose = "".join(block.text for block, _ in parsed if block.language is None)  # it may hold code, indented or inline
    return [statements(indented or inline) for indented, inline in _UNFENCED.findall(prose)]


def looks_like_code(reply: str) -> bool:
    return bool(re.search(r"```py|^[ \t]*def \w+\(", reply, re.MULTILINE))


def defined(body: list[ast.stmt]) -> set[str]:
    return {statement.name for statement in body if isinstance(statement, DEFINITIONS)}


def mentioned(*trees: ast.AST) -> set[str]:
    nodes = [node for tree in trees for node in ast.walk(tree)]
    return {n.id for n in nodes if isinstance(n, ast.Name)} | {n.attr for n in nodes if isinstance(n, ast.Attribute)}


def is_stub(statement: ast.stmt) -> bool:
    """A function that is left to be written."""
    return isinstance(statement, ast.FunctionDef) and all(map(_does_nothing, statement.body))


def declared(tree: ast.AST) -> set[str]:
    """The names that it defines or imports."""
    nodes = list(ast.walk(tree))
    imported = {node.asname or node.name.partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
    return imported | {node.name for node in nodes if isinstance(node, (*DEFINITIONS, ast.ExceptHandler)) and node.name}


def bound(tree: ast.AST) -> set[str]:
    """The names that it defines, imports or assigns to, or to a part of."""
    names = declared(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            while isinstance(node, ast.Attribute | ast.Subscript):
                node = node.value
            names |= {node.id} if isinstance(node, ast.Name) else set()
    return names


def free(tree: ast.AST) -> set[str]:
    """The names that it takes from outside."""
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    own = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    own |= {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    return {node.id for node in names} - own


def script(reply: str) -> list[ast.stmt]:
    """For standard input and output: the last block that reads and prints, or else all blocks in a row."""
    bodies: list[list[ast.stmt]] = []
    written: list[set[str]] = []
    for body in python_blocks(reply):
        if not any(lines >= set(map(ast.dump, body)) for lines in written):  # an explanation may quote earlier lines
            bodies.append(body)
            written.append({ast.dump(node) for s in body for node in ast.walk(s) if isinstance(node, ast.stmt)})
    whole = [i for i, body in enumerate(bodies) if mentioned(*body) & _READS and mentioned(*body) & _WRITES]
    if not whole:
        return [statement for body in bodies for statement in body]
    last, declarations = whole[-1], (*DEFINITIONS, ast.Import, ast.ImportFrom)
    before = [s for body in bodies[:last] for s in body if isinstance(s, declarations) or _is_constant(s)]
    called_later = all(isinstance(s, declarations) or _is_constant(s) for s in bodies[last])
    return before + [s for body in bodies[last : None if called_later else last + 1] for s in body]


def _is_constant(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Assign) and not mentioned(statement.value)


def functions(reply: str, head: str = "", entry_point: str = "") -> list[ast.stmt]:
    """For tests that call it: all blocks in a row, so a later definition replaces an earlier one.

    `head` is the start of the program, which the reply may repeat or only continue.
    """
    body = [statement for block in python_blocks(reply) for statement in block]
    # An explanation may quote the first lines of a function, and those must not replace the whole.
    written = defined([statement for statement in body if _returns(statement)])
    body = [s for s in body if not isinstance(s, ast.FunctionDef) or _returns(s) or s.name not in written]
    if head and entry_point not in written and (continued := _continued(reply, head, entry_point)):
        return [s for s in body if isinstance(s, (*DEFINITIONS, ast.Import, ast.ImportFrom))] + continued
    return statements(head) + body if body else []


def _returns(function: ast.stmt) -> bool:
    """Whether it gives a result itself, and not only a function inside it."""
    own = [part for part in ast.iter_child_nodes(function) if not isinstance(part, DEFINITIONS)]
    return any(isinstance(node, ast.Return | ast.Yield | ast.YieldFrom) for part in own for node in ast.walk(part))


def _continued(reply: str, head: str, entry_point: str) -> list[ast.stmt]:
    for block in blocks(reply):
        text = block.text.lstrip("\n")
        if not text[:1].isspace() and f"def {entry_point}(" in text:
            continue  # it repeats the head
        indented = re.search(r"^[ \t]+\S", text, re.MULTILINE)
        readings = [text[indented.start() :]] if indented else []
        if not text[:1].isspace():  # it may have lost the indentation of all its lines, or of the first
            readings = [textwrap.indent(text, "    "), "    " + text, *readings]
        for reading in readings:
            body = statements(f"{head.rstrip()}\n{reading}")
            if any(defined([s]) == {entry_point} and _returns(s) for s in body):
                return body
    return []


def without_examples(body: list[ast.stmt], tested: set[str]) -> list[tuple[ast.stmt, bool]]:
    """Leave out what tries the `tested` names or reads input, unless the definitions need its result.

    Each statement comes with whether it stands behind a tested definition, where it may be the rest of an example.
    """
    definitions = [statement for statement in body if isinstance(statement, DEFINITIONS)]
    own = defined(body) & tested
    signs = _OF_EXAMPLES | own
    signs |= defined([d for d in definitions if mentioned(d) & signs])  # such as a main()
    needed = tested.union(*map(free, definitions))
    first = next((i for i, statement in enumerate(body) if bound(statement) & tested), len(body))
    library = set(dir(builtins)).union(*(bound(s) for s in body if isinstance(s, ast.Import | ast.ImportFrom)))
    calls = [node for d in definitions for node in ast.walk(d) if isinstance(node, ast.Call)]
    borrowed = (library & mentioned(*(call.func for call in calls)) | own) - (tested - own)
    kept = []
    for i, statement in reversed(list(enumerate(body))):
        if isinstance(statement, ast.ImportFrom) and i > first and bound(statement) <= own:
            continue  # from my_file import the_function
        if i > first and _spoils(statement, borrowed, own):
            continue
        if not isinstance(statement, DEFINITIONS):
            if bound(statement) & needed:
                needed |= mentioned(statement)
            elif mentioned(statement) & signs:
                continue
        kept.append((statement, i > first))
    return kept[::-1]


def _spoils(statement: ast.stmt, functions: set[str], own: set[str]) -> bool:
    """Whether an example takes the name of a function that is still needed: `area = area(3)`, or `sum = total(xs)`."""
    if not isinstance(statement, ast.Assign) or isinstance(statement.value, ast.Lambda):
        return False
    taken = functions.intersection(set().union(*map(bound, statement.targets)))
    is_a_result = isinstance(statement.value, ast.Call) and mentioned(statement.value.func) & own
    return bool(taken - own or (taken and is_a_result))  # `fib = cache(fib)` stays
