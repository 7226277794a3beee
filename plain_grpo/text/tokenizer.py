"""Text to ids and back, exactly as a checkpoint's tokenizer.json defines them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from plain_grpo.base.errors import UserError
from plain_grpo.base.files import read_json


@dataclass
class Tokenizer:
    encode: Callable[[list[str]], list[list[int]]]  # adds no special token
    decode: Callable[[list[int]], str]  # keeps special tokens, such as <think>; half a character becomes U+FFFD
    size: int
    stop_ids: tuple[int, ...]  # the first is the one to end a turn with
    bos_id: int | None = None  # set if a prompt must start with it
    # The chat template, up to where the assistant starts. Its keywords go to transformers' apply_chat_template.
    chat: Callable[..., str] | None = None
    added: tuple[str, ...] = field(default=(), kw_only=True)  # texts that `encode` always makes one token of


def load_tokenizer(
    folder: Path, chat_template: str | None = None, variables: dict | None = None, today: str | None = None
) -> Tokenizer:
    """`chat_template` is "none", or a Jinja file to use in place of the model's own. It gets `variables`."""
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
        added=tuple(token.content for token in backend.get_added_tokens_decoder().values()),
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
