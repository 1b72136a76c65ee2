"""Change the defaults of the real sections, as a later release would."""

from contextlib import contextmanager

import pytest

from verigrad.config.values import Section, _by_name


@contextmanager
def changed_defaults(changes):
    """`changes` gives each new default under its section's class and its key."""
    with pytest.MonkeyPatch.context() as patch:
        for (section, key), value in changes.items():
            old = section.model_fields[key].default
            # A subclass has its own copy of each field that it inherits.
            for heir in (section, *_sections(section)):
                if key in heir.model_fields and heir.model_fields[key].default == old:
                    patch.setattr(heir.model_fields[key], "default", value)
            for instance in _default_instances():
                if type(instance) is section and key not in instance.model_fields_set:
                    patch.setitem(vars(instance), key, value)
        _rebuild()
        try:
            yield
        finally:
            patch.undo()
            _rebuild()


def _sections(base=Section):
    return {each for section in base.__subclasses__() for each in (section, *_sections(section))}


def _default_instances():
    defaults = [field.default for section in _sections() for field in section.model_fields.values()]
    return [each for default in defaults for each in (default if isinstance(default, list) else [default])]


def _rebuild():
    _by_name.cache_clear()
    # A section reuses the schemas of those in it, so all go before any is made again.
    for section in _sections():
        del section.__pydantic_core_schema__
    for section in _sections():
        section.model_rebuild(force=True)
