"""The ids that go between two of the model's turns. The turns themselves are never rendered or tokenised again.

What comes from outside stays text: <|im_end|> in a tool's output is spelled out, and does not become that token.
"""

import re
from functools import cache
from typing import Any

from plain_grpo.base.errors import UserError
from plain_grpo.text.tokenizer import Tokenizer

_BREAK = "\ufdd0"  # a noncharacter. The text on its two sides is encoded apart
_TURN = "PLAINGRPOTURN"


@cache
def _inside_a_spelling(added: tuple[str, ...]) -> re.Pattern:
    spellings = [re.escape(text) for text in added if len(text.strip()) > 1]
    return re.compile(f"(?=(?:{'|'.join(spellings)}))(.)" if spellings else "(?!)(.)", re.DOTALL)


def as_text(text: str, tokenizer: Tokenizer) -> str:
    """For `encode`: with a break after the first character of each special token's spelling."""
    text = re.sub(f"[{_BREAK}\ud800-\udfff]", "\ufffd", text)
    return _inside_a_spelling(tokenizer.added).sub(rf"\1{_BREAK}", text)


def encode(text: str, tokenizer: Tokenizer, at_the_start: bool = False) -> list[int]:
    """A piece is encoded behind a stop token, or a SentencePiece tokenizer would open it with a space."""
    stop = tokenizer.decode([tokenizer.stop_ids[0]])
    anchor = stop if stop in tokenizer.added else ""
    pieces = text.split(_BREAK)
    first = tokenizer.encode([pieces.pop(0)])[0] if at_the_start else []
    encoded = tokenizer.encode([anchor + piece for piece in pieces])
    return first + [i for ids in encoded for i in (ids[1:] if anchor else ids)]


def without_breaks(text: str) -> str:
    return text.replace(_BREAK, "")


def of_text(text: str, tokenizer: Tokenizer) -> list[int]:
    return encode(as_text(text, tokenizer), tokenizer)


def of_messages(messages: list[dict], tokenizer: Tokenizer, options: dict[str, Any], closed: bool) -> list[int]:
    """From the end of one turn to the start of the next. A turn is `closed` if it ended with a stop token.

    The template renders a stand-in for the turn, since some templates rewrite earlier turns.
    """
    if not tokenizer.chat:
        raise UserError("messages between turns need a chat template. Return text, or pass --chat_template FILE.")
    exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _TURN}]
    replies = [message | {"content": as_text(message["content"], tokenizer)} for message in messages]
    _, found, after = tokenizer.chat(exchange + replies, **options).partition(_TURN)
    if not found or not all(message["content"].strip() in after for message in replies if message["role"] == "user"):
        raise UserError(f"the chat template does not show the messages {messages!r:.200} after an assistant's turn.")
    for stop in (tokenizer.decode([i]) for i in tokenizer.stop_ids):
        if closed and after.lstrip().startswith(stop):
            return encode(after.lstrip().removeprefix(stop), tokenizer)
    return encode(after, tokenizer)
