"""What users of Relay import."""
