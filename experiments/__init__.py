"""The command line, runs and their reports, and short scripts to copy."""
