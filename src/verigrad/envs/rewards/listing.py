"""Which verifiers judge a source's tasks, and the names that their scores are stored under."""

from collections.abc import Iterable

from verigrad.config.text_settings import ENVIRONMENT, SourceEntry, TextSettings, VerifierEntry
from verigrad.envs.episodes.worlds import describe
from verigrad.problems import FAMILIES
from verigrad.problems.verifiers import NEED_AN_ANSWER
from verigrad.util.errors import InputError


class RewardNames:
    """Names each reward after its verifier or function, the same in every source. A namesake is NAME-2."""

    def __init__(self) -> None:
        self._known: dict[str, list[str]] = {}

    def of(self, entries: Iterable[VerifierEntry]) -> list[str]:
        return [self._name(entry.name, repr((entry.name, entry.options))) for entry in entries]

    def of_source(self, source: SourceEntry, config: TextSettings) -> list[str]:
        """Whichever family `auto` stands for, it keeps its name."""
        listed = {ENVIRONMENT, *(entry.name for entry in source.verifiers or config.reward.verifiers)}
        entries = verifiers_of(source, config)
        return self.of(entry if entry.name in listed else VerifierEntry(name="auto") for entry in entries)

    def _name(self, reference: str, identity: str) -> str:
        name = reference.rpartition(":")[2].removeprefix("trl.rewards.")
        namesakes = self._known.setdefault(name, [])
        if identity not in namesakes:
            namesakes.append(identity)
        number = namesakes.index(identity) + 1
        return name if number == 1 else f"{name}-{number}"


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
