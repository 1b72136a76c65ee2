"""The benchmarks still run, and still do the work that they claim. Their times are not looked at."""

import json

import pytest
from tiny import REAL_MODEL, command, make_model
from transformers import AutoTokenizer

from verigrad.problems import FAMILIES


def last_line(script, *arguments):
    result = command(f"benchmarks/{script}", *arguments, program="python")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def test_the_verifier_benchmark_covers_every_family():
    assert last_line("verifiers.py", "--count", 20)["median_microseconds"].keys() == FAMILIES.keys()


def test_the_growth_benchmark_covers_the_verifiers_without_a_time_limit():
    assert last_line("verifier_growth.py").keys() == {"exact", "choice", "format"}


@pytest.fixture
def with_the_real_tokenizer(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    tokenizer.save_pretrained(tmp_path)
    make_model(vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("script", ["step.py", "trl_step.py"])
@pytest.mark.parametrize("algorithm", ["grpo", "sdpo", "dpo"])
def test_both_sides_of_the_step_benchmark_make_the_workloads_tokens(script, algorithm, with_the_real_tokenizer):
    result = last_line(
        script, "--algorithm", algorithm, "--model", with_the_real_tokenizer, "--steps", 2, "--threads", 1
    )
    assert result["completion_tokens"] == 4 * 8 * 8
    assert {"seconds_per_step", "peak_rss_mb"} <= result.keys()


@pytest.mark.slow
def test_trl_is_validated_after_each_step_of_the_race_to_an_accuracy(with_the_real_tokenizer):
    changes = [f"model.name={with_the_real_tokenizer}", "rounds=1", "training.prompts_per_round=4"]
    changes += ["evaluation.size=4", "evaluation.validation_size=4", "algorithm.group_size=4"]
    result = last_line("time_to_accuracy.py", "--seeds=0", "--learning-rates=1e-3", *(f"--set={c}" for c in changes))
    assert (result["trainer"], result["seconds"], len(result["course"])) == ("trl", None, 2)


@pytest.mark.slow
def test_the_bare_run_does_the_same_work_as_the_full_one(model_folder):
    changes = [f"model.name={model_folder}", "rounds=1", "evaluation.size=4", "evaluation.validation_size=4"]
    changes += ["sampler.stop=e", "algorithm.overlong_punishment=true", "training.prompts_per_round=4"]
    result = last_line("overhead.py", *(f"--set={change}" for change in changes))
    assert len(result["full"]) == len(result["bare"]) == 1


@pytest.mark.slow
def test_the_long_answer_benchmark_measures_both_devices():
    result = last_line("long_answers.py", "--size", "small", "--answers", 2, "--lengths", 8, 80)
    assert result.keys() == {"cpu", "emulated_gpu"}
    assert result["emulated_gpu"]["long"]["memory_mb"] > result["emulated_gpu"]["short"]["memory_mb"] > 0


@pytest.mark.slow
def test_the_benchmark_of_many_turns_counts_the_arithmetic():
    result = last_line("many_turns.py", "--size", "tiny", "--turns", 1, 3, "--groups", 1)
    assert result["many"]["round_gigaflop"] > result["few"]["round_gigaflop"] > 0


@pytest.mark.parametrize(
    ("script", "said"),
    [
        pytest.param("tests/gpu/checks.py", "\nOK", marks=pytest.mark.slow),
        ("benchmarks/device_step.py --prompts 2 --new-tokens 4 --steps 1", "speed_ratio"),
    ],
)
def test_what_is_for_a_gpu_runs_on_a_cpu_without_the_rest_of_the_dependencies(script, said):
    absent = "prefect dvc trl datasets matplotlib bitsandbytes gymnasium math_verify"
    start = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({absent.split()}));"
        "sys.path += ['benchmarks', 'tests/gpu'];sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    result = command("-c", start, *script.split(), "--device", "cpu", "--size", "tiny", program="python")
    assert result.returncode == 0, result.stderr
    assert said in result.stdout + result.stderr
