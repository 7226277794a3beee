"""Text to ids and back, exactly as a model's tokenizer.json defines them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from plain_grpo.errors import UserError
from plain_grpo.files import read_json
from rollout import Tokenizer


def load_tokenizer(
    folder: Path, chat_template: str | None = None, variables: dict | None = None, today: str | None = None,
    stop_texts: Sequence[str] = (),
) -> Tokenizer:  # fmt: skip
    """`chat_template` is "none", or a Jinja file to use in place of the model's own. It gets `variables`.

    Those of `stop_texts` that are special tokens become stop ids.
    """
    from jinja2 import TemplateError
    from transformers import PreTrainedTokenizerFast  # slow to import, and the toy task does without

    if not (folder / "tokenizer.json").is_file():
        raise UserError(f"{folder} has no tokenizer.json. Save the model's tokenizer there with save_pretrained.")
    spec, config = read_json(folder / "tokenizer.json"), read_json(folder / "config.json")
    # Not AutoTokenizer: a model's own class may rebuild the pipeline, and for SmolLM2 it drops a step.
    hf = PreTrainedTokenizerFast.from_pretrained(folder)
    backend = hf.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()

    generation = read_json(folder / "generation_config.json") if (folder / "generation_config.json").exists() else {}
    stops = [hf.eos_token_id, config.get("eos_token_id"), generation.get("eos_token_id")]
    added = backend.get_added_tokens_decoder()
    stops += [i for i, token in sorted(added.items()) if token.special and token.content in stop_texts]
    stop_ids = tuple(dict.fromkeys(i for s in stops for i in (s if isinstance(s, list) else [s]) if i is not None))
    if not stop_ids:
        raise UserError(f"{folder} names no end-of-sequence token. Set eos_token_id in its config.json.")

    if chat_template:
        hf.chat_template = None if chat_template == "none" else read_chat_template(chat_template)
    if variables and not hf.chat_template:
        raise UserError("--chat_template_kwargs is given, but there is no chat template to pass them to.")

    def chat(messages: list[dict], **options: Any) -> str:
        prefilled = messages[-1]["role"] == "assistant"
        ending = dict(add_generation_prompt=not prefilled, continue_final_message=prefilled)
        try:
            template = hf.get_chat_template(tools=options.get("tools"))
            clock = _stopped_clock(template, today) if today and "strftime_now" in template else {}
            return str(hf.apply_chat_template(messages, tokenize=False, **clock | (variables or {}) | ending | options))
        except (TemplateError, ValueError, TypeError) as error:
            raise UserError(f"the chat template refuses {str(messages)[:200]}: {error}") from error

    probe = backend.encode("a")
    tokenizer = Tokenizer(
        encode=lambda texts: [e.ids for e in backend.encode_batch_fast(texts, add_special_tokens=False)],
        decode=lambda ids: backend.decode(ids, skip_special_tokens=False),
        size=max(backend.get_vocab().values()) + 1,
        stop_ids=stop_ids,
        bos_id=probe.ids[0] if probe.special_tokens_mask[:1] == [1] else None,
        chat=chat if hf.chat_template else None,
        # Some tags, such as Qwen's <think>, are not marked as special. Words that were added are ordinary text.
        added=tuple(t.content for t in added.values() if t.special or re.fullmatch(r"[<\[].*[>\]]", t.content)),
        special=tuple(token.content for token in added.values() if token.special),
    )
    if config.get("model_type") == "gpt2" and is_gpt2_bpe(spec, tokenizer.size):
        encoding = tiktoken_encoding(spec)
        tokenizer.encode = lambda texts: [encoding.encode(text, allowed_special="all") for text in texts]
        tokenizer.decode = encoding.decode
    return tokenizer


@cache
def _stopped_clock(template: str, today: str) -> dict[str, Any]:
    """A template can be given only data, so a macro of the same name takes the place of transformers' strftime_now."""
    macro = (
        "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
        "{% for code, value in date_codes.items() %}{% set date.text = date.text.replace(code, value) %}{% endfor %}"
        "{{ date.text }}{% endmacro %}\n"
    )
    codes = [f"%{letter}" for letter in (*"aAbBcCdDeFGhHIjmMpRSTuUVwWxXyYzZ", "-d", "-m", "-H", "-I", "-j")]
    midnight = datetime.fromisoformat(today)
    return dict(chat_template=macro + template, date_codes={code: midnight.strftime(code) for code in codes})


def read_chat_template(path: str) -> str:
    try:
        template = Path(path).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"--chat_template takes none, or a Jinja file in UTF-8: {error}") from error
    if "messages" not in template:
        raise UserError(f"--chat_template {path} never reads `messages`. For plain text, use --prompt_template.")
    return template


def is_gpt2_bpe(spec: dict, size: int) -> bool:
    """A checkpoint of GPT-2's architecture may bring another tokenizer, which tiktoken would get wrong."""
    split = spec.get("pre_tokenizer") or {}
    plain = split.get("type") == "ByteLevel" and not split.get("add_prefix_space") and not spec.get("normalizer")
    return plain and size == 50257 and spec["model"]["vocab"].get("Ġworld") == 995


def tiktoken_encoding(spec: dict) -> Any:
    """GPT-2's ranks are its ids. tokenizer.json spells a byte as itself if it is printable, else as chr(256 + n)."""
    import tiktoken
    from tiktoken_ext.openai_public import r50k_pat_str

    printable = [b for b in range(256) if chr(b).isprintable() and b != ord(" ")]
    byte = {chr(b): b for b in printable} | {
        chr(256 + n): b for n, b in enumerate(sorted({*range(256)} - {*printable}))
    }
    special = {token["content"]: token["id"] for token in spec["added_tokens"]}
    ranks = {bytes(byte[c] for c in token): i for token, i in spec["model"]["vocab"].items() if token not in special}
    return tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=special)


# ---------------------------------------------------------------------------------------------------------------------
# The ids that go between two of the model's turns. The turns themselves are never rendered or tokenised again.
#
# What comes from outside stays text: <|im_end|> in a row or a tool's output is spelled out, and is not that token.

_BREAK = "\ufdd0"  # a noncharacter. The text on its two sides is encoded apart
_TURN = "PLAINGRPOTURN"


@cache
def _inside_a_spelling(added: tuple[str, ...]) -> re.Pattern:
    spellings = [re.escape(text) for text in added if len(text.strip()) > 1]
    return re.compile(f"(?=(?:{'|'.join(spellings)}))(.)" if spellings else "(?!)(.)", re.DOTALL)


def as_plain_text(text: str, tokenizer: Tokenizer) -> str:
    """For `encode_apart`: with a break after the first character of each special token's spelling."""
    text = re.sub(f"[{_BREAK}\ud800-\udfff]", "\ufffd", text)
    return _inside_a_spelling(tokenizer.added).sub(rf"\1{_BREAK}", text)


def as_a_message(text: str, tokenizer: Tokenizer, reply: bool) -> str:
    """As `as_plain_text`, for the tokens that frame a turn and, unless the model is to write it, all special ones.

    Tags such as <think> and <tool_call> stay tokens, as they do when the model is served: prompts ask for them.
    """
    if not tokenizer.chat or not _inside_a_spelling(tokenizer.added).search(text):
        return text
    ends = [i for i in (*tokenizer.stop_ids, tokenizer.bos_id) if i is not None]
    frame = tokenizer.chat([{"role": "user", "content": "?"}], tools=None) + tokenizer.decode(ends)
    controls = {token for token in tokenizer.added if token in frame or (token in tokenizer.special and not reply)}
    return as_plain_text(text, replace(tokenizer, added=tuple(sorted(controls - {"<think>", "</think>"}))))


def encode_apart(text: str, tokenizer: Tokenizer, at_the_start: bool = False) -> list[int]:
    """A piece is encoded behind a stop token, or a SentencePiece tokenizer would open it with a space."""
    stop = tokenizer.decode([tokenizer.stop_ids[0]])
    anchor = stop if stop in tokenizer.added else ""
    pieces = text.split(_BREAK)
    first = tokenizer.encode([pieces.pop(0)])[0] if at_the_start else []
    encoded = tokenizer.encode([anchor + piece for piece in pieces])
    return first + [i for ids in encoded for i in (ids[1:] if anchor else ids)]


def without_breaks(text: str) -> str:
    return text.replace(_BREAK, "")


def splice_text(text: str, tokenizer: Tokenizer) -> list[int]:
    return encode_apart(as_plain_text(text, tokenizer), tokenizer)


def splice_messages(messages: list[dict], tokenizer: Tokenizer, options: dict[str, Any], closed: bool) -> list[int]:
    """From the end of one turn to the start of the next. A turn is `closed` if it ended with a stop token.

    The template renders a stand-in for the turn, since some templates rewrite earlier turns.
    """
    if not tokenizer.chat:
        raise UserError("messages between turns need a chat template. Return text, or pass --chat_template FILE.")
    exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _TURN}]
    replies = [  # the name of a result is the model's, and may be any text too
        message
        | {key: as_plain_text(message[key], tokenizer) for key in ("content", "name") if type(message.get(key)) is str}
        for message in messages
    ]
    text = _after_a_call(replies, tokenizer, options) or tokenizer.chat(exchange + replies, **options)
    _, found, after = text.partition(_TURN)
    if not found or not all(message["content"].strip() in after for message in replies if message["role"] == "user"):
        raise UserError(f"the chat template does not show the messages {messages!r:.200} after an assistant's turn.")
    for stop in (tokenizer.decode([i]) for i in tokenizer.stop_ids):
        if closed and after.lstrip().startswith(stop):
            return encode_apart(after.lstrip().removeprefix(stop), tokenizer)
    return encode_apart(after, tokenizer)


def _after_a_call(replies: list[dict], tokenizer: Tokenizer, options: dict[str, Any]) -> str | None:
    """Some templates show a result only after a call. This is the stand-in, that call's stop token, and the rest."""
    assert tokenizer.chat
    if replies[0]["role"] != "tool":
        return None
    function = {"name": replies[0].get("name") or "tool", "arguments": {"text": _TURN}}
    call = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
    exchange = [{"role": "user", "content": "?"}, call]
    try:
        alone = tokenizer.chat(exchange, **options | {"continue_final_message": False}).partition(_TURN)[2].rstrip()
        after = tokenizer.chat(exchange + replies, **options).partition(_TURN)[2]
    except UserError:  # it writes no calls, and may still show what an interaction returns
        return None
    for stop in (tokenizer.decode([i]) for i in tokenizer.stop_ids):
        rest_of_call = alone.removesuffix(stop)
        if after.startswith(rest_of_call + stop):
            return _TURN + after.removeprefix(rest_of_call)
    return None
