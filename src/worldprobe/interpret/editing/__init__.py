"""What a representation is used for: ablation, patching, erasure and dose sweeps."""
