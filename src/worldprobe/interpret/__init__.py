"""Interpretation: probes, substitution, ablation, patching and dose sweeps."""
