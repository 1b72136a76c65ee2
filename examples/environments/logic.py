from verigrad.environment import LogicEnv  # noqa: F401
