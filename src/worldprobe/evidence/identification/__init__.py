"""System identification: what is wrong with a model of a physical system, by its errors on logs."""
