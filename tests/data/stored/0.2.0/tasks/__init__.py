"""Prefect tasks."""

from typing import Any

from prefect.cache_policies import NO_CACHE

# Only DVC caches. Prefect would otherwise hash the model and pickle the tables on every call.
UNCACHED: dict[str, Any] = {"cache_policy": NO_CACHE, "persist_result": False}
