"""Write a run's figures to MLflow, TensorBoard or Weights & Biases. Each client runs in a process of its own."""
