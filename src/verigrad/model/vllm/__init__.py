"""Sampling on vLLM's servers, over HTTP."""
