"""Where a model keeps what it uses: steering, causal subspaces, attribution and sparse features."""
