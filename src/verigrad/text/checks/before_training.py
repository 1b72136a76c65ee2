"""The checks that need no model, which every run makes before it trains."""

import logging

from verigrad.envs.rewards.judge import Judge
from verigrad.text.checks.reward_quality import check_verifiers
from verigrad.text.checks.task_quality import check_tasks
from verigrad.text.settings import TextPipeline
from verigrad.types import Finding
from verigrad.util.errors import InputError

logger = logging.getLogger(__name__)


def check_before_training(config: TextPipeline, judge: Judge) -> list[Finding]:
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
