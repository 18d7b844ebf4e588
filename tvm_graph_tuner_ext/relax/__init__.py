"""What users of Relax import."""
