"""What a tuned folder needs to run: the C runtime that is linked into model.so, and model.py.

Nothing here imports the rest of the package.
"""
