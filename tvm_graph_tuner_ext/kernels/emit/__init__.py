"""What every kernel is written with: the TIR builder, register tiles, epilogues and functions."""
