# Each pipeline is made to fail in the way that it is named after. scripts/diagnoses.py runs them.
format_version: 1
pipelines:
  learning:
    rounds: 8
    model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
    tasks: {sources: "words.py:second"}
    prompt: {examples: 2}
    sampler: {max_new_tokens: 3, stop: [".", "\n", " "]}
    algorithm: {group_size: 8, beta: 0}
    training: {minibatches: 2, learning_rate: 1e-3, max_rounds_without_signal: 4}
    evaluation: {size: 60, validation_size: 40, every: 4, k: 1}
    plateau: {enabled: false}

  too_hard:
    extends: learning
    prompt: {examples: 0}

  too_easy:
    extends: learning
    tasks: {sources: "words.py:repeat"}
    prompt: {examples: 4}
    sampler: {temperature: 0.3}

  cut_off:
    extends: learning
    rounds: 2
    tasks: {families: agreement, levels: 1}
    sampler: {stop: "."}

  format_only:
    extends: learning
    tasks: {sources: "words.py:coin"}
    reward: {verifiers: "words.py:yes_or_no"}
    prompt: {examples: 0}
    sampler: {max_new_tokens: 1}

  entropy_collapsed:
    extends: format_only
    reward: {verifiers: "words.py:prefers_yes"}
    prompt: {examples: 2}
    training: {learning_rate: 3e-3}

  reward_up_validation_down:
    extends: too_easy
    reward: {verifiers: "words.py:prefers_other_words"}
    sampler: {temperature: 1.3}

  # The rate rises all the way, from one that learns to one that destroys.
  peaked:
    extends: learning
    rounds: 20
    training: {learning_rate: 0.02, warmup_updates: 80, max_rounds_without_signal: 20}
    algorithm: {entropy_coef: 0.05}
