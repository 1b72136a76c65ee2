# `dvc repro` runs the pipeline that `experiment:` names in pipelines.yaml.
# `plan` freezes it into one file per concern, so that a change reruns only the stages that it touches.
# verigrad adds a marked line to `deps` for any other file that the experiment reads.
vars:
  - pipelines.yaml:experiment
  # Finds the Makefile's environment even when it is not activated.
  - step: PATH="$PATH:.venv/bin" verigrad step

stages:
  plan:
    cmd: ${step} plan
    deps:
      # The place for task files, reward functions, a local model or an adapter.
      - data/inputs
      # Not under `params`, whose values DVC copies into dvc.lock, keys and all.
      - pipelines.yaml
    outs:
      # Kept when the stage reruns, so that a mistake in pipelines.yaml costs the run nothing.
      - data/experiments/${experiment}/config.json:
          persist: true
      - data/experiments/${experiment}/plan:
          persist: true

  tasks:
    cmd: ${step} tasks
    deps:
      - data/experiments/${experiment}/plan/tasks.json
    outs:
      # Kept when the stage reruns, so that finished rounds keep the splits that they were trained with.
      - data/experiments/${experiment}/splits:
          persist: true

  baseline:
    cmd: ${step} baseline
    deps:
      - data/experiments/${experiment}/plan/holdout.json
      - data/experiments/${experiment}/splits/examples.parquet
      - data/experiments/${experiment}/splits/holdout.parquet
    outs:
      - data/experiments/${experiment}/holdout/baseline.parquet
      - data/experiments/${experiment}/benchmarks/baseline.parquet
      - data/experiments/${experiment}/timings/baseline.json

  train:
    cmd: ${step} train
    deps:
      - data/experiments/${experiment}/plan/train.json
      - data/experiments/${experiment}/splits/examples.parquet
      - data/experiments/${experiment}/splits/validation.parquet
    outs:
      # `train` clears these itself, since DVC would delete a file of yours along with them.
      - data/experiments/${experiment}/adapter:
          persist: true
      - data/experiments/${experiment}/best:
          persist: true
      - data/experiments/${experiment}/ema:
          persist: true
      - data/experiments/${experiment}/training.json
      # Kept when the stage reruns, so that an interrupted run resumes. `train` sets stale rounds aside.
      - data/experiments/${experiment}/rounds:
          persist: true
      - data/experiments/${experiment}/timings/rounds:
          persist: true

  evaluate:
    cmd: ${step} evaluate
    deps:
      - data/experiments/${experiment}/plan/holdout.json
      - data/experiments/${experiment}/holdout/baseline.parquet
      - data/experiments/${experiment}/benchmarks/baseline.parquet
      - data/experiments/${experiment}/timings/baseline.json
      - data/experiments/${experiment}/adapter
      - data/experiments/${experiment}/best
      - data/experiments/${experiment}/ema
      - data/experiments/${experiment}/training.json
    outs:
      - data/experiments/${experiment}/holdout/trained.parquet
      - data/experiments/${experiment}/benchmarks/final.parquet
      - data/experiments/${experiment}/timings/trained.json
      - data/experiments/${experiment}/summary.json

  report:
    cmd: ${step} report
    deps:
      - data/experiments/${experiment}/config.json
      - data/experiments/${experiment}/summary.json
      - data/experiments/${experiment}/splits/holdout.parquet
      - data/experiments/${experiment}/holdout/baseline.parquet
      - data/experiments/${experiment}/holdout/trained.parquet
      - data/experiments/${experiment}/timings/trained.json
      - data/experiments/${experiment}/rounds
    outs:
      - data/experiments/${experiment}/report.html
      # Small, and kept in git, so that any two commits compare without a `dvc pull`.
      - reports/experiment/metrics.json:
          cache: false
      - reports/experiment/training.csv:
          cache: false
      - reports/experiment/validation.csv:
          cache: false

params:
  - pipelines.yaml

metrics:
  - reports/experiment/metrics.json

plots:
  - Validation:
      x: round
      y:
        reports/experiment/validation.csv: score
  - Accuracy:
      x: round
      y:
        reports/experiment/training.csv: accuracy
  - Reward:
      x: round
      y:
        reports/experiment/training.csv: mean_reward
  - Signal:
      x: round
      y:
        reports/experiment/training.csv: signal_share
  - Entropy:
      x: round
      y:
        reports/experiment/training.csv: entropy
  - Length:
      x: round
      y:
        reports/experiment/training.csv: mean_length
