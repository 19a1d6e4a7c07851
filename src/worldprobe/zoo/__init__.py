"""Agents with known faults, on which the diagnosis is scored."""
