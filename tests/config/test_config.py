import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import ROOT, assert_refused

from verigrad.algorithms.registry import BUILT_IN
from verigrad.config.pipelines_file import PipelinesFile
from verigrad.envs.sources.benchmarks import as_benchmarks_are_asked
from verigrad.experiments.plans import settings_class
from verigrad.text.settings import TextPipeline
from verigrad.util.errors import InputError

BASE = """\
pipelines:
  base:
    model:
      name: some/model
    tasks:
      levels: [1, 2]
    training:
      learning_rate: 1e-4 # café
      epochs: 2
  child:
    extends: base
"""
SHIPPED = PipelinesFile(ROOT / "pipelines.yaml", settings_class)


def keys_of(values, outer=""):
    for key, value in values.items():
        yield from keys_of(value, f"{outer}{key}.") if value and isinstance(value, dict) else [f"{outer}{key}"]


KEYS = sorted(
    {
        key
        for name in BUILT_IN
        for key in keys_of(SHIPPED.resolve("quickstart", [f"algorithm.name={name}"]).model_dump())
    }
)


ARMS = [f"{name}/{arm}" for name in SHIPPED.comparison_names for arm in SHIPPED.comparison(name).arms]


@pytest.mark.parametrize("name", [*SHIPPED.names, *ARMS])
def test_everything_shipped_resolves_and_reads_back_the_same(name):
    config = SHIPPED.resolve(name)
    assert type(config).model_validate(config.model_dump(mode="json")) == config


def test_a_phase_on_accepted_rollouts_cannot_choose_its_tasks():
    with pytest.raises(InputError, match="cannot choose among the tasks"):
        SHIPPED.resolve("four-phase", ["phases.accepted.tasks.levels=1"])


def test_the_published_dapo_pipeline_makes_sixteen_updates_of_512_answers():
    config = SHIPPED.resolve("dapo-32b")
    training, rule = config.training, config.algorithm
    assert (training.minibatches, training.prompts_per_round * rule.group_size // training.minibatches) == (16, 512)
    assert (config.sampler.max_new_tokens - rule.overlong_cache_of(config), rule.beta) == (16384, 0)


def test_the_gsm8k_pipeline_asks_as_the_benchmark_does():
    config = SHIPPED.resolve("gsm8k", ["benchmarks.sets=gsm8k"])
    assert config.prompt.question == as_benchmarks_are_asked(config).prompt.question


@pytest.fixture
def resolve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def resolve(content, *overrides, name="child"):
        path = Path("pipelines.yaml")
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return PipelinesFile(path, settings_class).resolve(name, overrides)

    return resolve


def test_sections_merge_and_lists_are_replaced(resolve):
    pipeline = resolve(BASE + "    tasks: {levels: [5]}\n    training: {epochs: 3}\n")
    assert (pipeline.tasks.levels, pipeline.training.epochs, pipeline.training.learning_rate) == ([5], 3, 1e-4)


def below(parent, child=""):
    return BASE.replace("    tasks:\n      levels: [1, 2]\n", f"    {parent}\n") + f"    {child}\n"


@pytest.mark.parametrize(
    ("section", "key", "old", "new"),
    [
        ("tasks", "sources", "{name: a.csv, holdout: held.csv}", "{name: b.csv}"),
        ("reward", "verifiers", "{name: regex, options: {pattern: x}}", "{name: math}"),
        ("benchmarks", "sets", "{name: gsm8k, path: copy.csv}", "{name: math500}"),
    ],
)
def test_a_list_of_one_entry_without_brackets_is_replaced_too(resolve, section, key, old, new):
    parent, child = (f"{section}: {{{key}: {entry}}}" for entry in (old, new))
    assert resolve(below(parent, child)) == resolve(below(parent), f"{section}.{key}={new}") == resolve(below(child))


def test_set_reaches_into_a_list_of_one_entry(resolve):
    parent = "tasks: {sources: {name: a.csv, verifiers: {name: regex, weight: 3}}}"
    (source,) = resolve(below(parent), "tasks.sources.weight=2", "tasks.sources.verifiers={name: math}").tasks.sources
    assert (source.name, source.weight, source.verifiers[0].weight) == ("a.csv", 2, 1)


@pytest.mark.parametrize("nothing", ["{}", "null"])
def test_inherited_phases_can_be_dropped(resolve, nothing):
    parent = "phases: {a: {rounds: 1}}"
    assert resolve(below(parent, f"phases: {nothing}")).phases == {}
    assert resolve(below(parent), f"phases={nothing}").phases == {}
    assert resolve(BASE, f"phases={nothing}").phases == {}


def test_turning_robustness_on_again_keeps_its_settings(resolve):
    content = below("algorithm: {robustness: {epsilon: 0.5}}")
    assert resolve(content, "algorithm.robustness=true").robustness.epsilon.start == 0.5
    assert [resolve(content, f"algorithm.robustness={off}").robustness for off in ("false", "null")] == [None, None]


def test_dpo_never_replaces_a_beta_of_zero_in_silence(resolve, warnings):
    assert resolve(below("algorithm: {beta: 0}"), "algorithm.name=dpo").algorithm.beta == 0.1
    assert "algorithm.beta is left out, since DPO does not inherit it" in warnings.text
    resolve(BASE + "    phases: {a: {algorithm: {name: dpo, beta: 0}}}")
    assert "pipelines.yaml:12: phases.a.algorithm.beta: DPO would learn nothing at 0, so it takes 0.1." in warnings.text
    with pytest.raises(InputError, match="DPO would learn nothing at 0"):
        SHIPPED.resolve("dpo", ["algorithm.beta=0"])


def test_set_reads_yaml_values_and_the_last_one_wins(resolve):
    overrides = ["seed=1", "seed=2", "training.learning_rate=3e-5", "tasks.families=movement", "ema.enabled=yes"]
    pipeline = resolve(BASE, *overrides, "tasks.levels=[3, 4]", "prompt.system=a=b")
    assert (pipeline.seed, pipeline.training.learning_rate, pipeline.training.epochs) == (2, 3e-5, 2)
    assert (pipeline.tasks.families, pipeline.tasks.levels) == (["movement"], [3, 4])
    assert (pipeline.ema.enabled, pipeline.prompt.system) == (True, "a=b")


def test_the_shipped_algorithms_have_their_published_settings():
    fields = ("eps_low", "eps_high", "aggregation", "beta", "group_size", "dynamic_sampling", "overlong_punishment")
    found = {name: [getattr(SHIPPED.resolve(name).algorithm, field) for field in fields] for name in ("grpo", "dapo")}
    assert found == {
        "grpo": [0.2, 0.2, "sequence_mean", 0.01, 16, False, False],
        "dapo": [0.2, 0.28, "token_mean", 0, 16, True, True],
    }


def test_sources_take_the_place_of_inherited_families():
    tasks = SHIPPED.resolve("quickstart", ["tasks.sources=a.csv"]).tasks
    assert ([entry.name for entry in tasks.entries], tasks.levels) == (["a.csv"], [1, 2, 3])


def test_each_of_dapos_parts_is_a_switch(resolve):
    off = ["eps_high=0.2", "aggregation=sequence_mean", "dynamic_sampling=false", "overlong_punishment=false"]
    dapo = resolve(BASE, *(f"algorithm.{setting}" for setting in ("name=dapo", "beta=0.01", *off)))
    assert dapo.algorithm.model_dump(exclude={"name"}) == resolve(BASE).algorithm.model_dump(exclude={"name"})


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("    round: 3", "pipelines.yaml:12: unknown key 'round'. Did you mean 'rounds'?"),
        (
            "    training:\n      learning_rat: 1",
            ":13: unknown key 'training.learning_rat'. Did you mean 'learning_rate'?",
        ),
        ("    learning_rate: 1", ":12: unknown key 'learning_rate'. Did you mean 'training.learning_rate'?"),
        (
            "    algorithm:\n      name: dapo\n      eps_hi: 1",
            ":14: unknown key 'algorithm.eps_hi'. Did you mean 'eps_high'?",
        ),
        ("    algorithm:\n      name: gpro", ":13: algorithm.name: 'gpro' is unknown. Did you mean 'grpo'?"),
        (
            "    algorithm:\n      group_size: 1",
            ":13: algorithm.group_size is 1: it should be greater than or equal to 2",
        ),
        ("    algorithm: dapo", ":12: algorithm: expected a section with keys"),
        ("    rounds: true", ":12: rounds is True: expected a number"),
        ("    rounds:", ":12: rounds is empty"),
        ("    training: {learning_rate: .nan}", ":12: training.learning_rate is nan: it should be a finite number"),
        ("    tasks: {families: [sylogism]}", "no such task family. Did you mean 'syllogism'?"),
        ("    tasks: {families: movement, sources: a.csv}", ":12: tasks: give families or sources, not both"),
        (
            "    tasks:\n      sources:\n        - a.csv\n        - name: b.csv\n          wieght: 2",
            ":16: unknown key 'tasks.sources.wieght'. Did you mean 'weight'?",
        ),
        ("    tasks: {sources: {name: a.csv, columns: {anser: a}}}", "Did you mean 'answer'?"),
        ("    reward: {verifiers: [maths]}", ":12: reward.verifiers.name is 'maths': there is no such verifier"),
        ("    reward: {verifiers: ['os:system']}", "there is no such verifier"),
        ("    reward: {verifiers: {name: syllogism, options: {a: 1}}}", ":12: reward.verifiers: the syllogism"),
        ("    reward: {verifiers: {name: auto, options: {a: 1}}}", "'auto' takes no options"),
        ("    reward: {verifiers: {name: math, pass_mark: 0.5}}", "pass_mark is for a reward function"),
        (
            "    max_samples: 999\n    algorithm: {name: dapo}\n    training: {decay_fraction: 1}",
            ":14: training.decay_fraction: with phases or dynamic sampling, max_samples may end the run",
        ),
        ("    prompt: {question: Solve it.}", "it should hold {question}"),
        ("    tasks: {steps: true}\n    sampler: {stop: .}", ":12: tasks.steps: a full stop in sampler.stop"),
        ("    tasks: {levels: [1, 6]}", ":12: tasks.levels is 6"),
        ("    evaluation:\n      size: 20001", ":13: evaluation.size: the limit is 5,000 tasks a family"),
        ("    sampler: {min_new_tokens: 99}", ":12: sampler: min_new_tokens (99) is over max_new_tokens (32)"),
        ("    seed: 1\n    seed: 2", ':13: is not valid YAML: found duplicate key "seed"'),
        ("    seed:\u00a01\n    rounds: 2", "Line 12 has a no-break space"),
        ("\tseed: 1", "Indent with spaces, not tabs"),
        ("    seed: !!python/object/apply:os.getpid []", ":12: is not valid YAML"),
        ("pipeline: {}", ":12: unknown key 'pipeline'. Did you mean 'pipelines'?"),
        ("format_version: 2", ":12: this verigrad reads format_version 1, not 2"),
        ("    seed: " + "[" * 5000, ":12: is nested deeper than 32 levels"),
        ("    seed: &loop [*loop]", "expands to more than"),
        ("#" * 2**20, "larger than the limit of 1 MiB"),
    ],
    ids=lambda text: text.strip()[:30],
)
def test_a_bad_pipeline_is_refused_with_its_line_and_cause(resolve, addition, message):
    with pytest.raises(InputError, match=re.escape(message)):
        resolve(BASE + addition + "\n")


def test_a_fault_in_a_parent_names_the_parents_line(resolve):
    with pytest.raises(InputError, match=r"pipelines\.yaml:9: unknown key 'training\.epocs'"):
        resolve(BASE.replace("epochs", "epocs"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BASE.replace("extends: base", "extends: bass"), ":11: there is no pipeline 'bass'. Did you mean 'base'?"),
        (BASE.replace("  base:", "  base:\n    extends: child"), "goes in a circle: child -> base -> child"),
        (BASE.replace("extends: base", "seed: 1"), ":10: 'model.name' is required"),
        (BASE.replace("child", "chill"), "there is no pipeline 'child'. Did you mean 'chill'?"),
        ("", "expected a 'pipelines:' section"),
    ],
)
def test_a_broken_lineage_is_refused(resolve, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        resolve(content)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "training.lr_rate=1",
            "--set training.lr_rate=1: unknown key 'training.lr_rate'. Did you mean 'learning_rate'?",
        ),
        ("training.epochs=many", "--set training.epochs=many: training.epochs is 'many'"),
        ("trainig.epochs=1", "--set trainig.epochs=1: unknown key 'trainig'. Did you mean 'training'?"),
        ("seed=!!bool x", "--set seed=!!bool x: is not valid YAML"),
        ("extends=base", "It belongs directly under a pipeline's name"),
        ("training.temperature=1", "Did you mean 'sampler.temperature' or 'evaluation.temperature'?"),
        ("model.revision=1234567", "Put quotes around the value."),
        ("rounds", "--set rounds: expected key=value"),
    ],
)
def test_a_bad_set_is_named(resolve, override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        resolve(BASE, override)


def test_aliases_that_expand_without_bound_are_refused(resolve):
    levels = [f"  - &a{depth} [{', '.join([f'*a{depth - 1}'] * 9)}]" for depth in range(1, 12)]
    with pytest.raises(InputError, match="expands to more than 100,000 values"):
        resolve("\n".join(["pipelines:", "  - &a0 x", *levels]))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_file_saved_another_way_reads_the_same(resolve, encoding, newline):
    assert resolve(BASE.replace("\n", newline).encode(encoding)) == resolve(BASE)


def test_quoted_numbers_read_as_numbers(resolve):
    assert resolve(BASE.replace("1e-4", '"1e-4"') + "format_version: '1'") == resolve(BASE)


def test_a_section_whose_keys_are_commented_out_changes_nothing(resolve):
    assert resolve(BASE + "    training:\n      # epochs: 5\n    ema:\n") == resolve(BASE)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    key=st.sampled_from([*KEYS, *TextPipeline.model_fields, "seed.x", "tasks.levels.0", "algorithm.name.x"]),
    value=st.sampled_from(
        ["", "0", "-1", "1e999", "x", "[]", "[[1]]", "{}", "{1: 2}", "{name: []}", "2020-01-01", "["]
    ),
)
def test_any_value_for_any_key_is_accepted_or_clearly_refused(key, value):
    try:
        outcome = SHIPPED.resolve("quickstart", [f"{key}={value}"])
    except InputError as error:
        outcome = str(error)
    assert isinstance(outcome, TextPipeline) or outcome.startswith(("--set ", f"{ROOT / 'pipelines.yaml'}:"))


def test_the_docs_list_every_key():
    pages = [ROOT / "docs" / "configuration.md", *(ROOT / "docs" / "algorithms").iterdir()]
    tables = re.findall(r"^\| Key \|.*\n((?:\|.*\n)+)", "".join(page.read_text() for page in pages), re.MULTILINE)
    assert set(re.findall(r"^\| `([\w.]+)` \|", "".join(tables), re.MULTILINE)) == set(KEYS)


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_name_alone_changes_the_algorithm(resolve, name):
    edited = (ROOT / "pipelines.yaml").read_text().replace("name: maxrl", f"name: {name}")
    assert resolve(edited, name="quickstart").algorithm.name == name
    for pipeline in ("grpo", "sdpo", "ppo", "dpo", "sft"):
        rule = SHIPPED.resolve(pipeline, [f"algorithm.name={name}"]).algorithm
        assert rule.name == name
        # DPO's beta is not the weight of a penalty, so it is neither inherited nor passed on.
        assert (getattr(rule, "beta", None) == 0.1) == (name == "dpo")


def test_a_phase_inherits_what_was_written_and_not_another_algorithms_defaults(resolve):
    phases = "    algorithm: {group_size: 4}\n    phases:\n      a:\n      b: {rounds: 2, algorithm: {name: dapo}}\n"
    pipeline = resolve(BASE + phases, "phases.b.training.minibatches=3", "rounds=5")
    second = pipeline.in_phase("b")
    assert (second.algorithm.eps_high, second.algorithm.group_size, pipeline.total_rounds) == (0.28, 4, 7)
    assert (second.training.epochs, second.training.minibatches) == (2, 3)
    assert TextPipeline.model_validate(pipeline.model_dump(mode="json")) == pipeline


@pytest.mark.parametrize(
    ("phase", "words"),
    [
        ("a: {model: {name: x}}", "unknown key 'phases.a.model'. It holds for the whole pipeline"),
        ("a: {algorithm: {name: sft, alpha: 1}}", "It is a key of sdpo, and not of sft"),
        ("a: {algorithm: {name: sfd}}", "Did you mean 'sft'?"),
        ("a: {rounds: 0}", "phases.a.rounds is 0"),
        ("a: {tasks: {families: movment}}", "Did you mean 'movement'?"),
        ("a: {tasks: {levels: 5}}", "among the pipeline's levels"),
        ("a: {algorithm: {name: sft, data: rollouts}}", "an earlier phase that samples"),
        ("a: 3", "expected a section with keys (rounds, tasks, prompt, algorithm, training)"),
        ("a/b: {}", "a name may hold"),
    ],
)
def test_a_faulty_phase_is_named_with_its_line(resolve, phase, words):
    with pytest.raises(InputError, match=r"pipelines\.yaml:13: .*" + re.escape(words)):
        resolve(BASE + f"    phases:\n      {phase}\n")


@pytest.mark.parametrize(
    ("written", "seconds"), [(90, 90), ("90s", 90), ("30 min", 1800), ("1.5h", 5400), ("2 days", 172800)]
)
def test_an_interval_takes_units(resolve, written, seconds):
    assert resolve(BASE + f"    schedule: {{interval: {written}}}\n").schedule.interval == seconds


@pytest.mark.parametrize(
    ("schedule", "words"),
    [
        ("{interval: 1 month}", "such as 30m, 6h or 1d"),
        ("{interval: 0}", "greater than or equal to 1"),
        ("{interval: 1h, cron: '0 2 * * *'}", "cron or interval, not both"),
        ("{interval: 1h, timezone: europe/berlin}", "Did you mean 'Europe/Berlin'?"),
        ("{cron: '0 25 * * *'}", "Expected five fields"),
        ("{cron: '0 2 30 2 *'}", "bad day-of-month"),
        ("'0 2 * * *'", "expected a section with keys (cron, interval, timezone)"),
    ],
)
def test_serve_refuses_a_bad_schedule_before_it_starts(tmp_path, monkeypatch, cli, schedule, words):
    monkeypatch.chdir(tmp_path)
    Path("pipelines.yaml").write_text(BASE + f"    schedule: {schedule}\n")
    assert_refused(cli("serve", "--port", 0), "pipelines.yaml:12: schedule", words)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("phases.reasning.rounds=1", "Did you mean 'reasoning'?"),
        ("phases.accepted.tasks.levels=3", "a phase on accepted rollouts takes them all"),
        ("rounds=9", "every phase states its own rounds"),
        ('prompt.answer="{reasoning_step} {answer}"', "it should hold {reasoning_steps}"),
    ],
)
def test_a_setting_that_would_silently_do_something_else_is_refused(override, words):
    with pytest.raises(InputError, match=re.escape(words)):
        SHIPPED.resolve("four-phase", [override])
