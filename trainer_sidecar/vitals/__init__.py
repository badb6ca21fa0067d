"""A rank's signs of life, which it leaves in files for the supervisor. Works in scripts that know nothing of rtj."""
