"""Offers what a new framework's integration is written with. docs/extending.md has an example."""

from firstfault._base.findings import Finding, Frame
from firstfault._base.source import Place
from firstfault._diagnosis.policy.handler import Action, FaultHandler, Incident
from firstfault._numeric.arrays import scan
from firstfault._runtime.guard import guard
from firstfault._runtime.integration import Integration
from firstfault._runtime.patch import patch
from firstfault._runtime.session import Session

__all__ = [
    "Action",
    "FaultHandler",
    "Finding",
    "Frame",
    "Incident",
    "Integration",
    "Place",
    "Session",
    "guard",
    "patch",
    "scan",
]
