"""What was scored is what is handed over."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import tiny
import train
from plain_grpo.commands import sample
from plain_grpo.commands.evaluate import evaluate

pytestmark = pytest.mark.filterwarnings("ignore")
WRAPPERS = ["gemma3", "qwen3_5", "mistral3", "qwen3_vl", "llava"]


@pytest.fixture
def flags(text_flags):
    return text_flags | dict(learning_rate=0.01, max_steps=2, eval_size=4, eval_generations=1)


def greedy_answers(model, folder):
    evaluate(dict(model=[model], temperature=0.0, device="cpu", output_dir=folder))
    return [(row["prompt"], row["completion"]) for row in tiny.read_lines(f"{folder}/samples.jsonl")]


def generated(model, folder, prompts, **settings):
    tokenizer, answers = AutoTokenizer.from_pretrained(folder), []
    for prompt in prompts:
        inputs = tokenizer(prompt, return_tensors="pt")
        ids = model.generate(**inputs, **settings)[0, inputs.input_ids.shape[1] :].tolist()
        answers.append((prompt, tokenizer.decode([i for i in ids if i != tiny.EOS])))
    return answers


@pytest.mark.parametrize("kind", ["ours", "the library's", "lora", *WRAPPERS])
def test_plain_generate_on_an_export_gives_the_answers_that_were_scored(kind, flags):
    base = Path("base")
    if kind in WRAPPERS:
        tiny.save_wrapper(base, kind)
    else:
        tiny.save_checkpoint(base, *["gemma2"] * (kind == "the library's"), head_dim=8)
    habits = dict(do_sample=True, temperature=0.7, top_k=20, repetition_penalty=3.0)
    tiny.edit_json(base / "generation_config.json", **habits, _from_model_config=...)
    tiny.train("run", **flags | dict(model="base", max_completion_length=24), lora_rank=2 * (kind == "lora"))
    kept = greedy_answers("run/checkpoint/step-00000002", "scores")
    prompts = [prompt for prompt, _ in kept]
    assert len(kept) == 4 and generated(tiny.as_named("run/model"), "run/model", prompts) == kept
    assert type(tiny.as_named("run/model")) is type(tiny.as_named(base))
    assert generated(tiny.as_named("run/model"), "run/model", prompts, repetition_penalty=3.0) != kept
    if kind == "lora":
        adapted = peft.AutoPeftModelForCausalLM.from_pretrained("run/adapter")
        settings = GenerationConfig.from_pretrained("run/adapter")
        assert generated(adapted, "run/adapter", prompts, generation_config=settings) == kept
        assert greedy_answers("run/adapter", "of_the_adapter") == kept


def test_an_export_samples_as_its_run_evaluated(flags):
    tiny.train("run", **flags, eval_temperature=0.8)
    model, prompt = tiny.theirs("run/model"), torch.tensor([[5, 6]])
    (scores,) = model.generate(prompt, max_new_tokens=1, output_scores=True, return_dict_in_generate=True).scores
    expected = (model(prompt).logits[0, -1, : tiny.N_IDS] / 0.8).softmax(-1)
    tiny.assert_near(scores[0].softmax(-1)[: tiny.N_IDS], expected)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_wrappers_export_has_its_processor_and_its_vision_tower(family, flags):
    base = tiny.save_wrapper(Path("base"), family)
    for name in ("preprocessor_config.json", "processor_config.json"):
        (base / name).write_text('{"image_seq_length": 4}')
    tiny.train("run", **flags | dict(model="base"))
    assert {path.name for path in base.iterdir()} <= set(os.listdir("run/model"))
    before, after = (tiny.as_named(folder).state_dict() for folder in (base, "run/model"))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if "language_model" in name or "lm_head" in name}
    tiny.train("next", **flags | dict(model="run/checkpoint/step-00000002", max_steps=0))
    assert all(torch.equal(w, after[name]) for name, w in tiny.as_named("next/model").state_dict().items())


@pytest.mark.parametrize("family", ["phi3", "llama"])
def test_an_export_asks_for_no_remote_code(family, flags):
    base = tiny.save_checkpoint(Path("base"), family, pad_token_id=tiny.EOS)
    (base / "mine.py").write_text("raise SystemExit('remote code ran')")
    tiny.edit_json(base / "config.json", auto_map=dict(AutoConfig="mine.Config", AutoModelForCausalLM="mine.Model"))
    custom = dict(auto_map=dict(AutoTokenizer=[None, "mine.Tokenizer"]), tokenizer_class="MineTokenizer")
    tiny.edit_json(base / "tokenizer_config.json", **custom)
    run = tiny.train("run", **flags | dict(model="base"))
    assert AutoModelForCausalLM.from_pretrained("run/model", trust_remote_code=True).config.model_type == family
    tokenizer = AutoTokenizer.from_pretrained("run/model", trust_remote_code=True)
    assert [tokenizer.encode("a cab")] == run.env.tokenizer.encode(["a cab"])


def test_an_export_away_from_its_run_is_asked_as_it_was_there(flags):
    templates = dict(prompt_template=tiny.user_file("t.txt", "Q: {question}"), chat_template="none", stop=list("abcde"))
    tiny.train("run", **flags | templates)
    logged = tiny.read_lines("run/eval_samples.jsonl")[-4:]
    shutil.move("run/model", "alone"), shutil.rmtree("run"), os.remove("t.txt")
    answer = sample.load_answerer(dict(model="alone", device="cpu"))
    assert [answer(row["prompt"].removeprefix("Q: "))[0] for row in logged] == [row["completion"] for row in logged]


def test_a_student_stops_where_its_teacher_does(flags):
    teacher = shutil.copytree(flags["model"], Path("teacher"))
    tiny.edit_json(teacher / "generation_config.json", eos_token_id=[tiny.THINK])
    flags |= dict(reference_model="teacher", beta=0.1, max_completion_length=100, num_generations=8)
    completions = train.step(tiny.make_run(**flags)).generated
    assert any(c.ids[-1] == tiny.THINK and c.finished for c in completions)
    assert all(tiny.THINK not in c.ids[:-1] for c in completions)
    for steps in (1, 2):
        tiny.train("run", **flags | dict(max_steps=steps, max_completion_length=4), resume=True)
    assert tiny.theirs("run/model").generation_config.eos_token_id == [tiny.EOS, tiny.THINK]
    assert json.loads(Path("run/checkpoint/step-00000002/state.json").read_text())["settings"]["stop"] == ["<think>"]


@pytest.mark.parametrize("umask, impl", [(0o022, "own"), (0o007, "transformers")])
def test_all_files_follow_the_umask(umask, impl, flags):
    before = os.umask(umask)
    try:
        tiny.train("run", **flags, lora_rank=2, keep_best=True, model_impl=impl)
    finally:
        os.umask(before)
    files = [path for path in Path("run").glob("*/**/*") if path.is_file()]
    assert sum(path.suffix == ".safetensors" for path in files) > 4
    assert {path.stat().st_mode & 0o777 for path in files} == {0o666 & ~umask}


MANY_SHAPES = """
import torch
from plain_grpo import cli
from plain_grpo.run import memory, state
_, device, _ = state.start(cli.resolve(dict(device="cpu", dtype="bfloat16")))
weight, x = torch.ones(64, 64).bfloat16(), torch.ones(1200, 64).bfloat16()
for rows in range(100, 1200):
    x[:rows] @ weight
    if rows in (299, 1199):
        print(memory.measured_peak(device))
"""


@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="oneDNN has no bf16 on this CPU")
def test_memory_stays_flat_however_many_shapes_bf16_meets():
    env = {name: value for name, value in os.environ.items() if not name.endswith("CACHE_CAPACITY")}
    printed = subprocess.run([sys.executable, "-c", MANY_SHAPES], env=env, capture_output=True, check=True).stdout
    early, late = map(float, printed.split()[-2:])
    assert late - early < 20e6


@pytest.mark.parametrize("change", ["edited", "deleted"])
def test_a_change_to_a_templates_file_reaches_neither_the_export_nor_a_later_score(change, flags):
    files = dict(prompt_template=tiny.user_file("t.txt", "OLD {question}"))
    files["chat_template"] = tiny.user_file("c.jinja", "OLD" + tiny.CHAT)

    def meddles(prompts):
        for file in filter(Path.exists, map(Path, files.values())):
            file.unlink() if change == "deleted" else file.write_text(file.read_text().replace("OLD", "NEW"))
        return [0.0] * len(prompts)

    tiny.train("run", **flags | files | dict(reward_funcs=["random", meddles]))
    logged = [(row["prompt"], row["completion"]) for row in tiny.read_lines("run/eval_samples.jsonl")[-4:]]
    assert all(prompt.startswith("OLD[u]OLD ") for prompt, _ in logged)
    assert json.loads(Path("run/model/prompting.json").read_text())["prompt_template"] == "OLD {question}"
    assert Path("run/model/chat_template.jinja").read_text() == "OLD" + tiny.CHAT
    for i, model in enumerate(["run", "run/model", "run/checkpoint/step-00000002"]):
        evaluate(dict(model=[model], temperature=0.0, reward_funcs=["random"], output_dir=f"scores{i}"))
        assert [(row["prompt"], row["completion"]) for row in tiny.read_lines(f"scores{i}/samples.jsonl")] == logged
        question = logged[0][0].removeprefix("OLD[u]OLD ").removesuffix("[a]")
        assert sample.load_answerer(dict(model=model))(question) == [logged[0][1]]


@pytest.mark.parametrize("chat", [tiny.CHAT, "{{ bos_token }}" + tiny.CHAT])
def test_an_exports_chat_template_starts_with_the_bos_that_was_trained_on(chat, flags):
    tiny.save_tokenizer(tiny.save_checkpoint(Path("base")), bos=True, chat=chat)
    (problem, *_) = tiny.train("run", **flags | dict(model="base")).env.test
    messages = [{"role": "user", "content": problem.row["prompt"]}]
    ids = AutoTokenizer.from_pretrained("run/model").apply_chat_template(messages, add_generation_prompt=True)
    assert ids["input_ids"] == problem.ids and problem.ids.count(tiny.BOS) == 1
    assert tiny.make_run(**flags | dict(model="run")).env.test[0].ids == problem.ids


def test_bos_stays_out_of_the_template_where_it_would_change_the_ids(flags):
    tiny.save_tokenizer(base := tiny.save_checkpoint(Path("base")), bos=True)
    marks_the_start = dict(type="Metaspace", replacement="_", prepend_scheme="first", split=False)
    tiny.edit_json(base / "tokenizer.json", pre_tokenizer=marks_the_start)
    ids = tiny.train("run", **flags | dict(model="base")).env.test[0].ids
    assert tiny.make_run(**flags | dict(model="run")).env.test[0].ids == ids
