"""The checks that need no model, which every run makes before it trains."""

import logging

from verigrad.checks.tasks import check_tasks
from verigrad.checks.verifiers import check_verifiers
from verigrad.config.schema import Pipeline
from verigrad.errors import InputError
from verigrad.finding import Finding
from verigrad.rewards.judge import Judge

logger = logging.getLogger(__name__)


def check_before_training(config: Pipeline, judge: Judge) -> list[Finding]:
    """Only a reward whose scores would mean nothing stops the run."""
    findings = []
    for finding in (*check_tasks(config), *check_verifiers(config, judge, thorough=False)):
        account = " ".join(filter(None, (finding.headline, finding.evidence, finding.advice)))
        if finding.kind in ("blind", "broken"):
            raise InputError(account)
        if finding.alarm:
            logger.warning("%s", account)
        elif finding.kind == "deciders":
            logger.info("%s", account)
        findings.append(finding)
    return findings
