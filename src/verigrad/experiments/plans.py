"""Make a plan, or read a stored one."""

from verigrad.loop.plan import Plan

make_plan, read_plan, resolve_plan = Plan.pinned, Plan.read, Plan.resolve
