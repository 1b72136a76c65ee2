# A language model judges the answers. Set JUDGE_KEY, put your server's URL and model below, and in this folder run
#   verigrad check judged
format_version: 1
pipelines:
  judged:
    rounds: 10
    model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
    tasks: {sources: ../dates/dates.csv}
    sampler: {max_new_tokens: 24, stop: ["\n"]}
    reward:
      verifiers:
        - name: judge.py:judge
          options:
            url: http://127.0.0.1:8000/v1
            model: Qwen/Qwen2.5-7B-Instruct
            api_key: {env: JUDGE_KEY}
      # Seconds for one answer, calls at once, and seconds for which an outage is waited out.
      timeout: 60
      concurrency: 16
      retry_seconds: 300
