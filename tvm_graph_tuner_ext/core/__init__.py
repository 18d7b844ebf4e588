"""The plain data and the errors that every layer shares."""
