{
  "pipelines": {
    "text": {
      "rounds": 2,
      "model": {
        "name": "model",
        "device": "cpu"
      },
      "tasks": {
        "levels": [
          1
        ]
      },
      "prompt": {
        "examples": 1
      },
      "sampler": {
        "max_new_tokens": 6,
        "stop": [
          "e"
        ]
      },
      "algorithm": {
        "name": "grpo",
        "group_size": 4,
        "overlong_punishment": true,
        "overlong_cache": 6
      },
      "training": {
        "prompts_per_round": 2,
        "minibatches": 2,
        "learning_rate": 0.01,
        "max_rounds_without_signal": 999
      },
      "evaluation": {
        "size": 4,
        "validation_size": 4,
        "every": 2,
        "k": 2
      },
      "lora": {
        "rank": 2,
        "targets": [
          "v_proj"
        ]
      },
      "ema": {
        "enabled": true
      }
    },
    "control": {
      "rounds": 2,
      "environment": {
        "name": "CartPole-v1",
        "max_episode_steps": 10
      },
      "model": {
        "hidden": [
          4
        ]
      },
      "sampler": {
        "n_envs": 2,
        "n_steps": 8
      },
      "algorithm": {
        "name": "sa-ppo"
      },
      "training": {
        "epochs": 1,
        "minibatches": 2
      },
      "evaluation": {
        "size": 2,
        "validation_size": 2,
        "every": 2,
        "radii": []
      }
    }
  }
}
