# docs/configuration.md lists every key.
format_version: 1

# The pipeline that `dvc repro` runs.
experiment: quickstart

pipelines:
  # The three easier levels, in a few minutes on two CPU cores. docs/results.md says what each choice is worth.
  quickstart:
    seed: 0
    rounds: 20
    model: &small-model
      name: HuggingFaceTB/SmolLM2-135M-Instruct
    tasks: &easier-levels
      families: [syllogism, propositional, agreement, movement]
      levels: [1, 2, 3]
    curriculum:
      enabled: true
      easier_share: 0.15
    prompt:
      examples: 3 # Without solved examples, a model this small almost never answers right.
    sampler:
      name: local
      temperature: 1.15 # With top_k, it tries the runners-up more often and nonsense less.
      top_k: 6
      max_new_tokens: 16
      stop: [".", "?", "\n"]
    algorithm:
      name: maxrl
      group_size: 20
      beta: 0
    training:
      prompts_per_round: 30
      minibatches: 5
      learning_rate: 1.5e-3
      warmup_updates: 1
      decay_fraction: 1
      adam_beta1: 0.8
      whitening: true
    evaluation:
      size: 300
      validation_size: 96
      every: 5

  # GRPO with its KL penalty, on all five levels.
  grpo:
    extends: quickstart
    rounds: 48
    tasks:
      levels: [1, 2, 3, 4, 5]
    prompt:
      examples: 5
    sampler:
      max_new_tokens: 32
    algorithm:
      name: grpo
      group_size: 16
      beta: 0.01
    evaluation:
      size: 1000
      k: 1
      validation_size: 100
    plateau:
      enabled: false

  # The same tasks with DAPO. The name turns on all of its switches but overlong filtering.
  dapo:
    extends: grpo
    rounds: 24
    algorithm:
      name: dapo
      beta: 0

  # Plain GRPO on the quick start's tasks, with few samples. Most pipelines below change little but the algorithm.
  brief:
    seed: 0
    rounds: 12
    model: *small-model
    tasks: *easier-levels
    prompt:
      examples: 3
    sampler:
      name: local
      temperature: 1.0
      max_new_tokens: 16
      stop: [".", "?", "\n"]
    algorithm:
      name: grpo
      group_size: 8
      beta: 0
    training:
      prompts_per_round: 16
      minibatches: 4
      learning_rate: 5e-4
    evaluation:
      size: 240
      validation_size: 96
      every: 3

  # Step-by-step answers with partial credit. The curriculum draws most tasks from the levels that have most to teach.
  steps:
    extends: brief
    rounds: 24
    tasks:
      families: [propositional]
      levels: [1, 2, 3, 4, 5]
      steps: true
    curriculum:
      enabled: true
    prompt:
      examples: 5
    sampler:
      max_new_tokens: 20
      stop: ["\n"]
    training:
      prompts_per_round: 8
      minibatches: 2
      max_rounds_without_signal: 24
    evaluation:
      size: 200
      validation_size: 50
      every: 4
    plateau:
      enabled: false

  # Distillation alone, from a teacher that is shown a right answer of the same group.
  sdpo:
    extends: brief
    algorithm:
      name: sdpo
      reprompt:
        template: "{question}{solution}"
        solution_template: "\nThe answer is: {text}"
        use_feedback: false # Feedback makes a model this small less accurate.
        in_examples: true # The solved examples show it what to do with a solution.
    training:
      learning_rate: 1e-3

  ppo:
    extends: brief
    algorithm:
      name: ppo
      beta: 0.01
    training:
      epochs: 2

  # Pairs from its own verified answers. `pairs: FILE` reads them instead.
  dpo:
    extends: brief
    algorithm:
      name: dpo
      beta: 0.1

  # Supervised training on the reference answers.
  sft:
    extends: brief
    algorithm:
      name: sft

  # Each phase starts from the weights that the one before it ended with.
  four-phase:
    extends: brief
    phases:
      cold-start:
        rounds: 2
        algorithm: {name: sft}
      reasoning:
        rounds: 4
        tasks: {families: [syllogism, propositional]}
      accepted:
        rounds: 2
        algorithm: {name: sft, data: rollouts}
      all-tasks:
        rounds: 4

  # Questions that take one or two calls of a tool. See docs/tutorial-agent.md.
  agent:
    seed: 0
    rounds: 10
    model:
      name: HuggingFaceTB/SmolLM2-135M-Instruct
    tasks:
      sources: examples/tasks/directory.py:question
      levels: [1]
    episodes:
      environment: examples/tasks/directory.py:Directory
      examples: examples/tasks/directory_examples.jsonl
      max_turns: 4
    reward:
      verifiers: exact
    sampler:
      name: local
      max_new_tokens: 12
      stop: ["\n"]
    algorithm:
      name: maxrl
      group_size: 8
      beta: 0
    training:
      prompts_per_round: 16
      minibatches: 4
      learning_rate: 1.5e-3
      warmup_updates: 1
      decay_fraction: 1
      adam_beta1: 0.8
      whitening: true
    evaluation:
      size: 300
      validation_size: 96
      every: 5
      k: 1

  # Small functions, which are run in a sandbox against hidden tests. It needs bubblewrap: see docs/code.md.
  code:
    extends: brief
    rounds: 8
    tasks:
      sources: [examples/tasks/functions.py:functions]
    prompt:
      examples: 2
    reward:
      verifiers: code
    sampler:
      max_new_tokens: 28
      stop: ["\n"]
    algorithm:
      name: maxrl
    training:
      learning_rate: 1.5e-3
      warmup_updates: 1
      decay_fraction: 1
      adam_beta1: 0.8
      whitening: true
    evaluation:
      size: 150
      k: 1
      validation_size: 48
      every: 4

  # No sample is right at first, so the rewards say nothing. See docs/algorithms/sdpo.md.
  feedback:
    seed: 0
    model:
      name: HuggingFaceTB/SmolLM2-135M-Instruct
    lora: {rank: 8, alpha: 16, targets: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]}
    tasks:
      sources: examples/tasks/helpdesk.py:message
    prompt:
      examples: 0
    reward:
      verifiers: examples/tasks/helpdesk.py:names_the_function
    sampler:
      name: local
      temperature: 1.0
      max_new_tokens: 6
      stop: [" ", "\n"] # A name is one word.
    algorithm:
      group_size: 4
      beta: 0
    training:
      prompts_per_round: 16
      minibatches: 4
    evaluation:
      size: 150
      validation_size: 50
      every: 8
      k: 1
    plateau:
      enabled: false
    phases:
      distil:
        rounds: 8
        training: &distil-rate {learning_rate: 1.5e-3, decay_fraction: 0.25}
        algorithm: &distil
          name: sdpo
          alpha: 0
          top_k: null # The untrained student gives the right names too little weight to be among its likeliest.
          teacher: frozen
          reprompt:
            template: "{feedback}{question}"
            feedback_template: "{text}\n"
            use_solution: false
            # Only the teacher sees these. They have none of the task's functions.
            examples:
              - question: "Name the function for this message.\nPlease set an alarm for seven."
                feedback: The functions are play_music, set_alarm, dim_lights.
                answer: set_alarm
              - question: "Name the function for this message.\nCan you block my stolen card?"
                feedback: The functions are send_money, show_balance, block_card.
                answer: block_card
              - question: "Name the function for this message.\nI need a table for two."
                feedback: The functions are book_table, order_taxi, rent_room.
                answer: book_table
      sharpen:
        rounds: 16
        training: {learning_rate: 5e-4, decay_fraction: 0.25}
        algorithm: {name: grpo, group_size: 8}

  # Its first phase alone, for longer.
  feedback-only:
    extends: feedback
    phases: {}
    rounds: 12
    algorithm: *distil
    training: *distil-rate

  # A pipeline with an environment trains a small network to act in it. See docs/control.md.
  sa-ppo:
    rounds: 40
    environment:
      name: InvertedPendulum-v5
    sampler:
      n_envs: 8
      n_steps: 256
    algorithm:
      name: sa-ppo
      entropy_coef: 0
      robustness:
        epsilon: {schedule: linear, start: 0, end: 0.075, over: 0.75}
    training:
      learning_rate: 1e-3
      decay_fraction: 1
    evaluation:
      size: 20
      every: 10

  # Two million steps of plain PPO. InvertedPendulum is too easy to show robustness, and this is not.
  hopper:
    rounds: 489
    environment:
      name: Hopper-v5
    sampler:
      n_envs: 8
      n_steps: 512
    algorithm:
      name: ppo
      entropy_coef: 0
    training:
      minibatches: 16
      learning_rate: 5e-4
      decay_fraction: 1
    evaluation:
      every: 70

  # NEVER RUN IN FULL. For one GPU, which the trainer shares with vLLM if `make vllm` has installed it. See docs/gpus.md.
  gsm8k:
    rounds: 100
    model:
      name: Qwen/Qwen2.5-0.5B-Instruct
    lora: {rank: 16, alpha: 32}
    tasks:
      sources: [{name: openai/gsm8k, subset: main}]
    prompt:
      examples: 0
      question: "{question}\n\nWork it out step by step, and put the final answer in \\boxed{}."
    reward:
      verifiers: math
    sampler:
      max_new_tokens: 512
    algorithm:
      group_size: 8
      beta: 0
    training:
      prompts_per_round: 64
      minibatches: 2
      learning_rate: 2e-5
    evaluation:
      size: 1319
      validation_size: 300
      every: 10

  # NOT RUN. The settings of Yu et al. (2025), for many GPUs. They trained every weight at a rate of 1e-6, and this
  # trains an adapter at ten times that. See docs/scale.md.
  dapo-32b:
    rounds: 340
    model:
      name: Qwen/Qwen2.5-32B
      parallel: fsdp
      activation_checkpointing: true
    lora: {rank: 32, alpha: 32}
    tasks:
      sources:
        - name: BytedTsinghua-SIA/DAPO-Math-17k
          columns: {question: prompt, answer: reward_model.ground_truth}
    prompt:
      examples: 0
    reward:
      verifiers: math
    sampler:
      name: vllm # Give sampler.vllm.urls and sampler.vllm.folder.
      max_new_tokens: 20480
      vllm: {timeout: 7200}
    algorithm:
      name: dapo
      group_size: 16
      eps_low: 0.2
      eps_high: 0.28
      dual_clip: 10
      overlong_cache: 4096
    training:
      prompts_per_round: 512
      minibatches: 16
      micro_batch_tokens: 4096
      learning_rate: 1e-5
      warmup_updates: 320
      adam_beta2: 0.999
      weight_decay: 0.1
    evaluation:
      k: 32
    benchmarks:
      sets: aime2024
      max_new_tokens: 20480
    plateau:
      enabled: false

# `verigrad compare NAME` runs each arm with each seed, on the same tasks and the same budget of samples.
comparisons:
  algorithms:
    extends: brief
    seeds: [0, 1, 2]
    samples: 1536
    arms:
      grpo:
      dapo:
        algorithm: {name: dapo}
      maxrl:
        algorithm: {name: maxrl}
      # With the quick start's way of training too.
      maxrl-tuned:
        algorithm: {name: maxrl}
        training: {learning_rate: 1.5e-3, warmup_updates: 1, decay_fraction: 1, adam_beta1: 0.8, whitening: true}
      ppo: {extends: ppo}
      dpo: {extends: dpo}
      sdpo: {extends: sdpo}
      sdpo-blend:
        extends: sdpo
        algorithm: {weight: 0.5}
      sft: {extends: sft}
      # At SDPO's learning rate, so that the rate is not taken for the algorithm.
      grpo-faster:
        training: {learning_rate: 1e-3}

  # GRPO, then each of DAPO's changes on top of the ones before, on answers that come near the length limit.
  dapo-ablation:
    extends: brief
    seeds: [0, 1, 2]
    samples: 768
    shared:
      tasks: {families: [propositional], levels: [2, 3, 4], steps: true}
      sampler: {max_new_tokens: 16, stop: ["\n"]}
      training: {prompts_per_round: 8, minibatches: 2}
      evaluation: {size: 120, validation_size: 48, every: 4, k: 2}
    arms:
      grpo:
      overlong-filtering:
        algorithm: &filtering {overlong_filtering: true}
      clip-higher:
        algorithm: &higher {<<: *filtering, eps_high: 0.28}
      soft-punishment:
        algorithm: &punishment {<<: *higher, overlong_punishment: true}
      token-level-loss:
        algorithm: &token-level {<<: *punishment, aggregation: token_mean}
      dynamic-sampling:
        algorithm: {<<: *token-level, dynamic_sampling: true}

  # The teacher is shown a right answer of the same group, or else the failing tests.
  code-algorithms:
    extends: code
    seeds: [0, 1]
    samples: 640
    arms:
      grpo:
        algorithm: {name: grpo}
      sdpo:
        algorithm:
          name: sdpo
          reprompt:
            template: "{feedback}{question}{solution}"
            solution_template: "\nThe answer is: {text}"
            feedback_template: "{text}\n"
            in_examples: true
            own_examples: 2

  hopper-robustness:
    extends: hopper
    seeds: [0, 1, 2]
    samples: 2002944
    arms:
      ppo:
      sa-ppo:
        algorithm:
          name: sa-ppo
          robustness: &ramp
            epsilon: {schedule: linear, start: 0, end: 0.075, over: 0.75}
            robust_kl_coef: 0.1
            adversarial_ratio: 1
      sa-ppo-light:
        algorithm:
          name: sa-ppo
          robustness: {<<: *ramp, robust_kl_coef: 0.03}

  # GRPO with and without an attack on its embeddings, scored clean, attacked and reworded.
  text-robustness:
    extends: brief
    seeds: [0, 1, 2]
    samples: 1536
    shared:
      evaluation: {size: 160, k: 1, every: 6, perturbations: [embedding, typos, case, reordered, irrelevant]}
    arms:
      grpo:
      robust:
        algorithm: {robustness: true}

  # A search. Six arms start, three go on after a quarter of the samples, and two after half of them.
  search:
    extends: brief
    seeds: [0, 1, 2]
    samples: 1024
    grid:
      training.learning_rate: [2.5e-4, 5e-4, 1.5e-3]
      algorithm.group_size: [4, 8]
