"""The jobs that measure: the kernel search, pricing and the profile."""
