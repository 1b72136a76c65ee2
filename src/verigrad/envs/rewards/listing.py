"""Which verifiers judge a source's tasks."""

from verigrad.config.text_settings import ENVIRONMENT, SourceEntry, TextSettings, VerifierEntry
from verigrad.envs.episodes.worlds import describe
from verigrad.problems import FAMILIES
from verigrad.problems.verifiers import NEED_AN_ANSWER
from verigrad.util.errors import InputError


def verifiers_of(source: SourceEntry, config: TextSettings) -> list[VerifierEntry]:
    """The verifiers of a source. `auto` is its environment's reward, if there is one, or a family's own verifier."""
    entries = _listed_for(source, config)
    needy = [entry.name for entry in entries if entry.name in NEED_AN_ANSWER]
    if needy and source.is_environment:
        raise InputError(
            f"{source.label}: its tasks have no reference answer, which the {needy[0]} verifier needs. Let the "
            "environment give the reward, from `step` or `get_reward`, or list a reward function in reward.verifiers."
        )
    return entries


def _listed_for(source: SourceEntry, config: TextSettings) -> list[VerifierEntry]:
    entries = source.verifiers or config.reward.verifiers
    names = {entry.name for entry in entries}
    if not _has_environment_reward(source, config):
        if ENVIRONMENT in names:
            raise InputError(
                f"reward.verifiers: `{ENVIRONMENT}` is listed for {source.label}, where no environment gives a reward. "
                "Give that source verifiers of its own, or give the class in episodes.environment a get_reward method."
            )
        return _with_auto_as(source.name if source.name in FAMILIES else "auto", entries)
    if ENVIRONMENT in names:
        return [entry for entry in entries if entry.name != "auto"]
    return _with_auto_as(ENVIRONMENT, entries) if "auto" in names else [*entries, VerifierEntry(name=ENVIRONMENT)]


def _with_auto_as(name: str, entries: list[VerifierEntry]) -> list[VerifierEntry]:
    return [entry.model_copy(update={"name": name}) if entry.name == "auto" else entry for entry in entries]


def _has_environment_reward(source: SourceEntry, config: TextSettings) -> bool:
    is_stepped = source.name in config.text_environments
    return is_stepped or (config.episodes.environment is not None and describe(config).gives_reward)
