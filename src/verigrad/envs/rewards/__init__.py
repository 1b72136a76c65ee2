"""From the verifiers that a pipeline names to one verdict for each answer."""
