"""Any other causal language model: transformers' own, behind the two things that the core asks of a GPT.

The library gives the hidden states and keeps the cache. The draw from each completion's seed, the slots and the chunked
head are those of model.py. Each sequence has a row of its own: in one packed row, a convolution, a recurrent state or a
sliding window would run from one sequence into the next, without an error.
"""

import copy
import inspect
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import model as gpt
from model import GPT, GPTConfig, Linear, Name, Sample, Sampling, Slots, Targets
from plain_grpo import console
from plain_grpo.engine import extend
from plain_grpo.engine.rounding import check_fits
from plain_grpo.errors import UserError
from plain_grpo.files import read_json

PREFIX = "library."  # of a weight's name here, before the library's name for it
_CAUSAL = re.compile("CausalLM|LMHead|ConditionalGeneration|MultimodalLM")
_MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")  # PEFT refuses an adapter on their out_proj
_NO_LIMIT = 2**20  # as the context of a model that has no positions
_source_of: Callable[[type], str] = cache(inspect.getsource)


@dataclass(frozen=True)
class LibraryConfig(GPTConfig):
    """The sizes serve the memory plan alone. `kv_heads` is 0, so that the slots hold no cache beside the library's."""

    theirs: Any = field(default=None, compare=False, repr=False)  # the library's config
    cached: int = 0  # numbers in its cache, for each token and layer
    why: str = ""  # our GPT does not run it
    unwrapped: bool = False  # its files hold a class that also takes images, and we run its text-only class
    folder: Path | None = field(default=None, compare=False)  # of those files, once they are opened
    buffers: dict[str, Tensor] = field(default_factory=dict, compare=False, repr=False)  # those of the checkpoint


# ---------------------------------------------------------------------------------------------------------------------
# Loading and saving.


def read_config(folder: Path, why: str) -> LibraryConfig:
    import transformers

    stored, version = read_json(folder / "config.json"), f"transformers {transformers.__version__}"
    kind = stored.get("model_type")
    if stored.get("quantization_config") or (stored.get("text_config") or {}).get("quantization_config"):
        raise UserError(f"{folder} is quantised (its config.json has a quantization_config). Use the full weights.")
    if kind not in transformers.CONFIG_MAPPING:
        if "auto_map" in stored:
            raise UserError(f"{folder} needs remote code, which is never run here: {version} has no {kind} model.")
        raise UserError(f"the model's config.json has model_type = {kind!r}, which {version} does not know.")
    theirs = transformers.AutoConfig.from_pretrained(folder)
    named = stored.get("architectures") or ["CausalLM"]
    text_only = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(theirs), None)
    wrapper: Any = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(theirs), None)
    is_causal = (text_only or wrapper) and any(map(_CAUSAL.search, named))
    if not is_causal or getattr(theirs, "is_encoder_decoder", False):
        raise UserError(f"{folder} is no causal language model: it holds a {stored.get('architectures', [kind])[0]}.")

    text: Any = theirs.get_text_config()
    if getattr(text, "is_heterogeneous", False):  # as in Gemma 4. One layer's sizes will do for a plan
        text = text.per_layer_config[0]

    def size(name: str, otherwise: int) -> int:
        value = getattr(text, name, None) or otherwise
        return max(value) if isinstance(value, list) else value  # some differ by layer

    width, heads, context = text.hidden_size, size("num_attention_heads", 1), size("max_position_embeddings", _NO_LIMIT)
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # past this, a row's positions would depend on its batch's longest row
        context = rope["original_max_position_embeddings"]
    head_dim = size("head_dim", width // heads)
    mlp_width = size("num_experts_per_tok", 1) * size("moe_intermediate_size", size("intermediate_size", 4 * width))
    return LibraryConfig(
        vocab_size=text.vocab_size, n_ids=text.vocab_size, context=context, layers=text.num_hidden_layers, width=width,
        heads=heads, kv_heads=0, head_dim=head_dim, mlp_width=mlp_width, theirs=theirs, why=why,
        unwrapped=bool(wrapper and text_only not in (None, wrapper) and wrapper.__name__ in named),
        cached=2 * size("num_key_value_heads", heads) * head_dim if hasattr(text, "num_attention_heads") else 0,
    )  # fmt: skip


def _auto_class(c: LibraryConfig, whole: bool = False) -> Any:
    """Some models that also take images, such as Ministral 3, have no class among the causal language models."""
    import transformers

    is_listed = type(c.theirs) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if is_listed and not whole else transformers.AutoModelForImageTextToText


def open_weights(folder: Path, c: LibraryConfig, dtype: torch.dtype) -> tuple[LibraryConfig, Iterator]:
    """Only the library knows how its files' tensors become its weights, so it loads them all, in `dtype`."""
    try:
        with _quiet():
            loaded, report = _auto_class(c).from_pretrained(folder, dtype=dtype, output_loading_info=True)
    except (RuntimeError, ValueError, ImportError) as error:
        raise UserError(f"transformers cannot load {folder}: {error}") from error
    if report["missing_keys"]:  # the library would make them up
        raise UserError(f"{folder}: config.json needs {min(report['missing_keys'])}, but it is missing.")
    tied = loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight
    stored = loaded.state_dict()
    buffers = {name: buffer.clone() for name, buffer in loaded.named_buffers() if name in stored}
    weights = ((PREFIX + name, p.detach().float()) for name, p in loaded.named_parameters())
    return replace(c, tied=tied, buffers=buffers, folder=folder), weights


def export(weights: dict[str, Tensor], c: LibraryConfig, folder: Path, dtype: torch.dtype) -> None:
    library = _build(c)
    library.load_state_dict({name.removeprefix(PREFIX): w.to(dtype) for name, w in weights.items()}, False, assign=True)
    library.tie_weights()
    with _quiet():
        if c.unwrapped:  # back into the source's class, beside its vision tower
            text, library = library, _auto_class(c, whole=True).from_pretrained(c.folder, dtype=dtype)
            library.get_decoder().load_state_dict(text.get_decoder().state_dict(), assign=True)
            library.set_output_embeddings(text.get_output_embeddings())
        library.save_pretrained(folder)


def decoder_in_wrapper(c: LibraryConfig) -> str:
    """The wrapper class's name for the module that the text-only class calls `model`."""
    with torch.device("meta"):
        wrapper = _auto_class(c, whole=True).from_config(copy.deepcopy(c.theirs))
    return next(name for name, module in wrapper.named_modules() if module is wrapper.get_decoder())


def can_adapt(model: GPT, name: str) -> bool:
    """An adapter works only where its module is called. Mamba, for one, multiplies by dt_proj.weight itself."""
    if not isinstance(model, LibraryModel):
        return True
    owner, _, name = name.rpartition(".")
    source = _source_of(type(model.get_submodule(owner)))
    is_only_read = f"self.{name}.weight" in source and f"self.{name}(" not in source
    return not is_only_read and not (name == "out_proj" and model.config.theirs.model_type in _MAMBAS)


def _build(c: LibraryConfig) -> Any:
    """Its weights have no memory behind them, but its buffers, such as RoPE's frequencies, have their values."""

    def on_meta(module: nn.Module, name: str, p: nn.Parameter) -> nn.Parameter:
        return p if p.is_meta else nn.Parameter(p.to("meta"))

    theirs = copy.deepcopy(c.theirs)
    if not c.tied:
        theirs.tie_word_embeddings = theirs.get_text_config().tie_word_embeddings = False
    hook: Any = nn.modules.module.register_module_parameter_registration_hook
    with _quiet(), torch.random.fork_rng([]), torch.device("cpu"), hook(on_meta):
        library = _auto_class(c).from_config(theirs, dtype=torch.float32)
    library.load_state_dict(c.buffers, strict=False, assign=True)
    return library.eval().requires_grad_()  # eval: no dropout


@contextmanager
def _quiet() -> Iterator[None]:
    from transformers.utils import logging

    had_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if had_bars:
            logging.enable_progress_bar()


# ---------------------------------------------------------------------------------------------------------------------
# The model.


class AnyShapeLinear(Linear):
    """The library's matrices become model.py's, so that LoRA and prepacking apply to them."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.reshape(-1, self.in_features)).view(*x.shape[:-1], self.out_features)


class CastWhenRead(nn.Module):
    """As in model.py, a weight is cast where it is used, so that fp32 weights and their 16-bit copy compute alike."""

    read_as: torch.dtype

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        return found.to(self.read_as) if isinstance(found, nn.Parameter) else found


def cast_when_read(module: Any, dtype: torch.dtype) -> None:
    """FSDP's weights are of another type, and it casts them itself."""
    if any(type(p) is nn.Parameter and p.dtype != dtype for p in module.parameters(recurse=False)):
        module.read_as = dtype
        extend(module, CastWhenRead)


@dataclass(frozen=True)
class Tail:
    """What a family does to its head's output: Granite and Cohere scale it, and Gemma caps it."""

    scale: float
    cap: float | None = None

    def __call__(self, z: Tensor) -> Tensor:
        z = gpt.scaled(z, self.scale)
        return z if self.cap is None else self.cap * torch.tanh(z / self.cap)


class LibraryModel(GPT):
    config: LibraryConfig
    head_bias: Tensor | None  # as the last pass had it
    has_cache = True  # check_sampler finds out

    def __init__(self, config: LibraryConfig) -> None:
        nn.Module.__init__(self)
        self.config, self.dtype, self.backend = config, torch.float32, "plain"
        self.vocabulary = gpt.Vocabulary(config.n_ids)
        self.library = _build(config)
        self.takes = set(inspect.signature(self.library.forward).parameters)
        is_wrapper = self.library.config.get_text_config() is not self.library.config  # a tower may be the larger
        text = self.library.get_decoder() if is_wrapper else self.library
        lists = [module for module in text.modules() if isinstance(module, nn.ModuleList)]
        # Past torch's __setattr__, which would give each weight a second name.
        vars(self)["blocks"] = max(lists, key=lambda blocks: sum(p.numel() for p in blocks.parameters()))
        for module in self.blocks.modules():
            if type(module) is nn.Linear:
                module.__class__ = AnyShapeLinear

    def to_empty(self, **where: Any) -> "LibraryModel":
        super().to_empty(**where)
        self.library.tie_weights()  # fresh memory has parted them
        for name, module in self.library.named_modules():
            if not name.endswith(".lora"):
                cast_when_read(module, self.dtype)
        return self

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def head_weight(self) -> Tensor:
        return self.library.get_output_embeddings().weight

    def forward(self, inputs: dict, head: Callable | None, readout: Callable) -> Any:  # type: ignore[override]
        """Run the library's model with `head` in place of its own. `readout` runs while FSDP has the head gathered."""
        own = self.library.get_output_embeddings()
        if head:
            own.forward = head
        try:
            return readout(self.library(**inputs))
        finally:
            vars(own).pop("forward", None)

    @cached_property
    def tail(self) -> Tail | None:
        """Measured, by giving the model a head whose output is known. None if it does something else with that."""
        V = len(self.head_weight)
        z = torch.logspace(-10, 20, V, base=2, device=self.device) * (-1) ** torch.arange(V, device=self.device)
        inputs = dict(input_ids=torch.ones(1, 1, dtype=torch.long, device=self.device), use_cache=False)
        with torch.no_grad():
            logits = self(inputs, lambda hidden: z.clone()[None, None], lambda out: out.logits[0, 0].float())
        if isinstance(self.library.get_output_embeddings(), nn.Linear) and logits.shape == z.shape:
            scale = float(logits[0] / z[0])
            for tail in (Tail(scale), Tail(scale, cap=float(logits.abs().max()))):
                if torch.allclose(tail(z), logits, rtol=1e-5, atol=0):
                    return tail
        return None

    def read(self, inputs: dict, places: Any, readout: Callable[[Tensor, Any], Any]) -> Any:
        """readout(the hidden states at `places`, the library's output). Without a known tail it gets the logits."""
        if not self.tail:
            return self(inputs, None, lambda out: readout(out.logits[places].float(), out))
        hidden = []

        def no_head(x: Tensor) -> Tensor:
            hidden.append(x[places])
            bias = self.library.get_output_embeddings().bias
            self.head_bias = None if bias is None else bias.clone()  # FSDP frees its own when this pass ends
            return x.new_zeros(*x.shape[:-1], 1)

        return self(inputs, no_head, lambda out: readout(hidden.pop(), out))

    def logits(self, hidden: Tensor) -> Tensor:
        return super().logits(hidden) if self.tail else hidden  # which are then the logits already

    def head_product(self, hidden: Tensor, weight: Tensor) -> Tensor:
        if not self.tail:
            return hidden.clone()
        z = super().head_product(hidden, weight)
        return self.tail(z if self.head_bias is None else z + self.head_bias)

    def logprobs(
        self, samples: Sequence[Sample], temperature: float = 1.0, with_entropy: bool = False, head: Any = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """As token_logprobs. The padding is on the right, where no token that counts can see it, and needs no mask."""
        if not samples:
            logp, entropy, mask = self.logprobs([Sample([0], [0])], head=head)
            return logp[:0], entropy[:0], mask[:0]
        ids = gpt.pad([np.array(s.prompt_ids + s.ids[:-1]) for s in samples], self.device, np.int64)  # (B, T)
        scored = [
            (row, len(s.prompt_ids) - 1 + t) for row, s in enumerate(samples) for t in gpt.own(s, range(len(s.ids)))
        ]
        places = tuple(torch.tensor(scored).to(self.device).T)
        targets = gpt.targets_of(samples, self, temperature, with_entropy)
        scores = self.read(dict(input_ids=ids, use_cache=False), places, lambda x, _: (head or self.scores)(x, targets))
        return gpt.by_sample(scores, samples)

    def scores(self, hidden: Tensor, t: Targets) -> Tensor:
        """Each target's log-prob and entropy, (tokens, 2), with one chunk of the logits at a time."""
        if self.tail and self.tail.cap is None and self.library.get_output_embeddings().bias is None:
            return gpt.ChunkedHead.apply(gpt.scaled(hidden, self.tail.scale), self.head_weight.to(hidden.dtype), t)

        def of_chunk(hidden: Tensor, rows: slice) -> Tensor:
            return t.scores(self.logits(hidden)[:, : self.config.n_ids] / t.temperature, rows)

        size = math.ceil(gpt.CHUNK / 4 / self.config.vocab_size)  # autograd holds about four tensors of a chunk's size
        chunks = [(part, slice(i * size, (i + 1) * size)) for i, part in enumerate(hidden.split(size))]
        return torch.cat([checkpoint(of_chunk, *chunk, **gpt.RECOMPUTE) for chunk in chunks])

    @torch.inference_mode()
    def generate(  # type: ignore[override]
        self,
        prompts: list[list[int]],
        seeds: list[list[int]],
        sampling: Sampling,
        slots: Slots | None = None,
        decode: Callable = gpt.decode_eagerly,
        ended_rows: Callable = gpt.done_rows,
    ) -> list[list[Sample]]:
        """As model.generate, but in waves: a row can leave the library's cache, and none can join it."""
        names = [(p, g) for p in range(len(prompts)) for g in range(len(seeds[p]))]
        if slots is None:
            slots = gpt.allocate_slots(self, len(names), 0, sampling.max_new_tokens, sampling.top_k)
        samples: dict[Name, Sample] = {}
        for start in range(0, len(names), len(slots.done)):
            running = names[start : start + len(slots.done)]
            rows = list(range(len(running)))
            gpt.admit(slots, rows, [prompts[p] for p, _ in running], [seeds[p][g] for p, g in running], sampling)
            wave = Wave(self, slots, running, prompts)
            while running:
                decode(wave, slots, len(running), sampling)
                if ended := ended_rows(slots, running):
                    of_ended = [running[row] for row in ended]
                    samples.update(
                        zip(of_ended, gpt.collect(slots, ended, [prompts[p] for p, _ in of_ended], sampling))
                    )
                    gpt.close_gaps(slots, running, ended)
        return [[samples[p, g] for g in range(len(seeds[p]))] for p in range(len(prompts))]


class Wave:
    """To decode_step this is the model. It gives each running row's next logits, from the library's cache."""

    backend = "plain"

    def __init__(self, model: LibraryModel, slots: Slots, running: list[Name], prompts: list[list[int]]) -> None:
        self.model, self.slots, self.running, self.prompts = model, slots, running, prompts
        self.vocabulary, self.device = model.vocabulary, model.device
        self.cache_name = min({"cache", "cache_params"} & model.takes, default="past_key_values")  # by family and age
        self.cache: Any = None
        self.cached: dict[tuple[Name, int], int] = {}  # each completion's row in the cache, by its name and length
        self.mask = torch.empty(0)  # (rows, tokens in the cache), with 0 on the padding at the left

    def __call__(self, token: Tensor, length: Tensor, attend: Any) -> Tensor:
        # A row that waits for a tool's reply is left out: a step would change a recurrent state for good.
        rows = [row for row, done in enumerate(self.slots.done[: len(token)].tolist()) if not done]
        names = list(zip(self.running, length.tolist()))
        if not rows:
            return torch.zeros(len(token), self.model.config.vocab_size, device=self.device)
        if not self.model.has_cache:
            logits = self._without_cache(rows)
        elif all(names[row] in self.cached for row in rows):
            rows.sort(key=lambda row: self.cached[names[row]])
            self._keep([self.cached[names[row]] for row in rows])
            self.mask = torch.cat([self.mask, torch.ones_like(self.mask[:, :1])], dim=1)
            logits = self._run(token[rows, None])
        else:
            logits = self._prefill(rows)
        self.cached = {(names[row][0], names[row][1] + 1): i for i, row in enumerate(rows)}
        if rows == list(range(len(token))):
            return logits
        return logits.new_zeros(len(token), logits.shape[1]).index_copy_(0, torch.tensor(rows).to(self.device), logits)

    def _texts(self, rows: list[int]) -> list[tuple[int, ...]]:
        written, counts = self.slots.ids.tolist(), self.slots.count.tolist()
        return [(*self.prompts[self.running[row][0]], *written[row][: counts[row]]) for row in rows]

    def _without_cache(self, rows: list[int]) -> Tensor:
        texts = [np.array(text) for text in self._texts(rows)]
        inputs = dict(input_ids=gpt.pad(texts, self.device, np.int64), use_cache=False)
        last = list(range(len(texts))), [len(text) - 1 for text in texts]
        return self.model.read(inputs, last, lambda x, _: self.model.logits(x))

    def _prefill(self, rows: list[int]) -> Tensor:
        """Compute each distinct text once, from its start: at first the prompts, and later the episodes so far."""
        texts = self._texts(rows)
        distinct = {text: i for i, text in enumerate(dict.fromkeys(texts))}
        on_the_left = partial(gpt.pad, device=self.device, dtype=np.int64)
        self.cache, self.mask = None, on_the_left([np.ones(len(text)) for text in distinct]).flip(1)
        logits = self._run(on_the_left([np.array(text[::-1]) for text in distinct]).flip(1))
        copies = [distinct[text] for text in texts]
        self._keep(copies)
        return logits[copies]

    def _keep(self, rows: list[int]) -> None:
        if rows != list(range(len(self.mask))):
            index = torch.tensor(rows).to(self.device)
            self.cache.reorder_cache(index)
            self.mask = self.mask[index]

    def _run(self, ids: Tensor) -> Tensor:
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        mask = self.mask if self.model.config.cached else self.mask[:, -ids.shape[1] :]  # Mamba keeps no past tokens
        inputs = {"input_ids": ids, "attention_mask": mask, "use_cache": True, self.cache_name: self.cache}
        inputs |= {k: v for k, v in dict(position_ids=positions, logits_to_keep=1).items() if k in self.model.takes}
        last = (slice(None), -1)
        logits, self.cache = self.model.read(inputs, last, lambda x, out: (self.model.logits(x), out[self.cache_name]))
        return logits


# ---------------------------------------------------------------------------------------------------------------------
# At start-up.


def check_sampler(model: LibraryModel) -> None:
    """Unlike the trainer, the sampler pads on the left, copies rows of a cache, and adds a token at a time."""
    kind = f"transformers' {model.config.theirs.model_type} model"
    try:
        _compare_with_the_trainer(model)
    except (torch.OutOfMemoryError, UserError):
        raise
    except Exception as error:  # a family may keep its state outside the cache, or let padding into it
        model.has_cache = False
        try:
            _compare_with_the_trainer(model)
        except ArithmeticError as without_cache:
            raise UserError(f"{kind} cannot be trained here, as it is not causal: {without_cache}.") from error
        console.warn(f"{kind} has no cache that works here ({error!r}), so each token costs a pass over its whole text")
    if not model.tail:
        console.say(f"notice: {kind} changes its logits in a way of its own, so they are not made a chunk at a time")


@torch.no_grad()
def _compare_with_the_trainer(model: LibraryModel) -> None:
    prompts = [[(5 + 7 * i + n) % model.config.n_ids for i in range(n)] for n in (2, 5, 12)]
    samples = [s for group in model.generate(prompts, [[0, 1], [2], [3, 4]], Sampling(5, ())) for s in group]
    check_fits(samples, model.dtype)
    gaps = (model.logprobs(samples)[0].cpu() - gpt.pad([s.logp for s in samples])).abs()  # (5, 5)
    gap = float(gaps.median(1).values.max())  # the median, since rounding can send one token to other experts
    if not gap < (1e-3 if model.dtype == torch.float32 else 0.25):
        raise ArithmeticError(f"it gives other log-probs in sampling than in training, by {gap:.2g}")
