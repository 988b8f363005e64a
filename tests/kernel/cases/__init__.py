"""One file for each subject. Every function named `case_*` is a test, and is given a fresh lab."""
