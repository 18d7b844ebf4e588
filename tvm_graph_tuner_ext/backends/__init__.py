"""The two TVMs, behind the protocols in backend.py and toolchain.py."""
