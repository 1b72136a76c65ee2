"""Prefect flows. Of verigrad they import only `verigrad.flows`, which later releases keep."""

# Before Prefect, whose usage reporting it turns off.
import verigrad.flows  # noqa: F401
